"""What a job's summary is made of: a column for each field of the ranks' Accounts and steps."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from math import isfinite
from operator import attrgetter
from typing import NamedTuple

from gpusleuth_core.batches import SECOND_NS, Step
from gpusleuth_core.columns import floats
from gpusleuth_core.columns.packing import pack, unpack
from gpusleuth_core.columns.rows import Row
from gpusleuth_core.columns.states import KINDS

MOST_STEPS = 2048  # Of a rank in a window: a larger count would be rounded.
_LONGEST_SECONDS = 1e7
_PHASES = "data", "forward", "backward", "optimizer", "communication_wait", "handling"
_TIMES = attrgetter("duration_ns", *(f"{phase}_ns" for phase in _PHASES))


class Account(NamedTuple):
    """Of one rank's window. What was not measured is NaN."""

    steps: float
    run_delay: float  # These three are seconds.
    worker_cpu: float
    gc: float
    stored: float  # These two are bytes.
    written: float
    exits: float  # Of processes.
    wire: float  # The share of the window in which its node's busiest RDMA port was sending.
    workers: float
    cpus: float
    cpu_limit: float


class StepTimes(NamedTuple):
    """A Step, in seconds."""

    kind: float
    before_end: float  # By how much it ended before its window did.
    duration: float
    data: float
    forward: float
    backward: float
    optimizer: float
    communication_wait: float
    handling: float
    work: float
    backward_passes: float

    @classmethod
    def of(cls, step: Step, end_ns: int) -> "StepTimes":
        kind = step.kind if step.kind in KINDS else Step.TRAINING
        times = end_ns - step.start_ns - step.duration_ns, *_TIMES(step)
        return cls._make([kind, *[ns / SECOND_NS for ns in times], step.work, step.backward_passes])

    @property
    def busy(self) -> float:
        """Its duration, less the time in which a server had no request."""
        if self.kind != Step.INFERENCE:
            return self.duration
        return self.data + self.forward + self.communication_wait + self.handling

    def message(self, end_ns: int) -> Step:
        before_end, duration, *phases = (round(seconds * SECOND_NS) for seconds in self[1:-2])
        step = Step(
            kind=Step.Kind.Name(int(self.kind)),
            start_ns=end_ns - before_end - duration,
            duration_ns=duration,
            work=min(int(self.work), 2**63),
            backward_passes=min(int(self.backward_passes), 2**31),
        )
        for name, ns in zip(_PHASES, phases, strict=True):
            setattr(step, f"{name}_ns", ns)
        return step


def summed(steps: Sequence[StepTimes]) -> tuple[int, Row]:
    """The steps of one kind. Of a job that also evaluates in this window, those that train."""
    if not steps:
        return 0, Row()
    kind = next((s.kind for s in reversed(steps) if s.kind != Step.INFERENCE), Step.INFERENCE)
    steps = [step for step in steps if step.kind == kind]
    _, _, period, data, forward, backward, optimizer, wait, *_ = map(sum, zip(*steps, strict=True))
    other = sum([max(step.busy - sum(step[3:8]), 0) for step in steps])
    first, last = steps[0].before_end + steps[0].duration, steps[-1].before_end
    sums = period, data, forward, backward, optimizer, other, wait
    return int(kind), Row(len(steps), first, last, *sums)


def encode(accounts: Sequence[Account], by_rank: Sequence[Sequence[StepTimes]]) -> bytes:
    columns = *zip(*accounts, strict=True), *zip(*chain.from_iterable(by_rank), strict=True)
    return pack(floats.encode(chain(*columns), bits=10))


def _are_possible(times: "array[float]", count: int) -> bool:
    kinds, seconds = times[:count], times[count : -2 * count]
    return (
        isfinite(sum(times))
        and set(kinds).issubset(KINDS)
        and min(times[2 * count :]) >= 0 < min(times[2 * count : 3 * count])
        and -_LONGEST_SECONDS < min(seconds) <= max(seconds) < _LONGEST_SECONDS
    )


def columns(data: bytes, ranks: int) -> tuple["array[float]", "array[float]"]:
    """Of the accounts, and of the steps. Raises ValueError."""
    values, edge = floats.decode(unpack(data)), ranks * len(Account._fields)
    accounts, times, counts = values[:edge], values[edge:], values[:ranks]
    count, rest = divmod(len(times), len(StepTimes._fields))
    if (
        rest
        or len(accounts) < edge
        or not sum([abs(n // 1) for n in counts]) == count == sum(counts)
    ):
        raise ValueError("the steps of a batch do not add up")
    if count and not _are_possible(times, count):
        raise ValueError("a batch has steps that cannot be")
    return accounts, times


def decode(data: bytes, ranks: int) -> list[list[StepTimes]]:
    """By rank. Raises ValueError."""
    accounts, times = columns(data, ranks)
    count = len(times) // len(StepTimes._fields)
    steps = [StepTimes._make(times[number::count]) for number in range(count)]
    return [steps[int(a) : int(b)] for a, b in pairwise(accumulate(accounts[:ranks], initial=0))]
