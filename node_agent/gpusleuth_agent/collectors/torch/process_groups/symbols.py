"""Finds the variables that lead to a process's recorders. They are local symbols."""

import re
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import NamedTuple

from gpusleuth_agent.discovery.procfs import MappedFile
from gpusleuth_agent.uprobes.elf import BadElf, ElfFile

CUDA_LIBRARY = re.compile(r"libtorch_cuda\.so")
_CPU_LIBRARY = re.compile(r"libtorch_cpu\.so")
# FlightRecorder::get()::instance, which ProcessGroupNCCL writes to: to 2.7, to 2.10, and since.
_INSTANCE = [
    f"_ZZN4c10d14FlightRecorder{event}3getEvE8instance"
    for event in ("", "IN2at4cuda9CUDAEventEE", "IN3c104cuda9CUDAEventEE")
]
# getFlightRecorder()::registry, from 2.15: a map from each backend's name to the hook's recorder.
_REGISTRY = [
    "_ZZN4c10d17getFlightRecorderERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE8registry"
]
# The hook of 2.15, which marks a batch's sends and receives as finished when they are queued.
_HASTY_HOOK = ["_ZN4c10d18FlightRecorderHook15retireCompleted*"]
_CACHED_FILES = 256


class Variables(NamedTuple):
    instance: int | None
    registry: int | None
    has_hasty_hook: bool


class Symbols:
    """For any thread. Ranks share their libraries, and the first to ask looks for them all."""

    def __init__(self) -> None:
        self._lookups: OrderedDict[object, Future[int | None]] = OrderedDict()
        self._lock = threading.Lock()

    def variables(self, files: list[MappedFile]) -> Variables:
        registry = self._address(files, _CPU_LIBRARY, _REGISTRY)
        has_hasty_hook = bool(registry and self._address(files, _CPU_LIBRARY, _HASTY_HOOK))
        return Variables(self._address(files, CUDA_LIBRARY, _INSTANCE), registry, has_hasty_hook)

    def _address(
        self, files: list[MappedFile], library: re.Pattern[str], names: list[str]
    ) -> int | None:
        if mapped := next((file for file in files if library.match(file.name)), None):
            with suppress(OSError, BadElf), closing(ElfFile(mapped.handle)) as file:
                bias = file.load_bias(mapped.address, mapped.offset)
                address = self._look_up(file, names)
                return None if bias is None or address is None else bias + address
        return None

    def _look_up(self, file: ElfFile, names: list[str]) -> int | None:
        key, own = (file.identity, names[0]), Future[int | None]()
        with self._lock:
            lookup = self._lookups.setdefault(key, own)
            if len(self._lookups) > _CACHED_FILES:
                self._lookups.popitem(last=False)
        if lookup is own:
            try:
                symbols = [symbol for found in file.find(names).values() for symbol in found]
                own.set_result(symbols[0].address if symbols else None)
            except Exception as error:
                own.set_exception(error)
                with self._lock:
                    self._lookups.pop(key, None)
        return lookup.result()
