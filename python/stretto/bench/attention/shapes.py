"""The attention of real models."""

from typing import NamedTuple

import torch


class Shape(NamedTuple):
    name: str
    batch: int
    heads: int  # that are timed
    model_heads: int
    queries: int
    keys: int
    head_size: int

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.head_size

    def shrunk(self) -> "Shape":
        return self._replace(heads=1, model_heads=2, queries=self.queries // 64, keys=-(-self.keys // 64))

    def operands(self) -> list[torch.Tensor]:
        """Laid out as in the model: a token's heads lie side by side."""
        return [
            torch.randn(self.batch, tokens, self.model_heads, self.head_size).transpose(1, 2)[:, : self.heads]
            for tokens in (self.queries, self.keys, self.keys)
        ]


def describe(shape: dict[str, int]) -> list[str]:
    """The cells under HEADERS, from a shape's fields."""
    heads = f"{shape['heads']}" + (
        f" of {shape['model_heads']}" if shape["heads"] < shape["model_heads"] else ""
    )
    tokens = f"{shape['queries']:,}" + (f" x {shape['keys']:,}" if shape["keys"] != shape["queries"] else "")
    return [str(shape["name"]), str(shape["batch"]), heads, tokens, str(shape["head_size"])]


HEADERS = ["", "batch", "heads", "tokens", "head size"]
FEW_HEADS = "Heads are independent, so some of Wan's stand for all and keep the run short."

SD15 = Shape("SD 1.5 512x512", 2, 8, 8, 4096, 4096, 40)
SDXL = Shape("SDXL 1024x1024", 2, 10, 10, 4096, 4096, 64)
FLUX = Shape("FLUX 1024x1024", 1, 24, 24, 4608, 4608, 128)
WAN = Shape("Wan 1.3B 832x480x81", 1, 2, 12, 32760, 32760, 128)
WAN_GRID = (21, 30, 52)
DENSE = (
    SD15,
    Shape("SD 1.5, second level", 2, 8, 8, 1024, 1024, 80),
    Shape("SD 1.5, to the prompt", 2, 8, 8, 4096, 77, 40),
    SDXL,
    FLUX,
    WAN,
    Shape("Wan, to the prompt", 1, 12, 12, 32760, 512, 128),
)
