"""A whole compiled block of Wan 1.3B, with dense attention and with each sparse backend."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from stretto import api
from stretto.attention import AttentionConfig
from stretto.bench.attention import shapes
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown
from stretto.bench.turns import duration, ratio
from stretto.loading import seeded

_CONFIG = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096}
_QUICK_CONFIG = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 64, "text_dim": 16}
_QUICK_GRID = (4, 8, 8)
_PROMPT_TOKENS = 512
_DENSE = "flash"
# Each keeps a tenth of the tiles or chunks of Wan's grid.
_CASES = {
    "sliding_tile": AttentionConfig("sliding_tile", tile=(3, 6, 4), window=(3, 3, 5)),
    "video_sparse, with its gate": AttentionConfig("video_sparse", sparsity=0.9),
    "video_sparse, mixture": AttentionConfig("video_sparse", mixture=True, chunk=(3, 4), top_k=13),
    _DENSE: AttentionConfig(_DENSE),  # last, so that it does not pay for the arena's first use
}


def _latents(grid: tuple[int, ...]) -> torch.Tensor:
    """Neighbours are alike, as in a video. In pure noise the border's small, cheap tiles would win."""
    frames, height, width = grid[0], 2 * grid[1], 2 * grid[2]
    coarse = torch.randn(1, 16, -(-frames // 4), -(-height // 8), -(-width // 8))
    patches = nn.functional.interpolate(coarse, scale_factor=(4, 8, 8))[..., :frames, :height, :width]
    return (patches + torch.randn(patches.shape)) / math.sqrt(2)


def _self_attention_seconds(model: Any, tokens: int) -> float:
    """In all calls so far. It is told from the attention to the prompt by its arithmetic."""
    least = 4 * tokens**2 * model.proj_out.in_features
    attentions = [each for each in api.explain(model).operations if each.name.endswith(" attention")]
    return sum(each.seconds for each in attentions if each.flops >= least * each.calls)


def measure(run: Run) -> dict[str, Any]:
    from diffusers import WanTransformer3DModel

    grid, config = (_QUICK_GRID, _QUICK_CONFIG) if run.quick else (shapes.WAN_GRID, _CONFIG)
    model = seeded.build(lambda: WanTransformer3DModel(num_layers=1, **config))
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model.blocks[0].to_gate_compress = seeded.seed_weights(nn.Linear(width, width)).eval()
    prompt = torch.randn(1, 8 if run.quick else _PROMPT_TOKENS, config["text_dim"])
    arguments = (_latents(grid), torch.tensor([500]), prompt)
    attending: dict[str, float] = {}

    def call(name: str) -> None:
        before = _self_attention_seconds(model, math.prod(grid))
        api.compile(model, attention=_CASES[name], strict=True)(*arguments)
        attending[name] = _self_attention_seconds(model, math.prod(grid)) - before

    api.compile(model)
    # A round takes minutes.
    seconds = replace(run, rounds=1).interleaved({name: partial(call, name) for name in _CASES})
    api.restore(model)
    rows = [
        {
            "name": name,
            "settings": repr(_CASES[name]),
            "seconds": seconds[name],
            "self_attention_seconds": attending[name],
            "against_flash": ratio(seconds[_DENSE], seconds[name]),
        }
        for name in sorted(_CASES, key=lambda name: name != _DENSE)
    ]
    return {"grid": list(grid), "width": width, "rows": rows}


def render(result: dict[str, Any]) -> str:
    lines = [
        [
            row["name"],
            duration(row["seconds"]),
            duration([row["self_attention_seconds"]]),
            f"{row['against_flash']:.2f}x",
        ]
        for row in result["rows"]
    ]
    table = markdown(["attention", "block", "of which self-attention", "vs flash"], lines)
    return (
        f"A compiled Wan block of width {result['width']}, in fp32, on {math.prod(result['grid']):,} tokens"
        f"\n\n{table}\n\n"
        "One call of a model with one block, embeddings and recording included. On Wan's own grid, the\n"
        "sparse backends keep a tenth of the tiles or chunks."
    )
