"""What really happened in a run, from the injector's notes and the job's own log alone."""

from collections import defaultdict
from statistics import fmean

import msgspec

LEAST_DELAY = 0.10  # A fault that cost less is no trial.
MOST_OUTSIDE_CPU = 0.25  # Of a core, over a run. With more, the machine was not the lab's.
_WARM_UP, _AFTERMATH, _NEARBY = 2.0, 1.0, 7.0


class Step(msgspec.Struct, array_like=True):
    label: str
    start: float
    end: float

    @property
    def is_regular(self):
        return self.label not in ("evaluation", "checkpoint")


class Injection(msgspec.Struct, omit_defaults=True):
    fault: str
    cause: str | None  # None for what is innocent.
    rank: int | None  # None where no rank deserves the blame.
    level: float
    node: int | None = None  # Where there are several.
    is_final: bool = False  # It lasts until the job's watchdog ends the job.


class Episode(msgspec.Struct):
    injections: list[Injection]
    shape: str  # steady, spikes, drift, first-step, pair, hang, innocent or restart.
    start: float = 0.0  # Unix time.
    end: float = 0.0
    delay: float = 0.0  # By what share the job's steps really grew longer.

    @property
    def title(self):
        faults = " + ".join(injection.fault for injection in self.injections)
        return f"{faults} ({self.shape})" if faults else self.shape

    @property
    def causes(self):
        return [injection.cause for injection in self.injections if injection.cause]

    @property
    def is_trial(self):
        return bool(self.causes) and self.delay >= LEAST_DELAY

    @property
    def is_innocent(self):
        return not self.causes and self.delay < LEAST_DELAY


class Load(msgspec.Struct, array_like=True):
    """CPU seconds so far: of processes outside the lab, and withheld by the hypervisor."""

    at: float
    outside: float
    stolen: float


class Setting(msgspec.Struct):
    """How a job on virtual GPUs was run."""

    waiting: str  # Whether all ranks call .item() in each step, some, or none.
    synchronisers: list[int]
    timing: bool  # TORCH_NCCL_ENABLE_TIMING
    model: str


class Truth(msgspec.Struct):
    workload: str
    ranks: int
    start: float
    end: float
    episodes: list[Episode]
    steps: list[Step]
    loads: list[Load]
    setting: Setting | None = None

    def delay(self, start, end):
        """By what share steps in that time were longer than healthy ones of their kind nearby."""
        steps = [step for step in self.steps if step.is_regular]
        healthy = [step for step in steps if self._is_healthy(step) and not _in(step, start, end)]
        by_label = defaultdict(list)
        for step in healthy:
            by_label[step.label].append(step.end - step.start)
        usual = {label: fmean(seconds) for label, seconds in by_label.items()}

        def pace(some, unfinished=0.0):
            some = [step for step in some if step.label in usual]
            expected = sum(usual[step.label] for step in some) or min(usual.values())
            return (sum(step.end - step.start for step in some) + unfinished) / expected

        # The machine's speed wanders, so the comparison is with the seconds on either side.
        nearby = [step for step in healthy if _in(step, start - _NEARBY, end + _NEARBY)]
        during = [step for step in steps if _in(step, start, end)]
        return pace(during, max(end - self.steps[-1].end, 0)) / pace(nearby or healthy) - 1

    def _is_healthy(self, step):
        is_warm = step.start > self.steps[0].end + _WARM_UP
        return is_warm and not any(_in(step, e.start, e.end + _AFTERMATH) for e in self.episodes)

    def load(self, start, end):
        """The cores that outsiders used, and that the hypervisor withheld, in about that time."""
        first = max((x for x in self.loads if x.at <= start), default=self.loads[0], key=_at)
        last = min((x for x in self.loads if x.at >= end), default=self.loads[-1], key=_at)
        seconds = last.at - first.at or 1
        return (last.outside - first.outside) / seconds, (last.stolen - first.stolen) / seconds

    @property
    def was_disturbed(self):
        return self.load(self.start, self.end)[0] > MOST_OUTSIDE_CPU


def _at(load):
    return load.at


def _in(step, start, end):
    return step.end > start and step.start < end
