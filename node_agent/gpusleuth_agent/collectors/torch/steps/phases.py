"""The functions from which phases.bpf.c tells steps and phases."""

from gpusleuth_agent.uprobes.groups import At, Probe

_PROFILER = "_ZN5torch8autograd8profiler"
_BACKWARD = "_ZN5torch8autograd6Engine7executeE*"
_WAITS = (
    "_ZN4c10d7Reducer17finalize_backwardEv",
    "_ZN4c10d4Work4waitE*",
    "_ZN4c10d16ProcessGroupGloo8SendWork4waitE*",
    "_ZN4c10d16ProcessGroupGloo8RecvWork4waitE*",
)

REGION_END = Probe("on_region_end", f"{_PROFILER}L24record_function_exit_newE*", At.START)
PROBES = (
    Probe("on_region_start", f"{_PROFILER}25record_function_enter_newE*"),
    REGION_END,
    Probe("on_backward_start", _BACKWARD),
    Probe("on_backward_end", _BACKWARD, At.EXITS),
    *(Probe("on_wait_start", symbol) for symbol in _WAITS),
    *(Probe("on_wait_end", symbol, At.EXITS) for symbol in _WAITS),
)
