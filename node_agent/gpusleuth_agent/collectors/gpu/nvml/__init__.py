"""Measures each job's GPUs through NVML, and says which rank uses which and who shares it.

Every NVML call is made in a helper process (gpusleuth_agent.nvml_helper), which runs only while a
job is watched: an open NVML would stop an idle GPU from being reset. A GPU that no watched job uses
is only asked for its processes. It cannot see inside a sampling period, nor tell processes' use
apart under MIG or MPS.
"""

from gpusleuth_agent.collectors.gpu.nvml.collector import NvmlCollector

COLLECTOR = NvmlCollector
