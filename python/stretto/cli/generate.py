"""`stretto generate`: from prompts or a picture to image or video files."""

import os
import secrets
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stretto.cli import arguments
from stretto.cli.bench.rows import PRECISIONS
from stretto.cli.errors import UsageError, printable
from stretto.files import is_same_file

DEFAULT_MODEL = "nota-ai/bk-sdm-small"
DTYPES = ("float32", "bfloat16", "float16")
# Schedulers are trained on 1,000 timesteps, and Stable Diffusion's leave out the first.
_MOST_STEPS = 999
# GIF counts time in hundredths of a second, and viewers slow down frames that last only one.
_MOST_FPS = 50
_SUFFIXES = tuple(dict.fromkeys(arguments.IMAGE_SUFFIXES + arguments.VIDEO_SUFFIXES))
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
        help="a .safetensors file or a hub id, at strength 1 by default; may be repeated",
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
        help="a ControlNet or T2I-Adapter and its control picture, at strength 1 by default; may be repeated",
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
        default=25,
        metavar="N",
        help="denoising steps (default: %(default)s)",
    )
    add("--seed", type=arguments.integer(0, 2**64 - 1), metavar="N", help="default: random, and printed")
    add(
        "--guidance",
        type=arguments.number(0, 100),
        metavar="SCALE",
        help="classifier-free guidance; 1 or less turns it off (default: the pipeline's)",
    )
    add("--scheduler", choices=arguments.SCHEDULERS, help="default: the model's")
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


def _run_one(options: Namespace) -> None:
    output_file = arguments.output_file(*_SUFFIXES)
    output = None if options.output is None else _output(output_file, options.output)
    for flag, picture in arguments.input_pictures(options):
        if output and is_same_file(output, picture):
            raise UsageError(f"argument -o/--output: must differ from the input {flag}; got {str(output)!r}")
    import stretto
    from stretto.cli import adapters, media, pipelines
    from stretto.cli.request import check_suffix, compile_pipeline, load, prepare, warn_if_rounded

    device = pipelines.choose_device(options.device)
    request = prepare(options)
    if output is None:
        _output(arguments.output_folder, os.curdir)
        output = Path(f"out{request.suffixes[0]}")
    check_suffix("--output", str(output), request)
    pipe = load(options, request).to(device)
    pipelines.warn_if_cut(pipe, {"--prompt": options.prompt, "--negative-prompt": options.negative_prompt})
    seed = secrets.randbits(32) if options.seed is None else options.seed

    started = time.perf_counter()
    compile_pipeline(pipe, options)
    frames = pipelines.draw(pipe, seed, **adapters.match_channels(pipe, request.call))
    seconds = time.perf_counter() - started
    warn_if_rounded(options, frames)
    output = media.save(frames, output, request.fps, replace=options.output is not None)
    made = f"{frames[0].width}x{frames[0].height}"
    if request.fps is not None:
        made += f", {len(frames)} frames at {request.fps} a second"

    print(f"Wrote {printable(str(output))}: {made}, seed {seed}, {seconds:.1f} s", file=sys.stderr)
    if options.explain:
        print(stretto.explain(pipe))


def _run_many(options: Namespace) -> None:
    from stretto.cli.batch.prompts import read_prompts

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
    from stretto.cli.batch import command

    command.run(options, prompts)


def run(options: Namespace) -> None:
    for name, needed in _NEEDS.items():
        if getattr(options, name) and not getattr(options, needed):
            raise UsageError(f"argument --{name.replace('_', '-')}: needs --{needed}")
    if options.prompts:
        _run_many(options)
    elif options.prompt is None and options.image is None:
        raise UsageError("one of the arguments --prompt and --image is needed, or --prompts")
    else:
        _run_one(options)
