"""`flash` against PyTorch's attention, and against the machine's peak."""

from statistics import median
from typing import Any

from torch import Tensor
from torch.nn import functional

from stretto import attention
from stretto.bench.attention import shapes
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown
from stretto.bench.turns import duration, ratio


def _row(run: Run, shape: shapes.Shape) -> dict[str, Any]:
    query, key, value = shape.operands()
    outputs: dict[str, Tensor] = {}
    seconds = run.interleaved(
        {
            "pytorch": lambda: outputs.update(
                pytorch=functional.scaled_dot_product_attention(query, key, value)
            ),
            "flash": lambda: outputs.update(
                flash=attention.scaled_dot_product_attention(query, key, value, backend="flash")
            ),
        }
    )
    return {
        **shape._asdict(),
        "seconds": seconds,
        "against_pytorch": ratio(seconds["pytorch"], seconds["flash"]),
        "share_of_peak": shape.flops / median(seconds["flash"]) / run.fma_peak,
        "error": float((outputs["flash"] - outputs["pytorch"]).norm() / outputs["pytorch"].norm()),
    }


def measure(run: Run) -> dict[str, Any]:
    return {"rows": [_row(run, each.shrunk() if run.quick else each) for each in shapes.DENSE]}


def render(result: dict[str, Any]) -> str:
    lines = [
        [
            *shapes.describe(row),
            duration(row["seconds"]["pytorch"]),
            duration(row["seconds"]["flash"]),
            f"{row['against_pytorch']:.2f}x",
            f"{row['share_of_peak']:.0%}",
            f"{row['error']:.0e}",
        ]
        for row in result["rows"]
    ]
    table = markdown([*shapes.HEADERS, "PyTorch", "flash", "vs PyTorch", "of FMA peak", "error"], lines)
    return f"flash, in fp32\n\n{table}\n\nError is relative L2 against PyTorch. {shapes.FEW_HEADS}"
