"""One network namespace's interfaces: their changes of state, their counters and their queues."""

import time
from collections import defaultdict

from gpusleuth_agent.collectors.comms.nic.netlink import Link, Netlink, News
from gpusleuth_agent.runtime.sampling import Increases
from gpusleuth_agent.runtime.window import Sink
from gpusleuth_core.signals import network as signals

_TRAFFIC = (signals.SENT, signals.RECEIVED, signals.DROPS, signals.ERRORS)
_MOST_CHANGES = 8  # Per interface and window.


class Interface:
    def __init__(self, netlink: Netlink, link: Link) -> None:
        self.link = link
        self.has_been_up = link.is_up
        self.has_visible_queue = False
        self.may_have_queue = True
        self._netlink = netlink
        self._increases = Increases()
        self._queue: tuple[str, int] | None = None
        self._has_looked_for_queue = False

    def update(self, link: Link) -> list[str]:
        """Takes its new state, and returns the changes that led there."""
        before, self.link = self.link, link
        self.may_have_queue = True  # A link gets its default qdisc when it comes up.
        was_known, self.has_been_up = self.has_been_up, self.has_been_up or link.is_up
        if link.is_up != before.is_up:
            return ["up" if link.is_up else "down"] if was_known else []
        # The kernel may announce a lost carrier only once it is back; then just this count tells.
        return ["down", "up"] if link.is_up and link.times_down > before.times_down else []

    def report_traffic(self, sink: Sink) -> None:
        if traffic := self._netlink.traffic(self.link.number):
            for signal, value in zip(_TRAFFIC, traffic, strict=True):
                if (increase := self._increases.since_last(signal.name, value)) is not None:
                    sink.reading(signal, increase, self.link.name)

    def report_queue(self, sink: Sink, subject: str) -> bool:
        """Whether it has one."""
        if not self.may_have_queue:
            return False
        queue = self._netlink.queue(self.link.number)
        self.may_have_queue = bool(queue)
        identity = queue and (queue.kind, queue.handle)
        if identity != self._queue:
            self._queue = identity
            if self._has_looked_for_queue:  # So all of its drops are new.
                self._increases.since_last("queue", 0)
            # pfifo_fast counts its length per CPU, which is too dear to sum for each packet.
            self.has_visible_queue = bool(queue) and (
                "pfifo_fast" not in self._netlink.queue_kinds(self.link.number)
            )
        self._has_looked_for_queue = True
        if queue:
            sink.reading(signals.QUEUE_LENGTH, queue.waiting_bytes, subject)
            if (drops := self._increases.since_last("queue", queue.drops)) is not None:
                sink.reading(signals.QUEUE_DROPS, drops, subject)
        return self.may_have_queue


class Namespace:
    def __init__(self, namespace_file: str) -> None:
        self.netlink = Netlink(namespace_file)
        self.node_id: int | None = None  # What its links call the node's namespace.
        self.interfaces = {
            link.number: Interface(self.netlink, link) for link in self.netlink.links()
        }

    def follow_links(self) -> dict[Interface, list[str]]:
        """Brings the interfaces up to date, and returns how each changed, even one that is gone."""
        news = self.netlink.news() or self._catch_up()
        for number in news.queues & self.interfaces.keys():
            self.interfaces[number].may_have_queue = True
        changes: defaultdict[Interface, list[str]] = defaultdict(list)
        for link, remains in news.links:
            interface = self.interfaces.setdefault(link.number, Interface(self.netlink, link))
            changes[interface] += interface.update(link._replace(is_up=link.is_up and remains))
            if not remains:
                del self.interfaces[link.number]
        return changes

    def _catch_up(self) -> News:
        links = {link.number: link for link in self.netlink.links()}
        gone = [(each.link, False) for n, each in self.interfaces.items() if n not in links]
        return News(gone + [(link, True) for link in links.values()], set())


def report_changes(sink: Sink, interface: Interface, states: list[str]) -> None:
    for state in states[-_MOST_CHANGES:]:
        sink.event(signals.LINK_CHANGE, time.monotonic_ns(), interface.link.name, state=state)
