"""The sparse backends against `flash`, on Wan's video, with selection and gathering in their times."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto import attention
from stretto.attention.sparse import selection, tiles
from stretto.bench.attention import shapes
from stretto.bench.attention.timing import Run
from stretto.bench.table import markdown
from stretto.bench.turns import duration, ratio

_SPARSITY = 0.9
_THRESHOLD = 0.15  # keeps about as much
_VSA_TILE = (4, 4, 4)
_QUICK_GRID = (6, 12, 12)


class _Case(NamedTuple):
    name: str
    settings: str
    call: Callable[[], object]
    density: float


def _video(grid: tuple[int, ...], tile: tuple[int, ...]) -> tiles.Video:
    return tiles.Video(grid, tuple(map(min, tile, grid)), (0,))


def _density(mask: Tensor, video: tiles.Video) -> float:
    """The share of pairs of tokens that a mask shows, whose rows are tiles or tokens, and columns tiles."""
    shares = (video.tiles(mask.device) != tiles.PADDING).sum(1).double() / video.tokens
    rows = mask.double() @ shares
    return float((rows @ shares if rows.shape[-1] == len(shares) else rows).mean())


def _operands(shape: shapes.Shape, grid: tuple[int, ...]) -> list[Tensor]:
    """Neighbours are alike, as in a video. In pure noise the border's small, cheap tiles would win."""
    members = _video(grid, _VSA_TILE).tiles(torch.device("cpu"))
    tile_of = tiles.slots_of(members) // members.shape[1]
    return [
        x.add_(torch.randn(shape.heads, len(members), shape.head_size)[:, tile_of]) for x in shape.operands()
    ]


def _cases(q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, ...]) -> list[_Case]:
    sliding, sparse = (attention.get_backend(name, "cpu") for name in ("sliding_tile", "video_sparse"))
    call: Callable[[], object]
    cases = []

    def box(sizes: tuple[int, ...]) -> str:
        return "x".join(map(str, sizes))

    for tile, window in (((3, 6, 4), (3, 3, 5)), ((6, 8, 8), (1, 3, 3))):
        video = _video(grid, tile)
        call = partial(sliding, q, k, v, grid=grid, tile=tile, window=window)
        density = _density(tiles.window_mask(video.counts, window, q.device), video)
        cases.append(_Case("sliding_tile", f"tile {box(tile)}, window {box(window)}", call, density))

    video = _video(grid, _VSA_TILE)
    count = math.prod(video.counts)
    top_k = math.ceil((1 - _SPARSITY) * count)
    call = partial(sparse, q, k, v, grid=grid, sparsity=_SPARSITY, gate=torch.randn_like(q))
    density = _density(selection.top_tiles(q, k, None, video, top_k, 1.0)[0], video)
    cases.append(_Case("video_sparse", f"{top_k} of {count} tiles, with the gate", call, density))

    mask = torch.rand(q.shape[1], count, count) >= _SPARSITY
    call = partial(sparse.masked, q, k, v, mask, grid=grid)
    cases.append(_Case("video_sparse.masked", f"random, over {count} tiles", call, _density(mask, video)))

    video = _video(grid, (grid[0], 3, 4))
    count = math.prod(video.counts)
    for chunks in (math.ceil((1 - _SPARSITY) * count), None):
        call = partial(
            sparse.mixture, q, k, v, grid=grid, chunk=video.tile, top_k=chunks, threshold=_THRESHOLD
        )
        density = _density(selection.chosen_chunks(q, k, video, chunks, _THRESHOLD, "query_head"), video)
        how = f"{chunks} of {count} chunks" if chunks else f"threshold {_THRESHOLD}, {count} chunks"
        cases.append(_Case("video_sparse.mixture", how, call, density))
    return cases


def measure(run: Run) -> dict[str, Any]:
    grid, shape = shapes.WAN_GRID, shapes.WAN
    if run.quick:
        grid = _QUICK_GRID
        shape = shape._replace(model_heads=3, queries=math.prod(grid), keys=math.prod(grid), head_size=16)
    operands = _operands(shape, grid)
    cases = _cases(operands[0], operands[1], operands[2], grid)
    calls = {str(i): case.call for i, case in enumerate(cases)}
    seconds = run.interleaved({"flash": partial(attention.get_backend("flash", "cpu"), *operands), **calls})
    rows = [
        {
            "name": case.name,
            "settings": case.settings,
            "density": case.density,
            "seconds": seconds[str(i)],
            "against_flash": ratio(seconds["flash"], seconds[str(i)]),
        }
        for i, case in enumerate(cases)
    ]
    return {"shape": shape._asdict(), "grid": list(grid), "flash_seconds": seconds["flash"], "rows": rows}


def render(result: dict[str, Any]) -> str:
    name, _, heads, tokens, size = shapes.describe(result["shape"])
    lines = [["flash", "", "100.0%", duration(result["flash_seconds"]), "", ""]]
    lines += [
        [
            row["name"],
            row["settings"],
            f"{row['density']:.1%}",
            duration(row["seconds"]),
            f"{row['against_flash']:.2f}x",
            f"{row['against_flash'] * row['density']:.0%}",
        ]
        for row in result["rows"]
    ]
    table = markdown(["", "settings", "density", "time", "vs flash", "of the ideal"], lines)
    return (
        f"Sparse backends, in fp32, on {name}: {tokens} tokens, {heads} heads of size {size}\n\n{table}\n\n"
        "Times are of whole calls, selection included, with tokens in the model's order. Density is the\n"
        "counted share of pairs of tokens that are computed, and the ideal is that of flash's time.\n"
        f"{shapes.FEW_HEADS}"
    )
