"""What is known of one process that makes no progress, and whether that shows it to be a rank."""

from dataclasses import dataclass, field

from gpusleuth_agent.collectors.python.stuck_stacks.effort import Effort
from gpusleuth_agent.collectors.python.stuck_stacks.requests import Requests
from gpusleuth_agent.cpython.dumps import Dump
from gpusleuth_agent.cpython.waits import Kind, Wait
from gpusleuth_agent.discovery.processes import Process
from gpusleuth_core.stacks import Activity

_BUSY_SECONDS = 0.05  # In a window.
_GROWTH = 1 << 20  # Bytes between two looks, which show a computation that gets somewhere.
_MOST_REMEMBERED = 4096
_LASTING = (Kind.ENDLESS, Kind.UNINTERRUPTIBLE)
_OWN_WORK = (Activity.OWN_CODE, Activity.CHECKPOINT)
_ONLY_RANKS = {
    Activity.JOINING,
    Activity.COLLECTIVE,
    Activity.BACKWARD,
    Activity.MODEL,
    Activity.OPTIMIZER,
    Activity.LOADER,
}


@dataclass
class Stall:
    effort: Effort = field(default_factory=Effort)
    dump: Dump | None = None
    looks_alike: int = 0  # In a row, that found it in the same functions, with no more memory.
    worker: tuple[int, Dump] | None = None  # Of its loader: the one that holds up a batch.
    requests: Requests = field(default_factory=Requests)
    reported_at: float = 0.0
    asked_at: float = 0.0
    is_examined: bool = False  # For signs that it trained before it was found.
    _sampled_at: float = 0.0
    _resident: int = 0  # The most that a look has found.
    _since: dict[Wait | int, float] | None = None  # Of each lasting wait and unread channel.
    _seen: set[Wait] = field(default_factory=set)
    _cpu_seconds: float | None = None
    _was_busy: bool = False

    def has_come_to_rest(self, cpu_seconds: float) -> bool:
        """Call it in every window. If so, the last look no longer says where it is."""
        before, self._cpu_seconds = self._cpu_seconds or cpu_seconds, cpu_seconds
        was_busy, self._was_busy = self._was_busy, cpu_seconds - before > _BUSY_SECONDS
        return was_busy and not self._was_busy

    def saw(self, dump: Dump, resident_bytes: int) -> None:
        is_alike = self.dump is not None and self.dump.functions == dump.functions
        has_grown = resident_bytes > self._resident + _GROWTH
        self._resident = max(self._resident, resident_bytes)
        self.dump, self.looks_alike = dump, self.looks_alike * (is_alike and not has_grown) + 1
        self.worker, self.reported_at = self.worker if is_alike else None, 0.0

    def sampled(self, requests: Requests, waits: list[Wait], now: float) -> bool:
        """Says whether that is news, after which the last look no longer says where it is."""
        lasting = {wait for wait in waits if wait.kind in _LASTING}
        before, had_requests, self._sampled_at = self._since, self.requests.waiting, now
        present: list[Wait | int] = [*lasting, *requests.unread]
        self._since = {each: (before or {}).get(each, now) for each in present}
        ages = [age for inode in requests.unread if (age := now - self._since[inode])]
        self.requests = Requests(len(ages), max(ages)) if ages else requests
        is_new = before is not None and not lasting <= self._seen
        self._seen = lasting | (self._seen if len(self._seen) < _MOST_REMEMBERED else set())
        return is_new or bool(self.requests.waiting and not had_requests)

    @property
    def held_seconds(self) -> float:
        """For how long the thread of its stack has been seen to stay held up."""
        wait = self.dump and self.dump.held_in
        since = (self._since or {}).get(wait) if wait else None
        return 0.0 if since is None else self._sampled_at - since

    @property
    def is_in_own_work(self) -> bool:
        return self.dump is not None and self.dump.activity in _OWN_WORK

    def details(self) -> dict[str, object]:
        details: dict[str, object] = {}
        if dump := self.dump:
            details |= {"stack": dump.stack, "threads": dump.threads or None}
            details |= {"activity": dump.activity.name, "own_frame": dump.own_frame}
            details["looks"] = self.looks_alike
            details["held_seconds"] = round(self.held_seconds, 1) or None
        if self.worker:
            pid, dump = self.worker
            details |= {"worker": pid, "worker_stack": dump.stack, "worker_frame": dump.own_frame}
        if self.requests.waiting:
            details["requests"] = self.requests.waiting
            details["request_seconds"] = round(self.requests.longest_wait, 1)
        return details

    def shows_a_rank(self, process: Process, may_be_launcher: bool) -> bool:
        """For one that was never seen to work. A launcher and its forks have RANK set too."""
        if self.dump is None or process.helper_of:
            return False
        if self.dump.activity in _ONLY_RANKS:
            return True
        is_numbered = process.rank is not None and (process.world_size or 0) > 1
        is_at_work = (is_numbered and self.is_in_own_work) or self.held_seconds > 0
        return is_at_work and not (may_be_launcher or process.stat.is_fork)
