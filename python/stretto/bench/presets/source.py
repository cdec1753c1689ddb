"""Seeded arrays for the presets' inputs."""

from typing import Any

import numpy as np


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
