"""The GPU, its driver and its kernels."""
