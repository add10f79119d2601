"""The injectors. Each is a context that gives a dial: 0 is off, and 1 as strong as it gets."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from gpusleuth_core.findings import Cause
from lab.rig import BYSTANDER, OUTSIDE, TABLE_BYTES, address
from support.cgroups import IS_V2


def _between(weakest, strongest, level):
    return level and weakest + (strongest - weakest) * level


@contextmanager
def _neighbour(rig, *command, weakest=0.0, **where):
    with rig.neighbour(*command, **where) as (_, orders):
        yield lambda level: orders.__setitem__("level", _between(weakest, 1, level))


@contextmanager
def _order(rig, rank, name, weakest, strongest):
    yield lambda level: rig.orders[rank].__setitem__(name, _between(weakest, strongest, level))


def cpu_neighbour(rig, rank):
    return _neighbour(rig, "compute", cpu=rig.cpus[rank], weakest=0.3)


def neighbour_on_another_core(rig, rank):
    return _neighbour(rig, "compute", cpu=rig.cpus[1 - rank], weakest=0.5)


@contextmanager
def quota(rig, rank):
    def dial(level):
        rig.cgroups[rank].limit_cpu(rig.workload.cpu * _between(0.8, 0.35, level) or None)

    yield dial


@contextmanager
def memory_limit(rig, rank):
    """Leaves too little room for the table that the rank reads, so that it thrashes."""
    group = rig.cgroups[rank]
    usage = group.folders["memory"] / ("memory.current" if IS_V2 else "memory.usage_in_bytes")
    needed = int(usage.read_text())

    def dial(level):
        group.limit_memory(level and needed - round(_between(0.25, 0.55, level) * TABLE_BYTES))

    yield dial
    rig.cache_table(rank)  # Or the fault would outlast its limit by minutes.


def disk_load(rig, rank):
    return _neighbour(rig, "read", rig.volumes[rank], weakest=0.4)


def load_on_another_disk(rig, rank):
    return disk_load(rig, -1)


@contextmanager
def _traffic(rig, source, target):
    with rig.neighbour("receive", place=target) as (receiver, _):
        receiver.hear()
        with _neighbour(rig, "send", address(target), place=source, weakest=0.2) as dial:
            yield dial


@contextmanager
def _packet_loss(namespace, interface):
    with ExitStack() as rule:

        def dial(level):
            rule.close()
            if level:
                chosen = f"numgen random mod 100 < {round(_between(10, 22, level))}"
                rule.enter_context(namespace.losing(1, f"iifname {interface} {chosen}"))

        yield dial


@contextmanager
def link_down(rig, rank):
    yield lambda level: rig.node.run(f"ip link set port{rank} {'down' if level else 'up'}")


def gc_churn(rig, rank):
    per_step = rig.step_seconds() * 1e5
    return _order(rig, rank, "garbage", per_step, 6 * per_step)


def slow_store(rig, rank):
    # Workers fetch ahead, which hides a step's time each.
    step, workers = rig.step_seconds(), rig.workload.workers
    weakest, strongest = (workers + share * max(workers, 1) for share in (0.1, 1))
    return _order(rig, rank, "fetch", weakest * step, strongest * step)


def slow_decoding(rig, rank):
    step = rig.step_seconds()
    return _order(rig, rank, "decode", 0.1 * step, step)


def extra_work(rig, rank):
    return _order(rig, rank, "extra", 0.3, 1.2)


@contextmanager
def stopped_rank(rig, rank):
    yield lambda level: os.kill(rig.pid(rank), signal.SIGSTOP if level else signal.SIGCONT)


@contextmanager
def killed_rank(rig, rank):
    yield lambda level: level and os.kill(rig.pid(rank), signal.SIGKILL)


@contextmanager
def mismatch(rig, rank):
    """The level picks which of three collectives the rank calls out of turn."""
    yield lambda level: rig.orders[rank].__setitem__("stray", level and 1 + int(level * 100) % 3)


def _any(workload):
    return range(workload.ranks)


def _with_peers(workload):
    return range(workload.ranks) if workload.ranks > 1 else ()


class Fault(NamedTuple):
    cause: Cause | None  # None for what is innocent.
    inject: Callable
    targets: Callable = _any  # The ranks of a workload that it can be aimed at.
    seconds: float = 7
    shapes: tuple[str, ...] = ()  # Besides "steady".
    stops_job: bool = False
    ends_run: bool = False


_ALL_SHAPES = ("spikes", "drift", "first-step", "pair")
_hang = partial(Fault, targets=_with_peers, seconds=14, stops_job=True)
_crowding = partial(Fault, Cause.NIC_CONTENTION, targets=_with_peers, shapes=("spikes", "pair"))
_losing = partial(Fault, Cause.NETWORK_FAULT, targets=_with_peers)
_loading = partial(Fault, Cause.DATA_LOADER_STALL, targets=lambda workload: workload.loaders)
FAULTS = {
    "cpu-neighbour": Fault(Cause.CPU_INTERFERENCE, cpu_neighbour, shapes=_ALL_SHAPES),
    "quota": Fault(Cause.CPU_THROTTLED, quota, shapes=_ALL_SHAPES),
    "memory-limit": Fault(Cause.MEMORY_PRESSURE, memory_limit, lambda w: w.table_readers),
    "disk-load": Fault(Cause.DISK_IO, disk_load, lambda w: w.disk_readers, shapes=_ALL_SHAPES),
    "traffic-out": _crowding(lambda rig, rank: _traffic(rig, rank, OUTSIDE)),
    "traffic-in": _crowding(lambda rig, rank: _traffic(rig, OUTSIDE, rank)),
    "packet-loss": _losing(lambda rig, rank: _packet_loss(rig.node, f"port{rank}")),
    "packet-loss-in": _losing(lambda rig, rank: _packet_loss(rig.places[rank], "eth0")),
    "link-down": _hang(Cause.NETWORK_FAULT, link_down),
    "gc-churn": Fault(Cause.PYTHON_GC, gc_churn, shapes=("drift", "pair")),
    "slow-store": _loading(slow_store, shapes=_ALL_SHAPES),
    "slow-decoding": _loading(slow_decoding, shapes=("drift", "first-step")),
    "extra-work": Fault(
        Cause.WORKLOAD_IMBALANCE, extra_work, _with_peers, shapes=("drift", "first-step")
    ),
    "stopped-rank": _hang(Cause.RANK_STALLED, stopped_rank),
    "killed-rank": _hang(Cause.RANK_EXITED, killed_rank, seconds=6, ends_run=True),
    "mismatch": _hang(Cause.COLLECTIVE_MISMATCH, mismatch, ends_run=True),
}
INNOCENTS = {
    "other-core": Fault(None, neighbour_on_another_core, lambda w: (0,) * (w.ranks == 1)),
    "disk-burst": Fault(None, load_on_another_disk),
    "network-burst": Fault(None, lambda rig, rank: _traffic(rig, OUTSIDE, BYSTANDER)),
}
