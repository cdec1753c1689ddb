"""Runs a recorded graph on a device: the CPU's kernels, CUDA's (`cuda/`), or PyTorch's operators."""
