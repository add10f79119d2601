"""Kernel faults planted in live PyTorch jobs on the virtual GPU, scored by class and line."""
