"""SageAttention on the CPU: keys less their mean, and their products with the queries in int8."""

from stretto.attention.dense.flash import FlashAttention


class SageAttention(FlashAttention):
    """Calls that need gradients, or that a tracer is watching, run exactly, in PyTorch."""

    name = "sage"
    lossy = True
    _int8_scores = True
