"""From each model's figures to those of the CPU, and to what falls short of its targets."""

from collections.abc import Collection, Iterator, Mapping
from statistics import geometric_mean
from typing import Any

from stretto.bench import turns
from stretto.bench.cpu import targets
from stretto.bench.rows import DTYPE_ERROR_BOUNDS, ERROR_BOUNDS
from stretto.bench.survey import MAIN_MODELS

VERSION = 1
Results = Mapping[str, Mapping[str, Any]]  # by model


def in_mode(results: Results, mode: str) -> Results:
    return {model: each["modes"][mode] for model, each in results.items() if mode in each["modes"]}


def eager_error(result: Mapping[str, Any]) -> float | None:
    """That of eager in bf16, as it comes. None where it was too slow to run."""
    return result["eager"]["eager"]["error"] if "eager" in result["eager"] else None


def _share_of_peak(results: Results, kind: str) -> dict[str, Any] | None:
    """Weighted by time, and named for the arithmetic of the model that took longest."""
    large = [each["large"][kind] for each in results.values() if kind in each["large"]]
    if not large:
        return None
    seconds = sum(each["seconds"] for each in large)
    return {
        "seconds": seconds,
        "arithmetic": max(large, key=lambda each: each["seconds"])["arithmetic"],
        **{
            field: sum(each[field] * each["seconds"] for each in large) / seconds
            for field in ("share_of_peak", "executed_share_of_peak")
        },
    }


def _overall(results: Results) -> dict[str, Any]:
    """Further models do not move the figures that the targets are stated for."""
    main = {model: each for model, each in results.items() if model in MAIN_MODELS} or results
    return {
        "models": list(main),
        "against_eager": geometric_mean(each["against_eager"] for each in main.values()),
        "linear": _share_of_peak(main, "linear"),
        "attention_128": _share_of_peak(main, "attention_128"),
    }


def _model_shortfalls(result: Mapping[str, Any], mode: str, target: targets.Target) -> Iterator[str]:
    ours = result["modes"][mode]
    if ours["against_eager"] < target.each_model:
        yield f"{ours['against_eager']:.2f}x {result['baseline']}; the target is {target.each_model}x"
    own = eager_error(result) or DTYPE_ERROR_BOUNDS["bfloat16"]
    if ours["error"] > (bound := max(own, ERROR_BOUNDS[targets.MODES[mode].precision])):
        yield f"an error of {ours['error']:.2e}; the bound is {bound:.2e}"
    if ours["compile_seconds"] > targets.MOST_COMPILE_SECONDS:
        yield f"{ours['compile_seconds']:.1f} s to record and plan; the target is about a second"


def _overall_shortfalls(overall: Mapping[str, Any], target: targets.Target) -> Iterator[str]:
    if overall["against_eager"] < target.geometric_mean:
        yield f"a geometric mean of {overall['against_eager']:.2f}x; the target is {target.geometric_mean}x"
    for name, large, least in (
        ("large linear layers", overall["linear"], target.linear),
        (f"attention at head size {targets.ATTENTION_HEAD_SIZE}", overall["attention_128"], target.attention),
    ):
        if large and large["share_of_peak"] < least:
            share = f"{large['share_of_peak']:.1%} of the {large['arithmetic']} peak"
            yield f"{name} at {share}; the target is {least:.0%}"


def _against_onednn(results: Results) -> dict[str, float]:
    """Each model's speed on Stretto's products over that on oneDNN's."""
    ours, theirs = in_mode(results, targets.OUR_PRODUCTS), in_mode(results, targets.ONEDNN_PRODUCTS)
    return {model: turns.ratio(theirs[model]["seconds"], ours[model]["seconds"]) for model in ours}


def judge(results: Results, features: Collection[str]) -> dict[str, Any]:
    overall = {mode: _overall(found) for mode in targets.MODES if (found := in_mode(results, mode))}
    shortfalls = []
    for mode, target in targets.targets_of(features).items():
        if mode in overall:
            shortfalls += [f"{mode}: {each}" for each in _overall_shortfalls(overall[mode], target)]
        for model in in_mode(results, mode):
            shortfalls += [
                f"{mode}, {model}: {each}" for each in _model_shortfalls(results[model], mode, target)
            ]
    return {"overall": overall, "against_onednn": _against_onednn(results), "shortfalls": shortfalls}
