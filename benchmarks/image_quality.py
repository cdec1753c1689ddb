"""The PSNR of each precision's image against fp32 eager's, after the same steps from the same noise.

python benchmarks/image_quality.py google/ddpm-cifar10-32 --sheet sheet.png
python benchmarks/image_quality.py sd15 --size 256
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import DDIMPipeline
from PIL import Image

import stretto
from stretto.base.precisions import PRECISIONS
from stretto.loading import seeded


def load(model: str, size: int, steps: int) -> tuple[Any, Callable[[], np.ndarray]]:
    """A seeded Stable Diffusion, or an unconditional model from the hub, and how to draw with it."""
    if "/" in model:
        pipe, options = DDIMPipeline.from_pretrained(model), dict[str, Any](batch_size=8)
    else:
        pipe, options = seeded.build_pipeline(model), {"prompt": "a red fox", "height": size, "width": size}
    pipe.set_progress_bar_config(disable=True)

    def draw() -> np.ndarray:
        generator = torch.Generator().manual_seed(0)
        return pipe(num_inference_steps=steps, generator=generator, output_type="np", **options).images

    return pipe, draw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--sheet", help="a picture with a row of images for eager and for each precision")
    args = parser.parse_args()

    pipe, draw = load(args.model, args.size, args.steps)
    rows = [draw()]
    for precision in PRECISIONS:
        stretto.compile(pipe, precision=precision)
        rows.append(draw())
        psnr = -10 * np.log10(np.mean((rows[-1].astype(np.float64) - rows[0]) ** 2))
        print(f"{precision:6} {psnr:.1f} dB", flush=True)
    if args.sheet:
        sheet = np.vstack([np.hstack(list(images)) for images in rows])
        Image.fromarray((sheet * 255).round().astype(np.uint8)).save(args.sheet)


if __name__ == "__main__":
    main()
