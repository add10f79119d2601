"""The PyTorch operator behind a call or a kernel, where no operator was recorded.

CUPTI knows no operators, but the usual culprits leave a signature. Findings say that it is a guess.
"""

import re

import numpy as np

from gpusleuth_controller.diagnosis.kernels.graph import Graph
from gpusleuth_controller.diagnosis.kernels.waits import Wait

_LARGEST_SCALAR = 8  # Bytes.
_BY_NAME = {
    r"at::native::.*(direct_copy_kernel|copy_device_to_device)": "aten::copy_",
    r"at::native::.*FillFunctor": "aten::fill_",
    r"at::native::.*CatArrayBatchedCopy": "aten::cat",
    r"at::native::.*index_kernel_impl": "aten::index",
    r"at::native::.*reduce_kernel.*sum_functor": "aten::sum",
}


def operator_of_work(graph: Graph, work: int) -> str:
    name = graph.name(graph.work, work)
    return next((operator for mark, operator in _BY_NAME.items() if re.search(mark, name)), "")


def operator_of_wait(graph: Graph, wait: Wait) -> str:
    for copy in np.flatnonzero(graph.call == wait.first_call)[:1].tolist():
        name = graph.name(graph.work, copy)
        if "DtoH" in name and 0 < graph.work["bytes"][copy] <= _LARGEST_SCALAR:
            return "aten::item or aten::to"
        if "DtoH" in name or "HtoD" in name:
            return "aten::to"
    return ""
