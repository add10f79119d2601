"""Counts the requests that a server has received and has not answered.

TCP knows when each came. On other channels they show only while they lie unread. Input that did not
come to an address of the server's may be for anything, and counts only if no thread waits for any.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import NamedTuple

from gpusleuth_agent.collectors.python.stuck_stacks.unread import (
    MOST_SOCKETS,
    answers,
    pipes,
    unix_sockets,
)
from gpusleuth_agent.discovery import netlink, procfs

_SOCK_DIAG, _TCP_INFO = 4, 2
_ESTABLISHED, _UNCONNECTED, _CLOSE_WAIT, _LISTEN = 1, 7, 8, 10
_FAMILIES = socket.AF_INET, socket.AF_INET6
_QUERY = struct.Struct("BBBxI48x")  # inet_diag_req_v2
_SOCKET = struct.Struct("xBxx2s50xI8xI")  # inet_diag_msg
_INFO = struct.Struct("44xI4xI96xII")  # tcp_info
# HTTP/2 and others acknowledge an answer, and expect nothing for that.
_ACKNOWLEDGEMENT_SECONDS = 0.5


class _Socket(NamedTuple):
    state: int
    port: bytes
    unread: int
    inode: int
    info: bytes


class Requests(NamedTuple):
    waiting: int = 0
    longest_wait: float = 0.0
    unread: frozenset[int] = frozenset()  # The inodes of other channels.


def _dump(
    diag: socket.socket, family: int, *states: int, protocol: int = socket.IPPROTO_TCP
) -> Iterator[_Socket]:
    query = _QUERY.pack(family, protocol, _TCP_INFO, sum(1 << state for state in states))
    for body in answers(diag, query):
        state, port, unread, inode = _SOCKET.unpack_from(body)
        info = netlink.attributes(body, _SOCKET.size).get(_TCP_INFO, b"")
        yield _Socket(state, port, unread, inode, info)


def _wait_of(connection: _Socket, stalled: float) -> float | None:
    if len(connection.info) < _INFO.size:
        return None
    sent_ms, received_ms, segments_in, segments_out = _INFO.unpack_from(connection.info)
    since_sent, since_received = sent_ms / 1000, received_ms / 1000
    is_unread = connection.unread > (connection.state == _CLOSE_WAIT)  # A FIN counts as a byte.
    is_first = segments_in and not segments_out
    is_next = since_received < min(since_sent - _ACKNOWLEDGEMENT_SECONDS, stalled)
    return since_received if is_unread or is_first or is_next else None


def _waits(diag: socket.socket, family: int, inodes: set[int], stalled: float) -> list[float]:
    ports = {each.port for each in _dump(diag, family, _LISTEN) if each.inode in inodes}
    connections = _dump(diag, family, _ESTABLISHED, _CLOSE_WAIT) if ports else ()
    ours = (each for each in islice(connections, MOST_SOCKETS) if each.port in ports)
    return [wait for each in ours if (wait := _wait_of(each, stalled)) is not None]


def _unread(diag: socket.socket, family: int, state: int, protocol: int) -> set[int]:
    sockets = islice(_dump(diag, family, state, protocol=protocol), MOST_SOCKETS)
    return {each.inode for each in sockets if each.unread}


def waiting_requests(pids: Sequence[int], stalled: float, *, is_listening: bool) -> Requests:
    """At the addresses of these processes. The first has made no step for `stalled`."""
    own, waits = set(procfs.socket_inodes(pids[0])), list[float]()
    inodes = own.union(*map(procfs.socket_inodes, pids[1:]))
    unread = set() if is_listening else set(pipes(pids[0]))
    with suppress(OSError), open(f"/proc/{pids[0]}/ns/net", "rb") as namespace, ExitStack() as held:
        # Each kind has its own, because a very long answer is left unread.
        sockets = netlink.open_sockets(namespace, _SOCK_DIAG, 3 if is_listening else 7)
        diags = iter([held.enter_context(each) for each in sockets])
        for family in _FAMILIES:
            waits += _waits(next(diags), family, inodes, stalled)
        for inode, has_name in unix_sockets(next(diags)):
            if inode in inodes if has_name else inode in own and not is_listening:
                unread.add(inode)
        for family in () if is_listening else _FAMILIES:
            unread |= own & _unread(next(diags), family, _UNCONNECTED, socket.IPPROTO_UDP)
            unread |= own & _unread(next(diags), family, _ESTABLISHED, socket.IPPROTO_TCP)
    return Requests(len(waits), max(waits, default=0), frozenset(() if waits else unread))
