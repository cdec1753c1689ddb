"""Rules that express ATen operators in the IR, one file for each family.

An operator with no rule is decomposed if PyTorch defines it through others, and is opaque otherwise.
"""

from stretto.capture.lowering import (  # noqa: F401
    complex_numbers,
    movement,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
)
from stretto.capture.lowering.registry import RULES, Call
from stretto.capture.lowering.views import VIEWS

__all__ = ["RULES", "VIEWS", "Call"]
