"""What an unprivileged pod can do to whoever reads its files and counts its processes."""

import fcntl
import mmap
import os
import signal
import time

kept = []


def map_as_code(path):
    """Any file will do: nothing has to load it."""
    file = open(path, "rb")  # noqa: SIM115
    mapping = mmap.mmap(file.fileno(), 64, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)
    kept.append((file, mapping))
    return file.fileno()


def stall_readers_of(path):
    """Opening a leased file waits for the holder to let go, for 45 s."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fcntl.fcntl(map_as_code(path), fcntl.F_SETLEASE, fcntl.F_WRLCK)


def is_stalling_a_reader():
    return fcntl.fcntl(kept[-1][0], fcntl.F_GETLEASE) == fcntl.F_RDLCK


def stop_stalling():
    fcntl.fcntl(kept[-1][0], fcntl.F_SETLEASE, fcntl.F_UNLCK)


def crowd(count):
    for _ in range(count):
        if os.fork() == 0:
            time.sleep(600)
            os._exit(0)


def storm(count):
    for _ in range(count):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
