"""Starts a program that will open a job's files by name, so that the names cannot mislead it.

py-spy opens /proc/PID/root/NAME. A job could make NAME a symbolic link, which would be followed
from the agent's root, or a device that its own container may not open. So the program gets a mount
namespace in which /proc/PID/root leads to a copy of the job's mounts that allows neither. It also
keeps only the capabilities that reading takes.

Namespaces and capabilities belong to a thread, so each half is done on a throwaway one.
"""

import ctypes
import os
import struct
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")

_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # The same on every processor.
_HERE, _NO_FOLLOW, _RECURSIVE = -100, 0x100, 0x8000
_COPY, _FROM_DESCRIPTOR = 0x1, 0x4
_READ_ONLY, _NO_DEVICES, _NO_PROGRAMS, _NO_LINKS = 0x1, 0x4, 0x8, 0x200000
_SLAVE = 1 << 19  # Unmounts reach the copy, and nothing that is done to it goes back.
_DROP_CAPABILITY = 24
_KEPT_CAPABILITIES = (2, 19)  # CAP_DAC_READ_SEARCH and CAP_SYS_PTRACE.

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _call(number: int, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return _checked(_libc.syscall(ctypes.c_long(number), *words))


def _on_a_new_thread(work: Callable[[], Result]) -> Result:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future.result()


def _move_to_a_copy_of_the_mounts(restrictions: int = 0) -> None:
    _checked(_libc.unshare(_CLONE_NEWNS))
    settings = struct.pack("4Q", restrictions, 0, _SLAVE, 0)
    _call(_MOUNT_SETATTR, _HERE, b"/", _RECURSIVE, settings, len(settings))


def start_confined(pid: int, start: Callable[[], Result], held: ExitStack) -> Result:
    """Calls `start`, which starts the program. Close `held` once that has ended. Raises OSError."""

    def hold(descriptor: int) -> int:
        held.callback(os.close, descriptor)
        return descriptor

    def open_harmless_root() -> int:
        myself = hold(os.open("/proc/thread-self", os.O_PATH))
        theirs = hold(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
        _checked(_libc.unshare(_CLONE_FS))
        _checked(_libc.setns(theirs, _CLONE_NEWNS))
        _move_to_a_copy_of_the_mounts(_READ_ONLY | _NO_DEVICES | _NO_PROGRAMS | _NO_LINKS)
        hold(os.open("ns/mnt", os.O_RDONLY, dir_fd=myself))  # The copy outlives this thread.
        return hold(os.open("/", os.O_PATH))

    def start_with(root: int) -> Result:
        _move_to_a_copy_of_the_mounts()
        flags = _COPY | _NO_FOLLOW | os.O_CLOEXEC
        link = hold(_call(_OPEN_TREE, _HERE, b"/proc/self/fd/%d" % root, flags))
        _call(_MOVE_MOUNT, link, b"", _HERE, b"/proc/%d/root" % pid, _FROM_DESCRIPTOR)
        for capability in set(range(64)).difference(_KEPT_CAPABILITIES):
            _libc.prctl(_DROP_CAPABILITY, ctypes.c_ulong(capability))  # The last ones do not exist.
        return start()

    root = _on_a_new_thread(open_harmless_root)
    return _on_a_new_thread(lambda: start_with(root))
