"""Finds the Unix sockets and pipes on which input lies unread."""

import fcntl
import os
import re
import socket
import stat
import struct
import termios
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from gpusleuth_agent.discovery import netlink

_BY_FAMILY = 20
MOST_SOCKETS = 20_000
_MOST_DESCRIPTORS = 4096
_UNIX_QUERY = struct.Struct("BxxxIII8x")  # unix_diag_req
_UNIX_SOCKET = struct.Struct("4xI8x")  # unix_diag_msg
_ANY_STATE, _SHOW_NAME_AND_QUEUES = 0xFFFFFFFF, 0x11
_NAME, _QUEUES = 0, 4
_PIPE = re.compile(r"pipe:\[(\d+)\]")


def answers(diag: socket.socket, query: bytes) -> Iterator[bytes]:
    flags = netlink.REQUEST | netlink.DUMP
    diag.send(
        netlink.HEADER.pack(netlink.HEADER.size + len(query), _BY_FAMILY, flags, 0, 0) + query
    )
    while True:
        for kind, body in netlink.messages(diag.recv(1 << 16)):
            if kind in (netlink.DONE, netlink.ERROR):
                return
            yield body


def unix_sockets(diag: socket.socket) -> Iterator[tuple[int, bool]]:
    """Each one's inode, and whether it has a name, as a listener and its connections do."""
    query = _UNIX_QUERY.pack(socket.AF_UNIX, _ANY_STATE, 0, _SHOW_NAME_AND_QUEUES)
    for body in islice(answers(diag, query), MOST_SOCKETS):
        attributes = netlink.attributes(body, _UNIX_SOCKET.size)
        if any(attributes.get(_QUEUES, b"")[:4]):
            yield _UNIX_SOCKET.unpack_from(body)[0], _NAME in attributes


def _holds_bytes(link: str) -> bool:
    """The job may have put something else there by now, which must not be opened."""
    handle = os.open(link, os.O_PATH)
    try:
        if not _PIPE.fullmatch(os.readlink(path := f"/proc/self/fd/{handle}")):
            return False
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    finally:
        os.close(handle)


def pipes(pid: int) -> Iterator[int]:
    """Only those that it reads itself: one more reader then changes nothing for any writer."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for each in islice(descriptors, _MOST_DESCRIPTORS):
            with suppress(OSError):
                found = _PIPE.fullmatch(os.readlink(each.path))
                if found and os.lstat(each.path).st_mode & stat.S_IRUSR and _holds_bytes(each.path):
                    yield int(found[1])
