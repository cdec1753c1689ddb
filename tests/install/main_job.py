"""The main job on a small seeded pipeline, for an installed Stretto. Prints the instruction set."""

import sys
from pathlib import Path

import numpy as np
import torch

import stretto
from stretto import _core
from stretto.loading import seeded

assert Path(stretto.__file__).is_relative_to(sys.prefix), stretto.__file__
pipe = seeded.build_pipeline("tiny")


def draw():
    generator = torch.Generator().manual_seed(0)
    return pipe(
        "a red fox", width=32, height=32, num_inference_steps=2, output_type="np", generator=generator
    )[0]


expected = draw()
pipe = stretto.compile(pipe, strict=True)
np.testing.assert_allclose(draw(), expected, atol=1e-4)
assert expected.std() > 0.01
assert stretto.explain(pipe).native_fraction == 1
print(_core.isa())
