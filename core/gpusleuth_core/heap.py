"""glibc keeps free pages that lie between used ones, so a process would stay at its peak size."""

import ctypes


def give_back() -> None:
    """With another C library it does nothing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
