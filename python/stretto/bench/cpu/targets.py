"""The kinds of CPU, the ways in which Stretto runs on them, and the speed that it should reach."""

from collections.abc import Collection
from typing import NamedTuple

AMX, BF16, WITHOUT_BF16 = "AMX", "AVX-512 BF16", "without bf16 products"
# Recording and planning should take about a second.
MOST_COMPILE_SECONDS = 1.5
ATTENTION_HEAD_SIZE = 128
# Work should split finely enough for this many cores.
MANY_THREADS = 64


class Mode(NamedTuple):
    precision: str
    freeze: bool = False
    products: str = ""  # STRETTO_PRODUCTS


DEFAULT, INT8 = "default", "int8"
OUR_PRODUCTS, ONEDNN_PRODUCTS = "default, our products", "default, oneDNN's"
MODES = {
    DEFAULT: Mode("exact"),
    OUR_PRODUCTS: Mode("exact", products="stretto"),
    ONEDNN_PRODUCTS: Mode("exact", products="onednn"),
    INT8: Mode("int8", freeze=True),
    "int8, our products": Mode("int8", freeze=True, products="stretto"),
}


class Target(NamedTuple):
    """The least of each figure; 0 where there is no target."""

    each_model: float = 0.0  # times the speed of eager
    geometric_mean: float = 0.0
    linear: float = 0.0  # the large linear layers' share of peak
    attention: float = 0.0  # its share of peak at ATTENTION_HEAD_SIZE


_DEFAULT_TARGETS = {
    AMX: Target(each_model=1.3, geometric_mean=1.7, linear=0.60, attention=0.45),
    BF16: Target(each_model=1.3, geometric_mean=1.9, linear=0.90, attention=0.80),
    WITHOUT_BF16: Target(each_model=1.5, linear=0.85),
}


def kind_of(features: Collection[str]) -> str:
    return AMX if "amx" in features else BF16 if "avx512_bf16" in features else WITHOUT_BF16


def modes_of(kind: str, is_transformer: bool) -> dict[str, Mode]:
    """Only with AMX does Stretto choose between its own products and oneDNN's."""
    return {
        name: mode
        for name, mode in MODES.items()
        if (kind == AMX or not mode.products) and (is_transformer or mode.precision != "int8")
    }


def targets_of(features: Collection[str]) -> dict[str, Target]:
    """For the modes that users get."""
    kind, has_vnni = kind_of(features), "avx_vnni" in features or "avx512_vnni" in features
    linear = 0.50 if kind == AMX else 0.80 if has_vnni else 0.0
    return {DEFAULT: _DEFAULT_TARGETS[kind], INT8: Target(geometric_mean=2.5, linear=linear)}
