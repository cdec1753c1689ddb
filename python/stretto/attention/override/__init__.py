"""Gives a compiled model another attention backend, or spreads its tokens over ranks.

The model's code stays as it is. Its calls of `scaled_dot_product_attention` are caught as they are made, and
the arguments of its blocks are cut as they are passed.
"""
