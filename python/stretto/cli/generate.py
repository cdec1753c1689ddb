"""`stretto generate`: from prompts or a picture to image or video files."""

import os
import secrets
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stretto.base.errors import UsageError
from stretto.base.files import is_same_file
from stretto.base.messages import printable
from stretto.base.precisions import DTYPES, PRECISIONS
from stretto.cli import arguments
from stretto.generation.request import DEFAULT_MODEL, IMAGE_SUFFIXES, SCHEDULERS, VIDEO_SUFFIXES, Request

# Schedulers are trained on 1,000 timesteps, and Stable Diffusion's leave out the first.
_MOST_STEPS = 999
# GIF counts time in hundredths of a second, and viewers slow down frames that last only one.
_MOST_FPS = 50
_SUFFIXES = tuple(dict.fromkeys(IMAGE_SUFFIXES + VIDEO_SUFFIXES))
# Options that mean nothing without another.
_NEEDS = {"ray": "prompts", "format": "prompts", "encoding": "prompts", "workers_per_node": "ray"}


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="make an image or a video",
        description="Makes an image or a video from a prompt or a picture, or one for each prompt in a file.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", type=arguments.unicode_text, metavar="TEXT", help="what the image shows")
    source("--prompts", type=arguments.input_file, metavar="FILE", help="many, as text, CSV or JSON Lines")
    add("--negative-prompt", type=arguments.unicode_text, metavar="TEXT", help="what the image avoids")
    add(
        "--model",
        type=arguments.model_source,
        default=DEFAULT_MODEL,
        help="a hub id, a diffusers folder or a single .safetensors file (default: %(default)s)",
    )
    add(
        "-o",
        "--output",
        metavar="PATH",
        help="a .png, .jpg or .webp image, or an .mp4, .gif or .webp video (default: out.png or out.mp4, "
        "or the next free name); "
        "with --prompts, a folder (default: out)",
    )
    add(
        "--image",
        action=arguments.Fields,
        fields={"PICTURE": arguments.input_file, "STRENGTH": arguments.number(0, 1)},
        help="the picture to repaint, by a strength from 0 to 1, or a video's first frame",
    )
    add(
        "--lora",
        action=arguments.Fields,
        fields={"LORA": arguments.lora_source, "STRENGTH": arguments.number(-10, 10)},
        default=[],
        help="a .safetensors file or a hub id, at scale 1 by default; may be repeated",
    )
    add(
        "--controlnet",
        action=arguments.Fields,
        fields={
            "MODEL": arguments.component_source,
            "PICTURE": arguments.input_file,
            "STRENGTH": arguments.number(0, 10),
        },
        default=[],
        help="a ControlNet or T2I-Adapter and its control picture, at scale 1 by default; may be repeated",
    )
    add("--frames", type=arguments.integer(1, 1000), metavar="N", help="of a video (default: the pipeline's)")
    add(
        "--fps",
        type=arguments.integer(1, _MOST_FPS),
        metavar="N",
        help="of a video (default: the pipeline's, or 16)",
    )
    add(
        "--size",
        type=arguments.image_size,
        metavar="WxH",
        help="512 or 512x768, say (default: the picture's or the model's)",
    )
    add(
        "--steps",
        type=arguments.integer(1, _MOST_STEPS),
        default=Request.steps,
        metavar="N",
        help="denoising steps (default: %(default)s)",
    )
    add("--seed", type=arguments.integer(0, 2**64 - 1), metavar="N", help="default: random, and printed")
    add(
        "--guidance",
        type=arguments.number(0, 100),
        metavar="SCALE",
        help="classifier-free guidance; for most models 1 or less turns it off (default: the pipeline's)",
    )
    add("--scheduler", choices=SCHEDULERS, help="default: the model's")
    add("--dtype", choices=DTYPES, default="float32", help="of the loaded weights (default: %(default)s)")
    add("--device", type=arguments.device_name, help="a PyTorch device (default: an accelerator, or cpu)")
    add("--precision", choices=PRECISIONS, default="exact", help="of the arithmetic (default: %(default)s)")
    add(
        "--attention",
        type=str.lower,
        default=os.environ.get("STRETTO_ATTENTION_BACKEND", "").strip() or None,
        metavar="BACKEND",
        help="sliding_tile or video_sparse for a video, sage, flash, native or a plugin's (default: exact)",
    )
    add("--explain", action="store_true", help="print what ran natively, and the time by operation")

    add = parser.add_argument_group("with --prompts").add_argument
    add("--format", choices=[suffix[1:] for suffix in _SUFFIXES], help="of the files (default: png or mp4)")
    add("--encoding", type=arguments.text_encoding, metavar="NAME", help="of the prompts (default: Unicode)")
    add("--ray", type=arguments.ray_address, metavar="ADDRESS", help="a Ray cluster: HOST:PORT, or auto")
    add(
        "--workers-per-node",
        type=arguments.integer(1, 1024),
        metavar="N",
        help="on that cluster (default: one for each accelerator, or one on CPUs)",
    )


def _output(parse: Callable[[str], Path], text: str) -> Path:
    try:
        return parse(text)
    except ArgumentTypeError as error:
        raise UsageError(f"argument -o/--output: {error}") from None


def _filled(kind: Any, options: Namespace) -> Any:
    """A dataclass whose fields are named after options."""
    return kind(**{each.name: getattr(options, each.name) for each in fields(kind)})


def _run_one(request: Request, options: Namespace) -> None:
    output_file = arguments.output_file(*_SUFFIXES)
    output = None if options.output is None else _output(output_file, options.output)
    for flag, picture in request.input_pictures():
        if output and is_same_file(output, picture):
            raise UsageError(f"argument -o/--output: must differ from the input {flag}; got {str(output)!r}")
    from stretto import api
    from stretto.generation import media
    from stretto.generation.generator import Generator
    from stretto.generation.resolve import check_suffix, resolve
    from stretto.loading.devices import choose_device

    device = choose_device(request.device)
    call = resolve(request)
    if output is None:
        _output(arguments.output_folder, os.curdir)
        output = Path(f"out{call.suffixes[0]}")
    check_suffix("--output", str(output), call)
    generator = Generator(request, call, device)
    seed = secrets.randbits(32) if options.seed is None else options.seed

    started = time.perf_counter()
    frames = generator.generate(request.prompt, request.negative_prompt, seed)
    seconds = time.perf_counter() - started
    output = media.save(frames, output, call.fps, replace=options.output is not None)
    made = f"{frames[0].width}x{frames[0].height}"
    if call.fps is not None:
        made += f", {len(frames)} frames at {call.fps} a second"

    print(f"Wrote {printable(str(output))}: {made}, seed {seed}, {seconds:.1f} s", file=sys.stderr)
    if options.explain:
        print(api.explain(generator.pipe))


def _run_many(request: Request, options: Namespace) -> None:
    from stretto.generation.batch.prompts import read_prompts

    folder = "out" if options.output is None else options.output
    if folder.lower().endswith(_SUFFIXES):
        raise UsageError(f"argument -o/--output: must be a folder with --prompts; got {folder!r}")
    options.output = _output(arguments.output_folder, folder)
    if options.ray and options.explain:
        raise UsageError("argument --explain: must be left out with --ray")
    if options.ray and ":" in (options.device or ""):
        raise UsageError(f"argument --device: must have no index, which Ray chooses; got {options.device!r}")
    if options.ray and find_spec("ray") is None:
        raise ModuleNotFoundError(name="ray")
    prompts = read_prompts(options.prompts, options.encoding)
    from stretto.generation.batch.job import BatchOptions
    from stretto.generation.batch.run import run_batch

    run_batch(request, _filled(BatchOptions, options), prompts)


def run(options: Namespace) -> None:
    for name, needed in _NEEDS.items():
        if getattr(options, name) and not getattr(options, needed):
            raise UsageError(f"argument --{name.replace('_', '-')}: needs --{needed}")
    if options.prompts:
        _run_many(_filled(Request, options), options)
    elif options.prompt is None and options.image is None:
        raise UsageError("one of the arguments --prompt and --image is needed, or --prompts")
    else:
        _run_one(_filled(Request, options), options)
