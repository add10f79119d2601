"""The few rtnetlink queries that the collector makes, inside any network namespace."""

import errno
import os
import socket
import struct
from typing import NamedTuple

from gpusleuth_agent.discovery.netlink import (
    ATTRIBUTE,
    DONE,
    DUMP,
    ERROR,
    HEADER,
    REQUEST,
    attributes,
    messages,
    open_sockets,
)
from gpusleuth_core.text import printable

_NEW_LINK, _DELETE_LINK, _GET_LINK = 16, 17, 18
_NEW_QDISC, _GET_QDISC, _GET_NSID, _GET_STATS = 36, 38, 90, 94
_ACK, _ECHO = 0x4, 0x8
_NEWS = 0x1 | 0x8  # RTMGRP_LINK | RTMGRP_TC
_ROOT_QDISC = 0xFFFFFFFF
_UP_WITH_CARRIER = 0x10001  # IFF_UP | IFF_LOWER_UP
_LOOPBACK = 0x8

_LINK = struct.Struct("BxHiII")
_QDISC = struct.Struct("BxxxiIII")
_STATS = struct.Struct("BxxxII")
_MOST_NEWS = 2000


class Link(NamedTuple):
    number: int
    name: str
    kind: str  # "veth", "bond"… or "" for a device with hardware behind it.
    port_name: str
    is_loopback: bool
    is_up: bool
    times_down: int
    peer: tuple[int | None, int | None]  # The other end's namespace id, and its number there.


class Traffic(NamedTuple):
    sent: int
    received: int
    drops: int
    errors: int


class Queue(NamedTuple):
    kind: str
    handle: int
    waiting_bytes: int
    drops: int


class News(NamedTuple):
    links: list[tuple[Link, bool]]  # Each change, and whether the link still exists.
    queues: set[int]  # The numbers of links that may have got a qdisc.


def _text(data: bytes) -> str:
    # A pod with NET_ADMIN names its own interfaces.
    return printable(data.rstrip(b"\0").decode(errors="replace"))


def _integer(data: bytes | None) -> int | None:
    return struct.unpack("i", data)[0] if data else None


def _link(body: bytes) -> Link:
    _, _, number, flags, _ = _LINK.unpack_from(body)
    found = attributes(body, _LINK.size)
    return Link(
        number,
        name=_text(found.get(3, b"")),  # IFLA_IFNAME
        kind=_text(attributes(found.get(18, b"")).get(1, b"")),  # IFLA_LINKINFO, IFLA_INFO_KIND
        port_name=_text(found.get(38, b"")),  # IFLA_PHYS_PORT_NAME
        is_loopback=bool(flags & _LOOPBACK),
        is_up=flags & _UP_WITH_CARRIER == _UP_WITH_CARRIER,
        times_down=_integer(found.get(48)) or 0,  # IFLA_CARRIER_DOWN_COUNT
        peer=(_integer(found.get(37)), _integer(found.get(5))),  # IFLA_LINK_NETNSID, IFLA_LINK
    )


def _queue(body: bytes) -> Queue:
    found = attributes(body, _QDISC.size)
    _, _, drops, _, _, _, _, waiting = struct.unpack_from("QIIIIIII", found[3])  # TCA_STATS
    return Queue(_text(found[1]), _QDISC.unpack_from(body)[2], waiting, drops)


class Netlink:
    """Keeps its namespace alive until it is closed. Queries wait for the kernel's network lock."""

    def __init__(self, namespace_file: str) -> None:
        with open(namespace_file, "rb") as namespace:
            self.inode = os.fstat(namespace.fileno()).st_ino
            self._queries, self._news = open_sockets(namespace, socket.NETLINK_ROUTE, 2)
        self._news.bind((0, _NEWS))
        self._news.setblocking(False)

    def close(self) -> None:
        self._queries.close()
        self._news.close()

    def _ask(self, kind: int, flags: int, body: bytes) -> list[bytes]:
        """The answers. There is none if the interface has just gone, or has no such thing."""
        self._queries.send(HEADER.pack(16 + len(body), kind, REQUEST | flags, 0, 0) + body)
        answers: list[bytes] = []
        while True:
            for answer_kind, answer in messages(self._queries.recv(65536)):
                if answer_kind in (ERROR, DONE):
                    return answers
                answers.append(answer)
            if not flags:
                return answers

    def links(self) -> list[Link]:
        return [_link(body) for body in self._ask(_GET_LINK, DUMP, bytes(_LINK.size))]

    def news(self) -> News | None:
        """What happened since the last call. None if some of it was lost."""
        news, is_whole = News([], set()), True
        for _ in range(_MOST_NEWS):  # A pod that may change its links must not hold this thread.
            try:
                data = self._news.recv(65536)
            except BlockingIOError:
                return news if is_whole else None
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                is_whole = False
                continue
            for kind, body in messages(data):
                # A bridge speaks of its ports in the same messages, under its own family.
                if kind in (_NEW_LINK, _DELETE_LINK) and body[0] == socket.AF_UNSPEC:
                    news.links.append((_link(body), kind == _NEW_LINK))
                # The answer to `queue` is announced too, and must not prompt the next question.
                elif kind == _NEW_QDISC and b"noqueue" not in body:
                    news.queues.add(_QDISC.unpack_from(body)[1])
        return None

    def traffic(self, number: int) -> Traffic | None:
        for body in self._ask(_GET_STATS, 0, _STATS.pack(0, number, 1)):  # IFLA_STATS_LINK_64
            counts = struct.unpack_from("16Q", body, _STATS.size + ATTRIBUTE.size)
            _, _, received, sent, bad_in, bad_out, dropped_in, dropped_out, *_, missed = counts
            return Traffic(sent, received, dropped_in + dropped_out + missed, bad_in + bad_out)
        return None

    def queue(self, number: int) -> Queue | None:
        """The root qdisc, which sums all below it."""
        answers = self._ask(_GET_QDISC, _ACK | _ECHO, _QDISC.pack(0, number, 0, _ROOT_QDISC, 0))
        return next((queue for queue in map(_queue, answers) if queue.kind != "noqueue"), None)

    def queue_kinds(self, number: int) -> set[str]:
        answers = self._ask(_GET_QDISC, DUMP, _QDISC.pack(0, number, 0, 0, 0))
        return {_queue(body).kind for body in answers if _QDISC.unpack_from(body)[1] == number}

    def id_of(self, namespace_file: str) -> int | None:
        """The id by which this namespace's links refer to that one."""
        with open(namespace_file, "rb") as namespace:
            request = bytes(4) + struct.pack("HHI", 8, 3, namespace.fileno())  # NETNSA_FD
            answers = self._ask(_GET_NSID, 0, request)
        return _integer(attributes(answers[0], 4).get(1)) if answers else None
