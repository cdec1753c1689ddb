"""The way to the CUDA module, which is loaded on demand, and the checks of its kernels. Private."""
