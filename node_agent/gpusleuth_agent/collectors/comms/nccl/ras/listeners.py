"""Decides whether a connection to the RAS port can reach this job and nobody else.

NCCL listens with SO_REUSEPORT, so on the host's network several jobs can hold the port at once and
the kernel picks among them. Everything here is for the calling thread's network namespace.
"""

import ipaddress
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile

from gpusleuth_agent.discovery import procfs
from gpusleuth_core.ras import Refused

DEFAULT_PORT = 28028
_LISTENING = "0A"

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def port_in(setting: str | None) -> int | None:
    """The port of an NCCL_RAS_ADDR. Its host is never used: the job could name any machine."""
    if setting is None:
        return DEFAULT_PORT
    found = re.search(r":([0-9]{1,5})\s*$", setting)
    return int(found[1]) if found and 0 < int(found[1]) < 1 << 16 else None


def _listeners(port: int) -> Iterator[tuple[_Address, int]]:
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/thread-self/net/{table}") as lines:
            rows = (line.split() for line in islice(lines, 1, None))
            # The listeners come first, and a busy node has a great many other sockets.
            for row in takewhile(lambda row: row[3] == _LISTENING, rows):
                words, _, own_port = row[1].partition(":")
                if int(own_port, 16) == port:
                    swapped = struct.iter_unpack("=I", bytes.fromhex(words))
                    packed = b"".join(struct.pack(">I", word) for (word,) in swapped)
                    address = ipaddress.ip_address(packed)
                    yield getattr(address, "ipv4_mapped", None) or address, int(row[9])


def own_address(port: int, pids: Iterable[int]) -> str | None:
    """The loopback address to connect to, or None where nobody listens on one."""
    local = {
        inode: address
        for address, inode in _listeners(port)
        if address.is_loopback or address.is_unspecified
    }
    if not local:
        return None
    foreign = set(local)
    for pid in pids:
        foreign.difference_update(procfs.socket_inodes(pid))
        if not foreign:
            address = next(iter(local.values()))
            anywhere = "127.0.0.1" if address.version == 4 else "::1"
            return anywhere if address.is_unspecified else str(address)
    if foreign == local.keys():
        return None
    raise Refused("another workload shares the port", "give the job its own NCCL_RAS_ADDR")
