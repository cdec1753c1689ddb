"""`sage` against `flash`: its speed, and how near its result is."""

from typing import Any

import torch

from stretto import _core, attention
from stretto.bench.attention import shapes
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown
from stretto.bench.turns import duration, ratio

# Real keys share large offsets in some channels, which would use up the 8 bits if they were not removed.
_KEY_OFFSET = 5.0


def _row(run: Run, shape: shapes.Shape) -> dict[str, Any]:
    (query, key, value), outputs = shape.operands(), {}
    key += _KEY_OFFSET * torch.randn(shape.heads, 1, shape.head_size)

    def call(name: str) -> Any:
        attend = attention.get_backend(name, "cpu")
        return lambda: outputs.update({name: attend(query, key, value)})

    seconds = run.interleaved({name: call(name) for name in ("flash", "sage")})
    exact, near = (outputs[name].double().flatten() for name in ("flash", "sage"))
    return {
        **shape._asdict(),
        "seconds": seconds,
        "against_flash": ratio(seconds["flash"], seconds["sage"]),
        "cosine": float(torch.cosine_similarity(exact, near, 0)),
    }


def measure(run: Run) -> dict[str, Any]:
    chosen = (shapes.SDXL, shapes.FLUX, shapes.WAN)
    return {
        "instruction": _core.int8_scores_instruction(),
        "rows": [_row(run, each.shrunk() if run.quick else each) for each in chosen],
    }


def render(result: dict[str, Any]) -> str:
    lines = [
        [
            *shapes.describe(row),
            duration(row["seconds"]["flash"]),
            duration(row["seconds"]["sage"]),
            f"{row['against_flash']:.2f}x",
            f"{row['cosine']:.5f}",
        ]
        for row in result["rows"]
    ]
    table = markdown([*shapes.HEADERS, "flash", "sage", "vs flash", "cosine"], lines)
    return (
        f"sage, whose scores use this instruction: {result['instruction']}\n\n{table}\n\n"
        "The cosine is between its output and flash's, on normal inputs with an offset in each key channel."
    )
