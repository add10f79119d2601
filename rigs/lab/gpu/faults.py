"""The injectors. Each is a context in which the fault holds, at a level from 0 to 1."""

import signal
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from gpusleuth_core.findings import Cause
from support.children import child
from support.nvml import GIB

SLOWDOWN_SECONDS, HANG_SECONDS = 6, 11
_FOR_EVER = 1000


def _between(weakest, strongest, injection):
    return weakest + (strongest - weakest) * injection.level


@contextmanager
def _switched(switch, on, off=0):
    switch(on)
    yield
    switch(off)


def _order(rig, injection, name, value):
    return _switched(partial(rig.orders[injection.rank].__setitem__, name), value)


def _gpu(rig, injection):
    return rig.machine.gpus[injection.rank]


def _slow_gpu(rig, injection, power_falls):
    slow = partial(_gpu(rig, injection).slow, power_falls=power_falls)
    return _switched(slow, _between(0.2, 0.6, injection))


@contextmanager
def _stuck_gpu(rig, injection, kind):
    _gpu(rig, injection).stick(kind)
    yield
    _gpu(rig, injection).release()


def _slow_link(rig, injection, kind):
    slow = partial(rig.machine.nodes[injection.node].slow_link, kind=kind)
    return _switched(slow, rig.workload.link_slowdown * _between(1, 1.6, injection))


@contextmanager
def _downed_link(rig, injection):
    rig.machine.nodes[injection.node].link_down()
    yield
    rig.machine.nodes[injection.node].link_up()


def _stray_errors(rig, injection):
    return _switched(rig.machine.nodes[injection.node].stray_errors, 2)


def _sleeping_host(rig, injection):
    return _order(rig, injection, "sleep", _FOR_EVER if injection.is_final else HANG_SECONDS)


def _stopped_host(rig, injection):
    return _switched(rig.ranks[injection.rank].send_signal, signal.SIGSTOP, signal.SIGCONT)


def _host_delay(rig, injection, name):
    # A host that does not wait for its device has a whole step to spare, and a lead to use up.
    spare = 0 if injection.rank in rig.synchronisers else 1.3
    steps = spare + _between(0.3, 0.7, injection)
    return _order(rig, injection, name, steps * rig.step_seconds())


@contextmanager
def _cpu_limit(rig, injection):
    pid = rig.ranks[injection.rank].pid
    rig.limited.limit_cpu(_between(0.03, 0.015, injection))
    rig.limited.take(pid)
    yield
    rig.limited.limit_cpu(None)
    rig.cgroup.take(pid)


def _hot_gpu(rig, injection):
    return _switched(_gpu(rig, injection).overheat, _between(0.2, 1, injection))


@contextmanager
def _shared_gpu(rig, injection):
    with child("sleep", _FOR_EVER) as intruder:
        share = partial(_gpu(rig, injection).share, intruder.pid)
        with _switched(share, _between(0.2, 1, injection)):
            yield


def _narrow_pcie(rig, injection):
    def narrow(width):
        _gpu(rig, injection).narrow_pcie(width, replays_per_second=300 * (width < 16))

    return _switched(narrow, 1 if injection.level > 0.5 else 2, 16)


def _full_gpu(rig, injection):
    return _order(rig, injection, "refill", _between(40, 50, injection) * GIB)


@contextmanager
def _lost_gpu(rig, injection):
    _gpu(rig, injection).fall_off_bus()
    yield


@contextmanager
def _nothing(rig, injection):
    yield


class Fault(NamedTuple):
    cause: Cause | None  # None for what is innocent.
    inject: Callable
    is_of_a_node: bool = False  # Else of a rank.
    hangs: bool = False
    level: float | None = None  # Where it is not drawn.


_slow = partial(Fault, Cause.GPU_SLOW)
_stuck = partial(Fault, Cause.GPU_STUCK, hangs=True)
_link = partial(Fault, is_of_a_node=True)
_mismatch = partial(Fault, Cause.COLLECTIVE_MISMATCH, hangs=True)
FAULTS = {
    "slow-gpu-20/keeps-power": _slow(partial(_slow_gpu, power_falls=False), level=0),
    "slow-gpu-20/power-falls": _slow(partial(_slow_gpu, power_falls=True), level=0),
    "slow-gpu/keeps-power": _slow(partial(_slow_gpu, power_falls=False)),
    "slow-gpu/power-falls": _slow(partial(_slow_gpu, power_falls=True)),
    "stuck-gpu/full-grid": _stuck(partial(_stuck_gpu, kind="full-grid")),
    "stuck-gpu/one-block": _stuck(partial(_stuck_gpu, kind="one-block")),
    "stuck-gpu/idle": _stuck(partial(_stuck_gpu, kind="idle")),
    "slow-link/congested": _link(Cause.NIC_CONTENTION, partial(_slow_link, kind="congested")),
    "slow-link/lossy": _link(Cause.NETWORK_FAULT, partial(_slow_link, kind="lossy")),
    "slow-link/narrow": _link(Cause.NETWORK_FAULT, partial(_slow_link, kind="narrow")),
    "downed-link": _link(Cause.NETWORK_FAULT, _downed_link, hangs=True),
    "stalled-host/asleep": Fault(Cause.RANK_STALLED, _sleeping_host, hangs=True),
    "stalled-host/stopped": Fault(Cause.RANK_STALLED, _stopped_host, hangs=True),
    "slow-loader": Fault(Cause.DATA_LOADER_STALL, partial(_host_delay, name="fetch")),
    "gc-churn": Fault(Cause.PYTHON_GC, partial(_host_delay, name="garbage")),
    "cpu-limit": Fault(Cause.CPU_THROTTLED, _cpu_limit),
    "mismatch/skipped": _mismatch(partial(_order, name="skip", value=1)),
    "mismatch/swapped": _mismatch(partial(_order, name="swap", value=1)),
    "hot-gpu": Fault(Cause.GPU_THROTTLED, _hot_gpu),
    "shared-gpu": Fault(Cause.GPU_CONTENTION, _shared_gpu),
    "narrow-pcie": Fault(Cause.PCIE_PRESSURE, _narrow_pcie),
    "full-gpu": Fault(Cause.GPU_MEMORY, _full_gpu),
    "lost-gpu": Fault(Cause.GPU_FAULT, _lost_gpu, hangs=True),
    "stray-errors": _link(None, _stray_errors),
    "quiet": Fault(None, _nothing),
}
