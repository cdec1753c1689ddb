"""stable-diffusion.cpp beside Stretto, from prompt to image on the same seeded SD 1.5 weights and threads.

    pip install stable-diffusion-cpp-python      # compiles for this CPU, which takes minutes
    python benchmarks/against_sdcpp.py --modes f32,f16,q8_0

Its Python package offers whole images only, so it cannot be a row of `stretto bench`: the UNet cannot be fed
the reference's inputs, and there is no error column. Both sides run Euler steps with guidance, in a process
of their own. A step lasts from one progress report to the next, and the decode from the last to the image.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from stretto.base.errors import CommandError
from stretto.base.files import write_text
from stretto.base.messages import one_line
from stretto.base.precisions import PRECISIONS
from stretto.bench.cache import Entry, installed_version
from stretto.bench.job import Job
from stretto.bench.presets import Shape
from stretto.bench.table import markdown
from stretto.cli import arguments
from stretto.cli.errors import exit_status

VERSION = 1
PROMPT = "a red fox"
GUIDANCE = 7.5
WEIGHT_TYPES = ("f32", "f16", "bf16", "q8_0")
# Its two speed settings help on some CPUs and hurt on others, so each combination can have a row.
VARIANTS = {
    "plain": (False, False),
    "flash": (True, False),
    "direct": (False, True),
    "flash+direct": (True, True),
}
Draw = Callable[[Callable[[], None]], Any]


def save_pipeline(job: Job) -> tuple[Path, int]:
    """The seeded pipeline's diffusers folder, which both sides read, and PyTorch's number of threads."""
    import torch

    from stretto.loading import pipelines, seeded

    def save(folder: Path) -> dict[str, Any]:
        pipelines.quiet_libraries()
        seeded.build_pipeline(job.model).save_pretrained(folder)
        return {}

    entry = Entry(job, "pipeline")
    entry.ensure(save)
    return entry.folder, torch.get_num_threads()


def load_sdcpp(folder: Path, options: Namespace, weight_type: str, variant: str) -> Draw:
    from stable_diffusion_cpp import StableDiffusion

    flash, direct = VARIANTS[variant]
    model = StableDiffusion(
        str(folder),
        n_threads=options.threads,
        wtype=weight_type,
        vae_decode_only=True,
        flash_attn=flash,
        diffusion_flash_attn=flash,
        diffusion_conv_direct=direct,
        vae_conv_direct=direct,
        verbose=False,
    )
    return lambda tick: model.generate_image(
        PROMPT,
        width=options.size,
        height=options.size,
        cfg_scale=GUIDANCE,
        sample_method="euler",
        sample_steps=options.steps,
        progress_callback=lambda step, *_: tick() if step else None,
    )[0]


def load_stretto(folder: Path, options: Namespace, precision: str) -> Draw:
    import torch

    import stretto
    from stretto.generation import generator
    from stretto.loading import pipelines

    torch.set_num_threads(options.threads)
    pipe = pipelines.load(str(folder))
    pipelines.set_scheduler(pipe, "EulerDiscreteScheduler")
    pipe.set_progress_bar_config(disable=True)
    stretto.compile(pipe, precision=precision)

    def draw(tick: Callable[[], None]) -> Any:
        def on_step_end(*given: Any) -> Any:
            tick()
            return given[-1]

        settings = {"width": options.size, "height": options.size, "num_inference_steps": options.steps}
        return generator.draw(
            pipe, 0, prompt=PROMPT, guidance_scale=GUIDANCE, callback_on_step_end=on_step_end, **settings
        )[0]

    return draw


def measure(load: Callable[..., Draw], folder: Path, options: Namespace, *settings: str) -> dict[str, float]:
    draw = load(folder, options, *settings)
    ticks: list[float] = []
    image = draw(lambda: ticks.append(time.perf_counter()))
    end = time.perf_counter()
    if len(ticks) != options.steps:
        raise CommandError(f"{options.steps} steps must be reported; got {len(ticks)}")
    if all(darkest == brightest for darkest, brightest in image.getextrema()):
        raise CommandError("the image is blank")
    return {
        "step_seconds": median(later - earlier for earlier, later in pairwise(ticks)),
        "decode_seconds": end - ticks[-1],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
    }


def in_new_process(function: Callable[..., Any], *given: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *given).result()


def _line(name: str, result: dict[str, Any]) -> list[str]:
    if "failure" in result:
        return [name, f"failed: {result['failure']}", "-", "-"]
    times = [f"{result[field]:#.3g} s" for field in ("step_seconds", "decode_seconds")]
    return [name, *times, f"{result['peak_bytes'] / 1e9:.2f} GB"]


def run(options: Namespace) -> None:
    if find_spec("stable_diffusion_cpp") is None:
        raise CommandError("stable-diffusion.cpp is not installed; pip install stable-diffusion-cpp-python")
    rows: dict[str, tuple[Any, ...]] = {
        f"sd.cpp {mode} {variant}": (load_sdcpp, mode, variant)
        for mode in options.modes
        for variant in options.variants
    }
    rows |= {f"stretto {precision}": (load_stretto, precision) for precision in options.precision}
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        job = Job("sd15", Shape(options.size, options.size), 0, "native", (), str(options.cache or scratch))
        folder, threads = in_new_process(save_pipeline, job)
        options.threads = options.threads or threads
        for name, (load, *settings) in rows.items():
            try:
                results[name] = in_new_process(measure, load, folder, options, *settings)
            except Exception as error:
                results[name] = {"failure": one_line(error)}
            print(", ".join(_line(name, results[name])), file=sys.stderr, flush=True)

    version = installed_version("stable-diffusion-cpp-python")
    print(f"sd15 at {options.size}x{options.size}, {options.threads} threads; sd.cpp's package {version}\n")
    print(markdown(["", "step", "decode", "peak memory"], [_line(*item) for item in results.items()]))
    if options.json:
        document = {"version": VERSION, "size": options.size, "threads": options.threads, "rows": results}
        write_text(options.json, json.dumps(document, indent=1) + "\n")


def main() -> int:
    parser = arguments.Parser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--modes", type=arguments.list_of(WEIGHT_TYPES), default=("f32",), help=",".join(WEIGHT_TYPES))
    add(
        "--variants",
        type=arguments.list_of(tuple(VARIANTS)),
        default=tuple(VARIANTS),
        help=",".join(VARIANTS),
    )
    add("--precision", type=arguments.list_of(PRECISIONS), default=("exact",), help="Stretto's rows")
    add("--size", type=arguments.integer(64, 2048, 64), default=512)
    add("--steps", type=arguments.integer(2, 100), default=2, help="the first is not timed")
    add("--threads", type=arguments.integer(1, 1024))
    add("--cache", type=arguments.output_folder, help="keep the seeded pipeline here")
    add("--json", type=arguments.output_file())
    options = parser.parse_args()
    return exit_status(parser.prog, lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
