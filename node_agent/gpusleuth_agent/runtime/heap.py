"""Keeps the agent's heap small. Loading BPF and searching symbols leave megabytes of it free.

Only glibc has these calls, and with another C library they do nothing.
"""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_LARGE = 1 << 20


def limit_slack() -> None:
    """Left alone, each thread's arena keeps twice the largest block that was ever freed."""
    if option := getattr(ctypes.CDLL(None), "mallopt", None):
        option(_TRIM_THRESHOLD, _LARGE)
        option(_MMAP_THRESHOLD, _LARGE)
        option(_ARENA_MAX, 1)  # Under the GIL, threads hardly ever allocate at once.
