"""Says which hot probes a job can do without, from the pace of its own steps.

While a job keeps its pace, diagnosis needs only a baseline, so hot probes come for a short look now
and then. They return in the window in which a rank slows down or stops. This is no detector: it
fires far below any alert's threshold, and a false alarm costs only CPU.

All of a job's ranks get their looks at once, by the wall clock. In a synchronous job each rank's
delay is every rank's, so looks in turn would cost it their sum.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from enum import Flag, auto

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_core.batches import SECOND_NS, JobId, Step


class Purpose(Flag):
    """What diagnosis reads a group of probes for."""

    NONE = 0
    SLOWDOWNS = auto()
    WORK = auto()  # Slowdowns too, but work that varies from step to step needs every sample.
    HANGS = auto()


# Diagnosis compares a slowdown with the last 10 to 20 s. A hang needs no baseline.
_BASELINE_SECONDS, _SURVEY_SECONDS = 8, 64
_STEPS_PER_LOOK, _SHORTEST_LOOK_SECONDS = 4, 0.5
_LEARNED_WINDOWS, _REMEMBERED_WINDOWS, _RECENT_WINDOWS = 16, 48, 4
# Of the usual step time, and in median deviations. Causes are named from 10%, and a GPU from 7%.
_JUMP, _JUMP_DEVIATIONS = 0.1, 6
_SHIFT, _SHIFT_DEVIATIONS = 0.06, 3
_STOPPED_STEPS, _STOPPED_SECONDS = 1.5, 0.9
_HOLD_SECONDS = 2.0
_NEW_PACE_SECONDS = 60.0
_SAME_WORK, _VARIED_WORK_SECONDS = 0.01, 60.0


def _median(values: Collection[float]) -> float:
    return sorted(values)[len(values) // 2]


class _Pace:
    """One rank's steps of one kind. A sample is the mean step time of a window."""

    def __init__(self) -> None:
        self.usual = 0.0
        self._history: deque[float] = deque(maxlen=_REMEMBERED_WINDOWS)
        self._recent: deque[float] = deque(maxlen=_RECENT_WINDOWS)
        self._jump = self._shift = self._normal_at = 0.0
        self._unlearned = 0

    def is_kept(self, seconds: float, now: float) -> bool:
        self._recent.append(min(seconds, self._jump or seconds))  # One spike is no shift.
        if self.usual and (seconds > self._jump or sum(self._recent) > self._shift):
            if now - self._normal_at > _NEW_PACE_SECONDS:
                self.usual, self._unlearned = 0.0, 0
                self._history.clear()
            return False
        self._normal_at = now
        self._history.append(seconds)
        self._unlearned += 1
        if self._unlearned == _LEARNED_WINDOWS:
            self._learn()
        return bool(self.usual)

    def _learn(self) -> None:
        usual = self.usual = _median(self._history)
        deviation = _median([abs(seconds - usual) for seconds in self._history])
        self._jump = usual + max(_JUMP * usual, _JUMP_DEVIATIONS * deviation)
        self._shift = _RECENT_WINDOWS * (usual + max(_SHIFT * usual, _SHIFT_DEVIATIONS * deviation))
        self._unlearned = 0


class _Rank:
    def __init__(self) -> None:
        self.step_seconds = 0.0
        self._paces: defaultdict[int, _Pace] = defaultdict(_Pace)
        self._work = 0
        self._stopped_at = self._slow_until = self._varied_until = 0.0

    def needs(self, steps: Sequence[Step], now: float) -> Purpose:
        if steps:
            self._note(steps, now)
        if now >= self._stopped_at:
            return ~Purpose.NONE
        if now < self._slow_until:
            return Purpose.SLOWDOWNS | Purpose.WORK
        return Purpose.WORK if now < self._varied_until else Purpose.NONE

    def _note(self, steps: Sequence[Step], now: float) -> None:
        total_ns, pace = 0, self._paces[steps[-1].kind]
        for step in steps:
            total_ns += step.duration_ns
            if work := step.work:
                if self._work and abs(work - self._work) > _SAME_WORK * work:
                    self._varied_until = now + _VARIED_WORK_SECONDS
                self._work = work
        if not pace.is_kept(total_ns / len(steps) / SECOND_NS, now):
            self._slow_until = now + max(_HOLD_SECONDS, _STEPS_PER_LOOK * pace.usual)
        self.step_seconds = pace.usual
        # With no pace yet it counts as stopped, so a young rank has every probe.
        self._stopped_at = now + (pace.usual and max(_STOPPED_SECONDS, _STOPPED_STEPS * pace.usual))


class Schedule:
    def __init__(self) -> None:
        self._ranks: dict[Process, _Rank] = {}
        self._unix = 0.0

    def resting(
        self, steps: Mapping[Process, Sequence[Step]], now: float, unix: float
    ) -> dict[JobId, Purpose]:
        """Takes every rank's steps of a window, and says what may rest during the next."""
        self._ranks = {process: self._ranks.get(process) or _Rank() for process in steps}
        jobs: defaultdict[JobId, set[Purpose]] = defaultdict(set)
        looks: dict[JobId, float] = {}
        for process, rank in self._ranks.items():
            jobs[process.job].add(rank.needs(steps[process], now))
            look = looks.get(process.job, _SHORTEST_LOOK_SECONDS)
            looks[process.job] = max(look, _STEPS_PER_LOOK * rank.step_seconds)
        resting = {}
        for job, needs in jobs.items():
            needed = Purpose.NONE
            for need in needs:
                needed |= need
            if unix % _BASELINE_SECONDS < looks[job] or self._is_due(_BASELINE_SECONDS, unix):
                needed |= Purpose.SLOWDOWNS | Purpose.WORK
            if self._is_due(_SURVEY_SECONDS, unix):
                needed |= Purpose.HANGS
            resting[job] = ~needed
        self._unix = unix
        return resting

    def _is_due(self, period: float, unix: float) -> bool:
        """A late window must not skip a look."""
        return unix // period != self._unix // period
