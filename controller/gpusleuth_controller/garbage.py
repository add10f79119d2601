"""Makes Python's garbage collections few and short, but not so few that ended jobs pile up."""

import gc
import threading

from gpusleuth_core.heap import give_back

_YOUNG_OBJECTS = 50_000
_FULL_COLLECTION_SECONDS = 60.0


def settle() -> None:
    """What the imports made would be walked by every full collection, which stops all jobs."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def keep_collecting(stop: threading.Event, seconds: float = _FULL_COLLECTION_SECONDS) -> None:
    """Ranks under examination refer to each other, and hold megabytes that Python does not count.

    Left to itself, it would keep an ended job's frames for hours.
    """
    while not stop.wait(seconds):
        gc.collect()
        give_back()
