"""The lab on virtual GPUs: NCCL jobs over several nodes, each with an agent of its own."""
