"""The signals that stay on the node, for its metrics, `--record` and `--perfetto`."""

_NAMES = """
    cgroup.memory_usage cgroup.throttled_time cpu.busy
    cuda.allocated_bytes cuda.allocations cuda.copies cuda.copy_bytes cuda.frees cuda.polls
    disk.in_flight disk.read disk.requests disk.written gloo.coverage
    gpu.ecc_corrected gpu.ecc_uncorrected_total gpu.heat_throttle_time gpu.memory_clock
    gpu.memory_temperature gpu.memory_utilization gpu.neighbours gpu.nvlink_errors
    gpu.nvlink_recoveries gpu.nvlink_replays gpu.nvlinks_up gpu.own_processes gpu.pcie_generation
    gpu.pcie_generation_max gpu.pcie_width_max gpu.power_throttle_time gpu.process_memory
    gpu.process_utilization gpu.remap_pending gpu.rows_remapped_corrected
    gpu.rows_remapped_uncorrected gpu.tensor_activity nic.drops python.call_time
    python.gc_collections python.gil_wait python.gil_wait_time rdma.cnp_sent rdma.discards
    rdma.overruns rdma.peers_impaired rdma.peers_unresponsive rdma.rnr_retries
    tcp.node_retransmits torch.operator_latency
"""
UNSENT = frozenset(_NAMES.split())
