"""What `stretto bench cpu` and `stretto bench products` share: their models, and their headings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stretto.base.messages import printable
from stretto.bench import isa
from stretto.bench.presets import PRESETS, Shape

# The models to which the speed targets apply, and all of today's.
MAIN_MODELS = ("klein", "z-image", "qwen-image", "sana", "wan", "qwen3", "sdxl", "sd-vae", "dc-ae")
ALL_MODELS = (*MAIN_MODELS, "flux", "sd35", "wan-5b", "ltx")
_QUICK_SIDE = 64


def shape_of(model: str, quick: bool) -> Shape:
    shape = PRESETS[model].shape
    if not quick:
        return shape
    side = shape.width and _QUICK_SIDE
    return replace(
        shape, width=side, height=side, frames=shape.frames and 1, batch=1, depth=shape.depth and 1
    )


def cpu_label(document: Mapping[str, Any]) -> str:
    machine = document["machine"]
    numbers = f" ({machine['cpu_model']})" if machine["cpu_model"] else ""
    kind = f", {document['kind']}" if "kind" in document else ""
    limit = "" if document["isa"] == isa.NATIVE else f", limited to {document['isa']}"
    return printable(f"{machine['cpu']}{numbers}{kind}{limit}")


def heading(document: Mapping[str, Any]) -> str:
    threads = f"{document['threads']} thread{'s' * (document['threads'] > 1)}"
    warning = "; tiny shapes, whose times mean nothing" if document["quick"] else ""
    return f"{threads} of {cpu_label(document)}; seeded weights loaded as {document['dtype']}{warning}"
