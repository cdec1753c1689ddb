"""The document of `stretto bench cpu` as an SVG bar chart of each model's speed-ups."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stretto.bench import survey
from stretto.bench.chart import PEER_COLOUR, STRETTO_COLOUR, svg_figure
from stretto.bench.cpu import summary, targets

_BARS = {targets.DEFAULT: ("default", STRETTO_COLOUR), targets.INT8: ("int8, frozen", "#ffa94d")}
_BAR_WIDTH = 0.42


def write(document: Mapping[str, Any], path: Path) -> None:
    models = list(document["models"])
    rival = "eager fp32" if document["kind"] == targets.WITHOUT_BF16 else "eager bf16"
    with svg_figure(path, max(8.0, 1.5 + 0.85 * len(models)), 3.6) as figure:
        axes = figure.subplots()
        for side, (mode, (label, colour)) in zip((-1, 1), _BARS.items(), strict=True):
            if results := summary.in_mode(document["models"], mode):
                paired = summary.in_mode(document["models"], targets.INT8)
                places = [models.index(each) + side * _BAR_WIDTH / 2 * (each in paired) for each in results]
                ratios = [each["against_eager"] for each in results.values()]
                bars = axes.bar(places, ratios, _BAR_WIDTH, color=colour, label=label)
                axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        axes.axhline(1, color=PEER_COLOUR, linestyle="--", linewidth=1, label=rival)
        axes.set_xticks(range(len(models)), models)
        axes.set_ylabel(f"speed over {rival} (more is better)")
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(survey.heading(document).replace("; ", "\n", 1))
