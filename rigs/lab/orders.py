"""A few numbers in shared memory, by which the lab steers a rank or a neighbour."""

import mmap
import os

_NAMES = ("level", "garbage", "fetch", "decode", "extra", "stray", "last_step")
_NAMES += ("refill", "sleep", "skip", "swap")  # For the jobs on virtual GPUs.


class Orders:
    def __init__(self, path):
        self.path = path
        file = os.open(path, os.O_RDWR | os.O_CREAT)
        os.ftruncate(file, 8 * len(_NAMES))
        self._values = memoryview(mmap.mmap(file, 0)).cast("d")
        os.close(file)

    def __getitem__(self, name):
        return self._values[_NAMES.index(name)]

    def __setitem__(self, name, value):
        self._values[_NAMES.index(name)] = value
