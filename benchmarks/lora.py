"""What LoRAs cost, on seeded weights.

python benchmarks/lora.py swaps
python benchmarks/lora.py step --models klein,sdxl

swaps: what each kind of swap of three stacked LoRAs adds to diffusers' own time, and what an image records.
It takes a full-size fp16 SDXL, and 12 GB of memory.
step: one step of the bf16 presets of `stretto bench`, with and without a rank-32 LoRA, in turns.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import peft
import torch
import transformers
from torch import nn

import stretto
from stretto.base.precisions import PRECISIONS
from stretto.bench import workload
from stretto.bench.presets import PRESETS
from stretto.bench.turns import timed
from stretto.loading import seeded
from stretto.loading.architectures import architecture

RANKS = (8, 32, 128)
NAMES = ["style", "subject", "detail"]
HALF = torch.float16
# Kernels then take little time, and recording takes as long as at any other size.
SWAP_SIZE = 64


def build_unet() -> Any:
    preset = PRESETS["sdxl"]
    config = preset.parts["unet"].config(preset.full_depth)
    return seeded.build(lambda: diffusers.UNet2DConditionModel(**config).half())


def build_pipeline() -> Any:
    small = architecture("sd15").text_encoder
    big = small | {"hidden_size": 1280, "intermediate_size": 5120, "projection_dim": 1280}
    big |= {"num_attention_heads": 20, "num_hidden_layers": 32, "hidden_act": "gelu"}
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=seeded.build_vae("sd15", force_upcast=True).half(),
        text_encoder=seeded.build(
            lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**small)).half()
        ),
        text_encoder_2=seeded.build(
            lambda: transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**big)).half()
        ),
        tokenizer=seeded.build_tokenizer(),
        tokenizer_2=seeded.build_tokenizer(),
        unet=build_unet(),
        scheduler=diffusers.EulerDiscreteScheduler(),
        add_watermarker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def is_adaptable(name: str, layer: nn.Module) -> bool:
    """Every linear layer and convolution in a model's blocks."""
    in_block = "_block" in name or "layers." in name
    return in_block and "lora_" not in name and isinstance(layer, nn.Linear | nn.Conv2d)


def kohya_lora(models: dict[str, nn.Module], rank: int, seed: int) -> dict[str, torch.Tensor]:
    generator, weights = torch.Generator().manual_seed(seed), {}
    for prefix, model in models.items():
        for name, layer in model.named_modules():
            if not is_adaptable(name, layer):
                continue
            key, shape = f"{prefix}_{name.removesuffix('.base_layer').replace('.', '_')}", layer.weight.shape
            for part, size, bound in (
                ("down", (rank, *shape[1:]), shape[1:].numel() ** -0.5),
                ("up", (shape[0], rank, *[1] * (len(shape) - 2)), 0.3 * rank**-0.5),
            ):
                values = torch.empty(size).uniform_(-bound, bound, generator=generator)
                weights[f"{key}.lora_{part}.weight"] = values.to(HALF)
            weights[f"{key}.alpha"] = torch.tensor(rank / 2)
    return weights


def measure_swaps(precision: str) -> None:
    pipe = stretto.compile(build_pipeline(), precision=precision)
    unet_only = {"lora_unet": pipe.unet}
    everything = unet_only | {"lora_te1": pipe.text_encoder, "lora_te2": pipe.text_encoder_2}

    def draw() -> tuple[float, int]:
        """The seconds that one image spends outside kernels, and the recordings that it makes."""
        before = stretto.explain(pipe)
        seconds = timed(lambda: pipe("a red fox", height=SWAP_SIZE, width=SWAP_SIZE, num_inference_steps=1))
        after = stretto.explain(pipe)
        in_kernels = [sum(o.seconds for o in report.operations) for report in (before, after)]
        return seconds - (in_kernels[1] - in_kernels[0]), after.recordings - before.recordings

    def load(ranks: tuple[int, ...], seed: int) -> float:
        seconds = timed(pipe.unload_lora_weights)
        for name, rank in zip(NAMES, ranks, strict=True):
            seconds += timed(partial(pipe.load_lora_weights, kohya_lora(everything, rank, seed + rank), name))
        return seconds + timed(lambda: pipe.set_adapters(NAMES))

    def hot_swap() -> float:
        """diffusers cannot swap a text encoder's LoRA in place."""
        return timed(partial(pipe.load_lora_weights, kohya_lora(unet_only, RANKS[1], 9), NAMES[1], True))

    swaps: dict[str, Callable[[], float]] = {
        "load three LoRAs": lambda: load(RANKS, 0),
        "set_adapters, new strengths": lambda: timed(lambda: pipe.set_adapters(NAMES, [0.9, 0.4, 0.2])),
        "set_adapters, two of the three": lambda: timed(lambda: pipe.set_adapters(NAMES[1:])),
        "set_adapters, all three again": lambda: timed(lambda: pipe.set_adapters(NAMES)),
        "hot swap": hot_swap,
        "unload, load three of other ranks": lambda: load(RANKS[::-1], 1),
    }
    draw()
    print(f"{'swap':<34} {'diffusers':>9} {'added':>7} {'recordings':>10} {'next image':>10}")
    for name, swap in swaps.items():
        theirs = swap()
        (first, recorded), (steady, recorded_later) = draw(), draw()
        print(
            f"{name:<34} {theirs:>7.2f} s {first - steady:>5.2f} s {recorded:>10} {recorded_later:>10}",
            flush=True,
        )
    made = stretto.explain(pipe.vae).recordings
    print(f"An image of one step spends {steady:.2f} s outside kernels, in diffusers, guards and binding.")
    print(f"The upcast VAE made {made} recordings in {2 * len(swaps) + 1} images.")


def measure_step(model: str, precision: str, rounds: int) -> None:
    preset = PRESETS[model]
    part = next(iter(preset.parts))
    plain = workload.build(model, part, preset.shape, "bfloat16")
    inputs = workload.tensors(model, part, preset.shape, "bfloat16")
    inputs = tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)
    adapted = workload.twin(plain)
    layers = [name for name, layer in adapted.model.named_modules() if is_adaptable(name, layer)]
    adapted.model.add_adapter(peft.LoraConfig(r=32, target_modules=layers, init_lora_weights=False))
    for each in (plain, adapted):
        stretto.compile(each.model, precision=precision)
        each(*inputs)
    times = [[timed(partial(each, *inputs)) for each in (plain, adapted)] for _ in range(rounds)]
    low, middle, high = statistics.quantiles([on / off - 1 for off, on in times], n=4)
    print(f"{model}: a LoRA on {len(layers)} layers adds {middle:.1%} (quartiles {low:.1%} and {high:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["swaps", "step"])
    parser.add_argument("--precision", choices=PRECISIONS, default="exact")
    parser.add_argument("--models", default="klein,sdxl", help="of the step, with commas between them")
    parser.add_argument("--rounds", type=int, default=15, help="of the step")
    args = parser.parse_args()
    models = args.models.split(",")
    if args.rounds < 2 or not PRESETS.keys() >= set(models):
        parser.error(
            f"needs --rounds of 2 or more and --models from {', '.join(PRESETS)}; "
            f"got {args.rounds} and {args.models}"
        )

    diffusers.utils.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        if args.what == "swaps":
            measure_swaps(args.precision)
        else:
            for model in models:
                measure_step(model, args.precision, args.rounds)


if __name__ == "__main__":
    main()
