"""The options that override a preset's shape, and their check against the chosen model."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from typing import NoReturn

from stretto.base.errors import UsageError
from stretto.bench.presets import PRESETS, Shape
from stretto.bench.presets.preset import FRAMES_PER_LATENT
from stretto.cli import arguments

_FULL = "full"
_LARGEST_SIDE = 2048


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", metavar="WxH", help="of the picture, such as 512 or 832x480 (default: the preset's)")
    add("--frames", type=arguments.integer(1, 257), metavar="N", help="of a video (default: the preset's)")
    add("--batch", type=arguments.integer(1, 64), metavar="N", help="default: the preset's")
    add("--depth", metavar="N", help=f"repeats of the model's blocks, or {_FULL} (default: the preset's)")


def chosen(options: Namespace) -> Shape:
    preset = PRESETS[options.model]
    shape = replace(preset.shape, batch=options.batch or preset.shape.batch)

    def refuse(flag: str, needed: str, given: object) -> NoReturn:
        raise UsageError(f"argument {flag}: for {options.model}, must be {needed}; got {str(given)!r}")

    if not set(options.parts or ()) <= set(preset.parts):
        refuse("--parts", f"among {', '.join(preset.parts)}", ",".join(options.parts))
    if options.size is not None:
        if shape.width is None:
            refuse("--size", "left out, since it makes no picture", options.size)
        try:
            width, height = arguments.image_size(options.size, preset.size_multiple, _LARGEST_SIDE)
        except ArgumentTypeError as error:
            raise UsageError(f"argument --size: for {options.model}, {error}") from None
        shape = replace(shape, width=width, height=height)
    if options.frames is not None:
        if shape.frames is None:
            refuse("--frames", "left out, since it makes no video", options.frames)
        if preset.is_causal and options.frames % FRAMES_PER_LATENT != 1:
            refuse("--frames", f"one more than a multiple of {FRAMES_PER_LATENT}", options.frames)
        shape = replace(shape, frames=options.frames)
    if options.depth == _FULL:
        shape = replace(shape, depth=preset.full_depth)
    elif options.depth is not None:
        if preset.full_depth is None:
            refuse("--depth", f"{_FULL} or left out, since it always runs whole", options.depth)
        try:
            shape = replace(shape, depth=arguments.integer(1, preset.full_depth)(options.depth))
        except ArgumentTypeError:
            refuse("--depth", f"{_FULL} or a whole number from 1 to {preset.full_depth}", options.depth)
    return shape
