"""The unit in which `explain` and `profile` count."""

from typing import NamedTuple


class Work(NamedTuple):
    """One step of a plan, or one `forward` that ran in Python."""

    name: str
    detail: str
    scope: str
    native: bool
    refusal: str
    flops: float
    executed_flops: float
    tasks: int
