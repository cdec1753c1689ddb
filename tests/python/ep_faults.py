"""Cases that the tests of faults share, on one host and across several."""

import itertools
import random
import time

import pytest

import stretto.ep as deep_ep
from ep_reference import Case, check_low_latency, check_throughput, dispatch, inputs_of

BUSY = Case(tokens=(150, 90, 120), hidden=2048, experts=12, topk=4)
MOMENTS = random.Random(5)


def make(me, **options):
    me.kept["buffer"] = deep_ep.Buffer(me.group, 1 << 19, 1 << 19, transport="native", **options)


def _round(buffer, inputs, number):
    """Nearly all of its time is inside the calls, so that is where a fault lands."""
    if number % 2:
        rows, _, _, _, handle, event = dispatch(buffer, inputs, BUSY.experts, async_finish=number % 4 == 1)
        event.current_stream_wait()
        return buffer.combine(rows, handle)[0]
    rows, _, handle, _, _ = buffer.low_latency_dispatch(*inputs[:2], 150, BUSY.experts, use_fp8=False)
    return buffer.low_latency_combine(rows, *inputs[1:], handle)[0]


def until_error(me, out_of_step=False):
    """Returns when it came, whom it blames and what it says. No result before it may be wrong."""
    inputs, first = inputs_of(BUSY, me.rank), {}
    with pytest.raises(deep_ep.RankError) as raised:
        for number in itertools.count(me.rank if out_of_step else 0):
            combined = _round(me.kept["buffer"], inputs, number)
            assert combined.equal(first.setdefault(number % 2, combined))
    return time.monotonic(), raised.value.ranks, str(raised.value)


def for_rounds(me, rounds):
    inputs = inputs_of(BUSY, me.rank)
    for number in range(rounds):
        _round(me.kept["buffer"], inputs, number)


def check(me, absent=(), case=BUSY):
    if me.rank not in absent:
        check_throughput(me.kept["buffer"], case, absent=absent)
        check_low_latency(me.kept["buffer"], case, absent=absent, zero_copy=True)


def pause():
    time.sleep(MOMENTS.uniform(0.02, 0.25))


def assert_blamed(results, culprit, since, seconds=5):
    for when, ranks, text in results:
        assert ranks == (culprit,) and f"rank {culprit} " in text, text
        assert when - since < seconds
