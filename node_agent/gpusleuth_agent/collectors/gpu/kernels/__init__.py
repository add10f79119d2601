"""Windows of kernel records, from jobs that load the CUPTI library in `library/`.

Measures: every kernel, copy and memset for a few seconds, with its launch configuration and its
times on the device, and the CUDA calls that queued it or waited for it. A window that diagnosis
asked for also has each call's operator and line of Python.

Costs: CUPTI slows each CUDA call while a window is open, so a window holds a bounded number of
records, and `schedule` bounds how often one is taken. CUPTI is detached between windows.

Cannot see: anything between windows, and a process in which another profiler has started.
"""

from gpusleuth_agent.collectors.gpu.kernels.collector import Kernels

COLLECTOR = Kernels
