"""PyTorch's matrix products and convolutions, eager or compiled, as products.h reads them."""

import platform

from gpusleuth_agent.uprobes.groups import At, Probe

_HIDDEN_RESULT = int(platform.machine() == "x86_64")  # As in uprobe.h.
_WEIGHTS_ARGUMENT = {
    "2mm": 1 + _HIDDEN_RESULT,
    "5addmm": 2 + _HIDDEN_RESULT,
    "11convolution": 1 + _HIDDEN_RESULT,
    "6mm_out": 1,
    "9addmm_out": 2,
}


def probes(program: str, at: At = At.ENTRY) -> tuple[Probe, ...]:
    return tuple(
        Probe(program, f"_ZN2at4_ops{operator}4callE*", at, tag=argument)
        for operator, argument in _WEIGHTS_ARGUMENT.items()
    )
