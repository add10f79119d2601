"""What each rank did in a window, as bits, so that a node's ranks are looked at in one go."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpusleuth_core.batches import Step

KINDS = (Step.TRAINING, Step.INFERENCE, Step.GRADIENT)


class State:
    """Plain numbers, which are many times as quick as an enum's."""

    KIND = 3  # Of the steps that its row sums up, or 0 if it finished none.
    MOVED = 4  # It finished a step or a collective, or launched a kernel.
    COMMUNICATES = 8
    IS_STAGE = 16  # Of a pipeline: it sends to or receives from single peers.
    ON_GPU = 32
    SHARES_GPU = 64  # With another workload's kernels.
    HAS_EVENTS = 128
    EXITED = 256
    STALLED = 512
    HAS_KERNELS = 1024


class States(NamedTuple):
    """From `everyone` on, each is a set of ranks, with a bit for each position in the batch."""

    data: bytes
    each: tuple[int, ...]
    kinds: tuple[tuple[int, int], ...]  # Each kind of step, with the ranks that made it.
    everyone: int
    stepped: int
    moved: int
    communicates: int
    is_stage: int
    on_gpu: int
    shares_gpu: int
    has_events: int
    exited: int
    stalled: int
    has_kernels: int


def encode(states: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(states)}H", *states)


@lru_cache(maxsize=4096)
def decode(data: bytes) -> States:
    each = struct.unpack_from(f"<{len(data) // 2}H", data)

    def having(bits: int, value: int) -> int:
        return sum(1 << position for position, state in enumerate(each) if state & bits == value)

    kinds = tuple((kind, ranks) for kind in KINDS if (ranks := having(State.KIND, kind)))
    flags = (having(1 << bit, 1 << bit) for bit in range(2, State.HAS_KERNELS.bit_length()))
    return States(data, each, kinds, having(0, 0), sum(ranks for _, ranks in kinds), *flags)


def without_steps(data: bytes) -> bytes:
    return encode([state & ~State.KIND for state in decode(data).each])
