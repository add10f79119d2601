"""What one probe hit costs, on an instruction that the kernel emulates and on one that it steps."""

from contextlib import ExitStack, closing

from gpusleuth_agent.discovery import procfs
from gpusleuth_agent.uprobes import links
from gpusleuth_agent.uprobes.elf import ElfFile
from gpusleuth_agent.uprobes.gates import Gate
from gpusleuth_agent.uprobes.groups import Probe
from gpusleuth_agent.uprobes.sites import find_sites
from support.children import python_child

# They take no arguments and change nothing. How each begins depends on the C library's build.
_FUNCTIONS = ("getppid", "sched_getcpu", "gethostid", "getlogin", "clock")
_CALLER = """
    import ctypes, sys, time
    print("ready")
    for name in sys.stdin:
        function, start = getattr(ctypes.PyDLL(None), name.strip()), time.thread_time()
        for _ in range(10_000):
            function()
        print((time.thread_time() - start) / 10_000)
"""


def _added_seconds(kernel, caller, file, site):
    plain = min(float(caller.ask(site.probe.symbol)) for _ in range(3))
    with ExitStack() as undo:
        options = {"path": file.path, "pid": caller.pid, "group": 0, "multi": kernel.multi_uprobes}
        for detach in links.attach(kernel.shared, [site], **options):
            undo.callback(detach)
        undo.callback((gate := Gate(kernel, caller.pid, 0)).remove)
        gate.open(1)
        return min(float(caller.ask(site.probe.symbol)) for _ in range(3)) - plain


def hit_seconds(kernel):
    """Emulated, and stepped. With no function of the first kind, both are the second."""
    with python_child(_CALLER) as caller:
        caller.hear()
        libc = next(f for f in procfs.mapped_files(caller.pid) if f.name.startswith("libc.so"))
        with closing(ElfFile(libc.handle)) as file:
            sites = find_sites(file, [Probe("on_trial", name) for name in _FUNCTIONS])
            cheap, dear = (each(sites, key=lambda site: site.is_stepped) for each in (min, max))
            return tuple(_added_seconds(kernel, caller, file, site) for site in (cheap, dear))
