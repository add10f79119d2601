"""Counts what findings cost, for the metrics.

A replica counts what it has saved, beyond what the job's snapshot already held. So each lost second
is counted by one replica, however often the job moves, and their counters can be added up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpusleuth_core.batches import JobId
from gpusleuth_core.findings import Cause, Finding, Phase, Status
from gpusleuth_core.metrics import LINGER_SECONDS

MOST_RESOLVED = 500
_REMEMBERED = 64  # Resolved findings of one job. One that was muted may open again.


class Resolved(NamedTuple):
    at: float
    account: "Account"
    name: str
    status: Status


class Ledger:
    """Of all of a replica's jobs, past and present."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        # From zero, because Prometheus cannot see a counter rise to its first value.
        self.lost_seconds = dict.fromkeys(Cause, 0)
        self.resolved = dict.fromkeys(Cause, 0)
        self._lately: deque[Resolved] = deque(maxlen=MOST_RESOLVED)

    def enter(
        self, account: "Account", name: str, status: Status, seconds: int, is_repeat: bool = False
    ) -> None:
        with self._lock:
            self.lost_seconds[status.cause] += seconds
            if status.phase is Phase.RESOLVED:
                self.resolved[status.cause] += not is_repeat
                self._lately.append(Resolved(self._clock(), account, name, status))

    def lately_resolved(self) -> list[Resolved]:
        """The latest first."""
        oldest = self._clock() - LINGER_SECONDS
        with self._lock:
            return [each for each in reversed(self._lately) if each.at > oldest]


class Account:
    """Of one job, since this replica took it."""

    def __init__(self, ledger: Ledger, job: JobId, inherited: Iterable[Finding]) -> None:
        self._ledger, self.job = ledger, job
        # Replaced whole, so that a scrape needs no lock.
        self.open = {finding.name: finding.status for finding in inherited}
        self.lost_seconds = 0
        self._counted = {name: _lost(status) for name, status in self.open.items()}
        self._unsaved: dict[str, Status] = {}

    def note(self, finding: Finding) -> None:
        self._unsaved[finding.name] = finding.status

    def saved(self) -> None:
        """Had the save failed, the job's next holder would have found the same again."""
        changed, self._unsaved = self._unsaved, {}
        for name, status in changed.items():
            is_repeat = name in self._counted and name not in self.open  # Reprocessed.
            counted = self._counted.pop(name, 0)
            seconds = max(_lost(status) - counted, 0)  # An estimate can shrink; a counter cannot.
            self._counted[name] = counted + seconds
            self.lost_seconds += seconds
            self._ledger.enter(self, name, status, seconds, is_repeat)
        known = self.open | changed
        self.open = {name: status for name, status in known.items() if status.phase is Phase.ACTIVE}
        for name in [each for each in self._counted if each not in self.open][:-_REMEMBERED]:
            del self._counted[name]


def _lost(status: Status) -> int:
    return status.impact.gpu_seconds_lost or 0
