"""The layouts that a recording predicts without PyTorch's fake kernels."""

import random

import torch

from stretto.capture.trace import fakes

aten = torch.ops.aten


def random_call(source):
    def tensor(*shape):
        order = source.sample(range(len(shape)), len(shape)) if source.random() < 0.3 else range(len(shape))
        return torch.empty_permuted(shape, list(order)).zero_()

    def size(usual):
        return usual if source.random() < 0.9 else usual + 1

    def pair(*choices):
        return source.choices(choices, k=2)

    channels, outputs = source.choice([2, 4]), source.choice([2, 3])
    x = tensor(2, channels, *pair(2, 3, 6))
    bias, scale, width = tensor(size(outputs)), tensor(size(channels)), x.shape[-1]
    filters = tensor(outputs, size(channels), *pair(1, 3))
    return source.choice(
        [
            (aten.linear.default, x, tensor(outputs, size(width)), bias),
            (
                aten.convolution.default,
                x,
                filters,
                bias,
                pair(1, 2),
                pair(0, 1),
                pair(1, 2),
                False,
                [0, 0],
                1,
            ),
            (aten.layer_norm.default, x, [size(width)], tensor(size(width))),
            (aten.group_norm.default, x, size(2), scale, scale),
        ]
    )


def test_shortcuts_give_the_real_kernels_layout_and_accept_nothing_that_it_rejects():
    source, taken = random.Random(0), 0
    for _ in range(600):
        op, *args = random_call(source)
        if (predicted := fakes._shortcut(op, *args)) is not None:
            taken += 1
            assert fakes.Layout.of(predicted) == fakes.Layout.of(op(*args))
    assert taken > 300
