"""Virtual GPUs, on which the unmodified CUDA wheel of PyTorch runs. See README.md."""
