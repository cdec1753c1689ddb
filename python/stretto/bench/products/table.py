"""The document of `stretto bench products` as text: a table for each kind and precision."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import median
from typing import Any

from stretto.base.messages import printable
from stretto.bench import survey
from stretto.bench.table import markdown, share_of_peak
from stretto.bench.turns import duration

_HEADERS = ("models", "oneDNN", "way", "of peak", "Stretto", "of peak", "ratio", "error")
_LEGEND = (
    "oneDNN stands for PyTorch's fastest way. As called, float32 products and attention may use MKL.\n"
    "Shares are of the peak of the arithmetic that ran, by what it executed (and by the plain definition).\n"
    "The ratio is oneDNN's time over Stretto's. The error is Stretto's, as relative L2 against fp32."
)


def _line(product: Mapping[str, Any]) -> list[str]:
    return [
        product["label"],
        " ".join(product["models"]),
        duration(product["seconds"][product["rival"]]),
        product["rival"],
        f"{product['rival_share_of_peak']:.0%} {product['rival_arithmetic']}",
        duration(product["seconds"]["stretto"]),
        share_of_peak(product["stretto"]),
        f"{product['ratio']:.2f}x",
        f"{product['errors']['stretto']:.0e}",
    ]


def _total(products: Sequence[Mapping[str, Any]]) -> str:
    ours = [sum(each["models"].values()) * median(each["seconds"]["stretto"]) for each in products]
    ratio = sum(seconds * each["ratio"] for seconds, each in zip(ours, products, strict=True)) / sum(ours)
    behind = sum(each["ratio"] < 1 for each in products)
    return f"By their time in the models: {ratio:.2f}x. Stretto is behind on {behind} of {len(products)}."


def render(document: Mapping[str, Any]) -> str:
    blocks = [survey.heading(document)]
    for title, group in groupby(document["products"], lambda x: f"{x['shape']['kind']} at {x['precision']}"):
        products = list(group)
        blocks += [markdown([title, *_HEADERS], list(map(_line, products))), _total(products)]
    failures = [f"{name} failed: {printable(why)}" for name, why in document["failures"].items()]
    return "\n\n".join([*blocks, _LEGEND, *failures])
