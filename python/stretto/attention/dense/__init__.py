"""Backends that attend to every key: PyTorch's, flash, int8 and the vendors'."""
