"""No argument that a layer gives its attention is lost."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from stretto.attention import TransformersCache
from stretto.attention.for_transformers import interface
from support import assert_close

Q, K, V = torch.randn(3, 1, 2, 6, 8, generator=torch.Generator().manual_seed(0)) * 2
CAUSAL = functional.scaled_dot_product_attention(Q, K, V, is_causal=True).transpose(1, 2)


def eager_attention_forward(module, query, key, value, attention_mask, gain=1, **_):
    """Where transformers keeps a model's own attention: beside its layer."""
    return gain * functional.scaled_dot_product_attention(query, key, value, attention_mask).transpose(
        1, 2
    ), None


class Layer(nn.Module):
    is_causal = True

    def forward(self, query, gain=None, blocks=None, **kwargs):
        return interface.attention(self, query, K, V, None, gain=gain, chosen_blocks=blocks, **kwargs)[0]


def test_what_only_passes_through_the_layer_is_ignored():
    assert_close(Layer()(Q, labels=torch.zeros(1), use_cache=True), CAUSAL)


def test_what_the_layers_own_attention_takes_is_honoured():
    assert_close(Layer()(Q, gain=3), 3 * CAUSAL)


def test_anything_else_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot honour chosen_blocks, which Layer gives"):
        Layer()(Q, blocks=torch.zeros(1))


@pytest.mark.parametrize("gain", [None, 1])
def test_queries_that_a_model_has_cut_are_the_last_ones(gain):
    assert_close(Layer()(Q[:, :, -3:], gain=gain), CAUSAL[:, -3:])


def test_the_paged_cache_refuses_other_state():
    with pytest.raises(ValueError, match="also has recurrent layers"):
        TransformersCache().layers[0]


def test_the_paged_cache_counts_tokens_if_the_first_layer_has_no_attention():
    cache = TransformersCache()
    cache.update(K, V, 2)
    assert cache.get_seq_length() == 6
