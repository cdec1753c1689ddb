"""The inputs of each part, and the measure of error. NumPy alone, so that a peer need not load PyTorch."""

import numpy as np

from stretto.bench.presets import PRESETS, Shape
from stretto.bench.presets.source import Source


def _rounded(array: np.ndarray, dtype: str) -> np.ndarray:
    if array.dtype != np.float32:
        return array
    if dtype != "bfloat16":
        return array.astype(dtype, copy=False).astype(np.float32, copy=False)
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)  # ties go to even


def make_inputs(
    model: str, part: str, shape: Shape, seed: int = 0, dtype: str = "float32"
) -> dict[str, np.ndarray]:
    """Floating-point arrays are float32, with values that `dtype` holds exactly."""
    arrays = PRESETS[model].parts[part].inputs(shape, Source(seed))
    return {name: _rounded(array, dtype) for name, array in arrays.items()}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"the output must have shape {expected.shape}; got {actual.shape}")
    if not np.isfinite(actual).all():
        raise ValueError("the output is not finite")
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
