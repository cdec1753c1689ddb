"""Tokens a second and peak memory of a seeded mixture-of-experts model, beside plain transformers.

python benchmarks/moe.py model --dtype float32
python benchmarks/moe.py experts --dtype float32

model: Qwen3-30B-A3B's layers, but fewer of them, with fewer experts and words. Every engine gets the same
prompts and the same cores: one process takes them as a batch, and several share them out.
experts: eight of its experts at a time, by the number of tokens for each, in turns with transformers.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import stretto.ep
from stretto import _core
from stretto.bench import memory

WORDS = 8192


def configure(args: argparse.Namespace) -> Qwen3MoeConfig:
    return Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=2048,
        head_dim=128,
        moe_intermediate_size=768,
        num_hidden_layers=args.layers,
        num_experts=args.experts,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )


def save_model(args: argparse.Namespace, folder: str) -> None:
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(configure(args)).to(getattr(torch, args.dtype))
    torch.manual_seed(0)
    pool = torch.randn(2**25)  # drawing every weight would take longer than the benchmark
    with torch.no_grad():
        for name, parameter in model.to_empty(device="cpu").named_parameters():
            for matrix in parameter if parameter.ndim == 3 else [parameter]:
                start = int(torch.randint(len(pool) - matrix.numel(), ()))
                deviation = 1 if "embed" in name else matrix.shape[-1] ** -0.5
                matrix.copy_(pool[start : start + matrix.numel()].view_as(matrix) * deviation)
            if parameter.ndim == 1:
                parameter.fill_(1)
    model.save_pretrained(folder, max_shard_size="500MB")


def measure(
    args: argparse.Namespace, folder: str, scratch: str, engine: str, rank: int, ranks: int
) -> dict[str, Any]:
    torch.set_num_threads(max(1, args.threads // ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{scratch}/{engine}{ranks}", rank=rank, world_size=ranks)
    memory.reset_peak()
    before = memory.peak_bytes() or 0
    if engine == "stretto":
        model = stretto.ep.from_pretrained(folder)
    else:
        model = Qwen3MoeForCausalLM.from_pretrained(folder, experts_implementation=engine)
    seed = torch.Generator().manual_seed(1)
    prompts = torch.randint(WORDS, (args.prompts, args.prompt_tokens), generator=seed).chunk(ranks)[rank]

    loading = (memory.peak_bytes() or 0) - before
    memory.reset_peak()
    prefills, steps = [], []
    for _ in range(args.repeats):
        dist.barrier()
        times = [time.perf_counter()]

        def tick(*_: Any, times: list[float] = times) -> bool:
            times.append(time.perf_counter())
            return False

        tokens = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=args.new_tokens,
            stopping_criteria=[tick],
        )
        prefills.append(times[1] - times[0])
        steps.append((times[-1] - times[1]) / (len(times) - 2))
    peak = (memory.peak_bytes() or 0) - before
    dist.destroy_process_group()
    new = tokens[:, args.prompt_tokens :].tolist()
    return {"prefill": min(prefills), "step": min(steps), "loading": loading, "peak": peak, "tokens": new}


def in_processes(function: Any, calls: list[tuple[Any, ...]]) -> list[Any]:
    """Forked from this one, which has started no threads."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("fork")) as pool:
        return [each.result() for each in [pool.submit(function, *call) for call in calls]]


def compare_models(args: argparse.Namespace) -> None:
    print("| experts | processes | prompt tokens/s | new tokens/s | GB loading | GB running | same tokens |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.join(args.folder or scratch, f"{args.layers}x{args.experts}-{args.dtype}")
        if not os.path.exists(folder):
            in_processes(save_model, [(args, folder)])
        first = None
        engines = [(each, 1) for each in args.against] + [("stretto", n) for n in sorted({1, args.ranks})]
        for engine, ranks in engines:
            calls = [(args, folder, scratch, engine, rank, ranks) for rank in range(ranks)]
            results = in_processes(measure, calls)
            keys = ("prefill", "step", "loading", "peak")
            prefill, step, loading, peak = (max(each[key] for each in results) for key in keys)
            tokens = torch.tensor([row for each in results for row in each["tokens"]])
            first = tokens if first is None else first
            print(
                f"| {engine} | {ranks} | {args.prompts * args.prompt_tokens / prefill:.0f} "
                f"| {args.prompts / step:.1f} | {loading / 1e9:.2f} | {peak / 1e9:.2f} "
                f"| {int((tokens == first).sum())} of {tokens.numel()} |",
                flush=True,
            )


@torch.no_grad()
def compare_experts(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    config, dtype = configure(args), getattr(torch, args.dtype)
    experts = Qwen3MoeExperts(config).to(dtype)
    for parameter in experts.parameters():
        parameter[:] = torch.randn(parameter.shape[1:]) / 40
    size = 8 * sum(each[0].numel() for each in experts.parameters())
    print(f"The cores' peak is {_core.measure_fma_peak(args.threads):.0f} GFLOP/s.")
    print("| tokens for each expert | ms | GB/s of weights | GFLOP/s | against transformers |")
    print("|--:|--:|--:|--:|--:|")
    turn = 0
    for tokens in (1, 4, 16, 64, 256):
        x, weights = torch.randn(tokens, config.hidden_size).to(dtype), torch.rand(tokens, 8).to(dtype)
        best = dict.fromkeys([*args.against, "stretto"], float("inf"))
        for engine in list(best) * args.repeats * max(1, 4 // tokens):
            turn += 8  # other experts each time, so that the weights come from memory
            chosen = (torch.arange(turn, turn + 8) % args.experts).repeat(tokens, 1)
            start = time.perf_counter()
            if engine == "stretto":
                stretto.ep.run_experts(x, chosen, weights, experts.gate_up_proj, experts.down_proj)
            else:
                config._experts_implementation = engine
                experts(x, chosen, weights)
            best[engine] = min(best[engine], time.perf_counter() - start)
        ours = best.pop("stretto")
        print(
            f"| {tokens} | {ours * 1e3:.1f} | {size * dtype.itemsize / ours / 1e9:.1f} "
            f"| {2 * tokens * size / ours / 1e9:.0f} | {min(best.values()) / ours:.1f}x |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["model", "experts"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="float32")
    sizes = {"ranks": 2, "layers": 4, "experts": 32, "prompts": 2, "prompt-tokens": 128, "new-tokens": 17}
    for name, default in {**sizes, "repeats": 2, "threads": torch.get_num_threads()}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--against", nargs="+", default=["grouped_mm", "eager"], help="transformers' experts")
    parser.add_argument("--folder", help="keeps the checkpoint for later runs with the same sizes")
    args = parser.parse_args()
    if args.prompts % args.ranks or args.new_tokens < 2:
        parser.error("--ranks must divide --prompts, and --new-tokens must be at least 2")
    transformers.logging.disable_progress_bar()
    (compare_models if args.what == "model" else compare_experts)(args)


if __name__ == "__main__":
    main()
