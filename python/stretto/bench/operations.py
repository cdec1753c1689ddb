"""The operations of `stretto.explain`: those of some calls, their kinds, and the arithmetic that ran."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stretto.bench import peaks

Operation = Mapping[str, Any]
Totals = dict[tuple[str, str, bool], dict[str, float]]

# An operation is large from this many floating-point operations a call, a few milliseconds on one core.
LARGE_FLOPS = 1e9
# Each kind, and its names both among Stretto's kernels and among PyTorch's operators.
KINDS = {"linear": r"\b(linear|addmm|mm)\b", "conv": r"\bconv", "attention": "attention"}
_SUMMED = ("calls", "seconds", "flops", "executed_flops")
_LOW_PRECISION = re.compile(r" in (?:amx )?(bf16|int16|int8)(?: and (?:amx )?(bf16|int16|int8|float32))?")


def totals(operations: Iterable[Any]) -> Totals:
    """A report's operations, summed by name, detail and whether they are native."""
    summed: Totals = {}
    for operation in operations:
        key = (operation.name, operation.detail, operation.native)
        total = summed.setdefault(key, dict.fromkeys(_SUMMED, 0.0))
        for field in _SUMMED:
            total[field] += getattr(operation, field)
        total["tasks"] = operation.tasks
    return summed


def mean_since(before: Totals, operations: Iterable[Any], calls: int) -> list[dict[str, Any]]:
    """Each operation's figures for one of the `calls` calls since the totals `before`, slowest first."""
    means = [
        {"name": key[0], "detail": key[1], "native": key[2], "tasks": total["tasks"]}
        | {field: (total[field] - before.get(key, {}).get(field, 0.0)) / calls for field in _SUMMED}
        for key, total in totals(operations).items()
    ]
    return sorted((mean for mean in means if mean["calls"]), key=lambda mean: -mean["seconds"])


def _arithmetics(operation: Operation) -> list[str]:
    """Two where attention's products differ. The detail of PyTorch's operators starts with their type."""
    if not operation["native"]:
        return [peaks.OF_DTYPE.get(operation["detail"].partition("[")[0], "float32")]
    found = _LOW_PRECISION.search(operation["detail"])
    return list(filter(None, found.groups())) if found else ["float32"]


def flops_by_arithmetic(operations: Iterable[Operation], field: str = "flops") -> dict[str, float]:
    flops: dict[str, Any] = Counter()
    for operation in operations:
        for name in (names := _arithmetics(operation)):
            flops[name] += operation[field] / len(names)
    return dict(flops)


def large(operations: Iterable[Operation], kind: str) -> list[Operation]:
    return [
        each
        for each in operations
        if re.search(KINDS[kind], each["name"]) and each["flops"] >= LARGE_FLOPS * each["calls"]
    ]


def against_peak(operations: Sequence[Operation], rates: peaks.Peaks) -> dict[str, Any]:
    """Their time, and its shares of peak. Each counts against the peak of the arithmetic that ran it."""
    seconds = sum(each["seconds"] for each in operations)
    plain, executed = (flops_by_arithmetic(operations, field) for field in ("flops", "executed_flops"))
    return {
        "seconds": seconds,
        "arithmetic": peaks.foremost(plain, rates),
        "share_of_peak": peaks.least_seconds(plain, rates) / seconds,
        "executed_share_of_peak": peaks.least_seconds(executed, rates) / seconds,
    }


def large_against_peak(operations: Sequence[Operation], rates: peaks.Peaks) -> dict[str, Any]:
    """For each kind that has large operations."""
    return {kind: against_peak(found, rates) for kind in KINDS if (found := large(operations, kind))}
