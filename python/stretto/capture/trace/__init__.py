"""Runs a `forward` once on fake tensors, and follows its operators and its Python."""
