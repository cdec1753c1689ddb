"""The result document as an SVG bar chart: a panel for each part, with the rows grouped by error class."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from stretto.base.files import replacing
from stretto.base.messages import printable
from stretto.base.precisions import PRECISIONS
from stretto.bench.summary import title

_PANELS = {
    "unet": "UNet step",
    "transformer": "Transformer step",
    "controlnet": "ControlNet step",
    "vae": "VAE decode",
    "adapter": "Adapter",
    "text_encoder": "Text encoder",
}
STRETTO_COLOUR = "#d9480f"
PEER_COLOUR = "#9aa5b1"
_GAP_BETWEEN_CLASSES = 0.6
# Labels stay text and are never read as TeX; the salt makes equal results give equal files.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stretto",
    "text.parse_math": False,
    "font.size": 9,
}


@contextmanager
def svg_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, which is saved after the block."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format="svg", metadata={"Date": None})


def _label(result: Mapping[str, Any] | None) -> str:
    if result is None:
        return "failed"
    ratio = f", {result['against_eager']:.1f}x" if result["against_eager"] else ""
    return f"{result['seconds']:#.3g} s{ratio}, error {result['error']:.0e}"


def _draw_panel(axes: Any, rows: Sequence[Mapping[str, Any]], part: str) -> None:
    results = [row["parts"].get(part) for row in rows]
    places = [i + _GAP_BETWEEN_CLASSES * PRECISIONS.index(row["precision"]) for i, row in enumerate(rows)]
    seconds = [result["seconds"] if result else 0.0 for result in results]
    colours = [STRETTO_COLOUR if row["engine"] == "stretto" else PEER_COLOUR for row in rows]
    bars = axes.barh(places, seconds, color=colours)
    axes.bar_label(bars, [_label(result) for result in results], padding=4, fontsize=8)
    axes.set_yticks(places, [printable(row["name"]) for row in rows])
    axes.set_xlim(0, 1.7 * (max(seconds) or 1))
    axes.set_xlabel("seconds (less is better)")
    axes.set_title(_PANELS[part], loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def write(document: Mapping[str, Any], path: Path) -> None:
    rows = sorted(document["rows"], key=lambda row: PRECISIONS.index(row["precision"]))
    parts = list(document["flops"])
    with svg_figure(path, 3.5 + 3.5 * len(parts), 1.4 + 0.28 * len(rows)) as figure:
        panels = figure.subplots(1, len(parts), sharey=True, squeeze=False)[0]
        for axes, part in zip(panels, parts, strict=True):
            _draw_panel(axes, rows, part)
        panels[0].invert_yaxis()
        figure.suptitle(printable(title(document)).replace("; ", "\n", 1))
