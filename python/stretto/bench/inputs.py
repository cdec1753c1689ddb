"""The inputs of each part, and the measure of error. NumPy alone, so that a peer need not load PyTorch."""

from typing import Any

import numpy as np

from stretto.bench.presets import PRESETS, Shape


class Source:
    """The kinds of array that presets make their inputs of."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def noise(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, dtype=np.float32)

    def tokens(self, batch: int, length: int, words: int) -> np.ndarray:
        return self._random.integers(words, size=(batch, length), dtype=np.int64)

    def mask(self, batch: int, length: int) -> np.ndarray:
        """Ones for prompts that fill between a half and three quarters of `length`."""
        kept = self._random.integers(length // 2, 3 * length // 4, size=(batch, 1))
        return (np.arange(length) < kept).astype(np.int64)

    def array(self, values: list[Any]) -> np.ndarray:
        array = np.array(values)
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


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
