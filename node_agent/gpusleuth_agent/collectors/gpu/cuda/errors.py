"""Turns the errors of one window into a few events."""

import ctypes
from collections import defaultdict
from ctypes import c_int64, c_uint32, c_uint64

from gpusleuth_agent.collectors.gpu.cuda.functions import FUNCTIONS, Tally
from gpusleuth_agent.runtime.window import Window
from gpusleuth_core.signals import cuda as signals

_MOST_EVENTS = 8  # For one process in one window.

# The driver gives these numbers the same meaning.
NAMES = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    3: "cudaErrorInitializationError",
    4: "cudaErrorCudartUnloading",
    46: "cudaErrorDevicesUnavailable",
    100: "cudaErrorNoDevice",
    214: "cudaErrorECCUncorrectable",
    220: "cudaErrorNvlinkUncorrectable",
    226: "cudaErrorContained",
    700: "cudaErrorIllegalAddress",
    701: "cudaErrorLaunchOutOfResources",
    702: "cudaErrorLaunchTimeout",
    710: "cudaErrorAssert",
    714: "cudaErrorHardwareStackError",
    715: "cudaErrorIllegalInstruction",
    716: "cudaErrorMisalignedAddress",
    719: "cudaErrorLaunchFailure",
    802: "cudaErrorSystemNotReady",
    999: "cudaErrorUnknown",
}


class Error(ctypes.Structure):
    _fields_ = (
        ("at", c_uint64),
        ("bytes", c_uint64),
        ("pid", c_uint32),
        ("function", c_uint32),
        ("code", c_int64),
    )


def report(errors: list[Error], window: Window) -> None:
    by_process: defaultdict[int, dict[tuple[bool, int, int], list[Error]]] = defaultdict(dict)
    for error in errors:
        is_lookup = FUNCTIONS[error.function].tally is Tally.LOOKUP
        # Jobs ask for both the name and the text, and the runtime may ask the driver.
        kind = (is_lookup, 0 if is_lookup else error.function, error.code)
        by_process[error.pid].setdefault(kind, []).append(error)
    for pid in by_process.keys() & window.processes.keys():
        sink, kinds = window.rank(window.processes[pid]), by_process[pid]
        # Lookups come last, so that a job that lists every code crowds out no real error.
        for kind in sorted(kinds, key=lambda kind: kind[0])[:_MOST_EVENTS]:
            (is_lookup, _, code), same = kind, kinds[kind]
            sink.event(
                signals.ERROR_LOOKED_UP if is_lookup else signals.ERROR,
                same[0].at,
                FUNCTIONS[same[0].function].symbol,
                code=code,
                name=NAMES.get(code),
                count=None if is_lookup else len(same),
                bytes=max(error.bytes for error in same) or None,
            )
