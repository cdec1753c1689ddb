import copy
import random

import pytest
import torch

import attention_reference as reference
from stretto.attention import CacheFullError, PagedCache

HEADS, SIZE, LAYERS = 2, 16, 2


def make(blocks=8, **options):
    cache = PagedCache(
        blocks, **{"key_heads": HEADS, "head_size": SIZE, "layers": LAYERS, "block_size": 4, **options}
    )
    for pages in cache._pool.layers.values():
        for each in pages.tensors():
            each.fill_(torch.nan if each.is_floating_point() else 0)
    return cache


def operands(tokens, layer):
    """Queries, keys and values which, like a model's, depend on all the tokens so far."""
    phases = (
        torch.tensor(tokens, dtype=torch.float64)
        .add(1)
        .mul(torch.arange(1, len(tokens) + 1).sqrt())
        .cumsum(0)
    )
    numbers = torch.sin((phases[:, None] + layer) * torch.arange(1, 3 * HEADS * SIZE + 1) * 7.7)
    return (2 * numbers).float().view(-1, 3, HEADS, SIZE).unbind(1)


def step(cache, histories, dtype=torch.float32):
    """Brings the sequences up to their histories, and checks each layer's result."""
    starts = {each: cache.length(each) for each in histories}
    cache.extend({each: len(tokens) - starts[each] for each, tokens in histories.items()})
    for layer in range(LAYERS):
        news, expected = [], []
        for each, tokens in histories.items():
            whole = operands(tokens, layer)
            news.append([x[starts[each] :] for x in whole])
            heads_first = (x.transpose(0, 1)[None] for x in whole)
            output, _ = reference.attend(*heads_first, reference.band(len(tokens), len(tokens), True))
            expected.append(output[0].transpose(0, 1)[starts[each] :])
        result = cache.attend(*map(torch.cat, zip(*news, strict=True)), layer=layer)
        reference.assert_near(result, torch.cat(expected), torch.float32, 0.1 * (dtype is torch.int8))


@pytest.mark.parametrize("seed", range(6))
def test_any_call_state_of_calls_keeps_every_sequence_right(seed):
    draw, dtype = random.Random(seed), torch.int8 if seed == 0 else torch.float32
    cache, live, reused, refused = make(14, dtype=dtype), {}, 0, 0
    prompts = [[draw.randrange(3) for _ in range(14)] for _ in range(2)]
    for _ in range(120):
        action = (
            draw.choice(["add", "fork", "extend", "extend", "publish", "truncate", "release"])
            if live
            else "add"
        )
        some, wanted = draw.choice(list(live) or [None]), {}
        if action == "add":
            prompt = draw.choice(prompts)[: draw.randint(1, 14)]
            new = cache.add(prompt)
            reused += cache.length(new)
            live[new], wanted = prompt[: cache.length(new)], {new: prompt}
        elif action == "fork":
            live[cache.fork(some)] = live[some]
        elif action == "extend":
            for each in draw.sample(list(live), draw.randint(1, min(len(live), 3))):
                wanted[each] = live[each] + [draw.randrange(3) for _ in range(draw.choice([0, 1, 1, 6]))]
        elif action == "publish":
            cache.publish(some, live[some])
        elif action == "truncate":
            live[some] = live[some][: draw.randint(0, len(live[some]))]
            cache.truncate(some, len(live[some]))
        else:
            cache.release(some)
            del live[some]
        free = cache.free_blocks
        try:
            if wanted:
                step(cache, wanted, dtype)
                live.update(wanted)
        except CacheFullError:
            refused += 1
            assert cache.free_blocks == free
        assert {each: cache.length(each) for each in live} == {
            each: len(tokens) for each, tokens in live.items()
        }
    for each in live:
        cache.release(each)
    assert cache.free_blocks == 14
    assert reused or refused


def test_forks_share_blocks_until_they_write():
    cache, prompt = make(), list(range(10))
    first = cache.add()
    step(cache, {first: prompt})
    second = cache.fork(first)
    assert cache.free_blocks == 5
    step(cache, {first: [*prompt, 1], second: [*prompt, 2]})
    assert cache.free_blocks == 4


def test_a_published_prefix_outlives_its_sequence():
    cache, prompt = make(9), list(range(12))
    first = cache.add(prompt)
    step(cache, {first: prompt})
    cache.publish(first, torch.tensor(prompt))
    cache.release(first)
    others = {
        cache.add(each): each
        for each in (prompt, [*prompt, 5], [*prompt[:5], 0, 0, 0, 0], [9, *prompt[1:4], 1])
    }
    assert [cache.length(each) for each in others] == [8, 12, 4, 0]
    step(cache, others)


def test_a_full_cache_loses_no_sequence():
    cache = make(3)
    first, second = cache.add(), cache.add()
    step(cache, {first: [1, 2, 3], second: [4, 5, 6, 7]})
    with pytest.raises(
        CacheFullError, match=r"need 2 more blocks of 4 tokens, and 1 of 3 are free\. Nothing has"
    ):
        cache.extend({first: 2, second: 1})
    step(cache, {first: [1, 2, 3, 4], second: [4, 5, 6, 7, 8]})


def test_an_unfinished_step_has_to_be_taken_back():
    cache = make()
    only = cache.add()
    step(cache, {only: [1, 2]})
    cache.extend({only: 3})
    cache.attend(*operands([0, 0, 0], 0))
    for call in (lambda: cache.extend({only: 1}), lambda: cache.fork(only), lambda: cache.publish(only, [1])):
        with pytest.raises(RuntimeError, match=rf"not every layer has stored; .* truncate\({only}, 2\)"):
            call()
    cache.truncate(only, 2)
    with pytest.raises(RuntimeError, match="attend needs a step"):
        cache.attend(*operands([0, 0, 0], 1), layer=1)
    step(cache, {only: [1, 2, 7]})


def test_a_large_cache_made_in_inference_mode_can_be_written_and_copied():
    with torch.inference_mode():
        cache = PagedCache(5000, key_heads=HEADS, head_size=SIZE, layers=LAYERS, block_size=4)
    first = cache.add()
    step(cache, {first: [1, 2]})
    twin = copy.deepcopy(cache)
    step(cache, {cache.fork(first): [1, 2, 3], first: [1, 2, 4]})
    step(twin, {first: [1, 2, 5]})


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda _: make(0), "blocks must be a whole number, 1 or more; got 0"),
        (lambda _: make(2**70), "blocks must be at most 67108864"),
        (lambda _: make(2**26, key_heads=1024, head_size=1024), "more than is available"),
        (lambda _: make(block_size=0), "block_size must be a whole number"),
        (lambda _: make(dtype=torch.int32), "dtype must be one of"),
        (lambda cache: cache.length(7), "sequence must be one that this cache holds; got 7"),
        (lambda cache: [cache.release(0), cache.release(0)], "got 0, which was released"),
        (lambda cache: cache.extend([0]), "counts must map sequences"),
        (lambda cache: cache.extend({0: -1}), "each of counts must be a whole number, 0 or more"),
        (lambda cache: cache.truncate(0, 5), r"length must lie in 0\.\.4"),
        (lambda cache: cache.add("text"), "prompt must be whole numbers"),
        (lambda cache: cache.publish(0, [1] * 5), "tokens must be at most the sequence's 4"),
        (
            lambda cache: [cache.publish(0, [n] * 4) for n in (1, 2)],
            "other ones were published from position 0",
        ),
        (lambda cache: cache.attend(*operands([1], 0)), r"key must be floats of .* \[4, 2, 16\]"),
        (lambda cache: cache.attend(*operands([1] * 4, 0), layer=2), "layer must be at most 1"),
        (lambda cache: cache.attend(*[torch.ones(4, 2, 16, requires_grad=True)] * 3), "keeps no gradients"),
    ],
)
def test_a_bad_argument_is_named(call, said):
    cache = make()
    step(cache, {cache.add(): [1, 1, 1, 1]})
    with pytest.raises((ValueError, TypeError, MemoryError, RuntimeError), match=said):
        call(cache)
