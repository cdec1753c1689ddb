"""What a compiled forward returns."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from transformers.modeling_outputs import BaseModelOutput

import stretto
from support import Block, Function, assert_close, reasons

pytestmark = pytest.mark.usefixtures("no_grad")
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


class Box:
    def __init__(self, value):
        self.value = value


def test_containers_keep_their_types_and_contents():
    def function(x):
        return [Pair(x + 1, None), {"a": (x * 2, 3), 4: "text"}, OrderedDict(b=x.shape), Doubled(x - 1)]

    x = torch.randn(3)
    pair, plain, ordered, doubled = stretto.compile(Function(function), strict=True)(x)
    assert [type(part) for part in (pair, plain, ordered, doubled)] == [Pair, dict, OrderedDict, Doubled]
    assert_close((pair.left, plain["a"][0], doubled.value), (x + 1, x * 2, (x - 1) * 2))
    assert (pair.right, plain["a"][1], plain[4], ordered["b"]) == (None, 3, "text", x.shape)


def test_library_outputs_work_by_attribute_key_and_position():
    def function(x):
        return Transformer2DModelOutput(sample=x + 1), BaseModelOutput(x * 2, hidden_states=(x, x * 3))

    x = torch.randn(3)
    first, second = stretto.compile(Function(function), strict=True)(x)
    assert (type(first), type(second)) == (Transformer2DModelOutput, BaseModelOutput)
    assert first.sample is first["sample"] is first[0]
    assert list(second) == ["last_hidden_state", "hidden_states"]
    assert second.attentions is None
    assert_close(second.to_tuple(), function(x)[1].to_tuple())


def test_an_unknown_class_is_built_by_the_real_forward():
    module = stretto.compile(Function(lambda x: Box(x + 1)))
    assert module(torch.zeros(2)).value.tolist() == [1, 1]
    assert "returns a Box" in reasons(module)


def test_a_list_from_the_caller_comes_back_as_that_list():
    items = [torch.ones(2)]
    assert stretto.compile(Function(lambda items: items))(items) is items


def test_a_later_call_never_overwrites_an_earlier_output():
    module = stretto.compile(Block(), strict=True)
    first = module(torch.randn(2, 8))
    kept = first.clone()
    module(torch.randn(2, 8))
    assert torch.equal(first, kept)


def test_a_constant_output_is_fresh_on_every_call():
    module = stretto.compile(Function(lambda: (torch.arange(3.0), [])), strict=True)
    tensor, items = module()
    tensor.add_(5)
    items.append(1)
    assert_close(module(), (torch.arange(3.0), []))


def test_outputs_are_inference_tensors_only_when_eagers_are():
    module = stretto.compile(Block(), strict=True)
    x = torch.randn(2, 8)
    assert not module(x).is_inference()
    with torch.inference_mode():
        assert module(x).is_inference()
