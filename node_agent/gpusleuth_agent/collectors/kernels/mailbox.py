"""Where the CUPTI library is, for a script that sets CUDA_INJECTION64_PATH."""

from gpusleuth_agent.collectors.gpu.kernels.mailbox import LIBRARY

__all__ = ["LIBRARY"]
