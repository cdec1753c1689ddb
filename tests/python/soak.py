"""A program: mixed calls of one compiled pipeline from four threads, under Ctrl-C and a cap on memory.

It takes the number of calls, fails at the first fault, and prints what it did as JSON.
"""

import copy
import ctypes
import faulthandler
import gc
import json
import random
import resource
import signal
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import torch

import families
import loras
import stretto
from stretto import _core
from stretto.capture import cache
from stretto.capture.replay.recording import Recording
from stretto.capture.trace import thread_state
from stretto.capture.trace.fakes import Fake
from stretto.capture.wrapper import CompiledForward
from support import assert_thread_is_clean, relative_error
from twins import TOLERANCE

THREADS = 4
ROUNDS = 2
HEADROOM = 640 << 20  # of address space
KEPT_RECORDINGS = 3  # fewer than each model has shapes
SIZES = [(64, 64), (64, 64), (64, 96)]


def pipeline(pipe, draw):
    height, width = draw.choice(SIZES)
    return families.run(
        "sd15",
        pipe,
        prompt=draw.choice(["a red fox", "snow", ""]),
        height=height,
        width=width,
        guidance_scale=draw.choice([1.0, draw.uniform(2, 8)]),
        num_images_per_prompt=draw.choice([1, 1, 1, 2]),
        num_inference_steps=draw.randint(1, 2),
        generator=generator(draw),
    )


def unet(pipe, draw, context_width=32):
    x = latents(draw)
    context = torch.randn(len(x), 77, context_width, generator=generator(draw))
    return pipe.unet(x, torch.tensor(draw.randrange(1000)), context).sample


def decoder(pipe, draw):
    return pipe.vae.decode(latents(draw)).sample


def encoder(pipe, draw):
    pixels = torch.rand(1, 3, *draw.choice(SIZES), generator=generator(draw))
    return pipe.vae.encode(pixels).latent_dist.mean


def text_encoder(pipe, draw, first_token=0):
    tokens = torch.randint(500, (draw.randint(1, 3), draw.choice([9, 77])), generator=generator(draw))
    return pipe.text_encoder(first_token + tokens)[0]


def too_big(pipe, draw):
    """A few GiB of arena for a small result, or a result of 768 MiB."""
    if draw.random() < 0.5:
        return pipe.vae.encode(torch.zeros(1).expand(1, 3, 4096, 4096))
    return pipe.vae.decode(torch.zeros(1).expand(1, 4, 1024, 1024))


def explain(pipe, draw):
    assert "native" in str(stretto.explain(pipe))


# name -> (the call, how often it comes, what it must raise)
KINDS = {
    "pipeline": (pipeline, 4, None),
    "unet": (unet, 5, None),
    "decoder": (decoder, 3, None),
    "encoder": (encoder, 1, None),
    "text encoder": (text_encoder, 3, None),
    "explain": (explain, 1, None),
    "bad shape": (partial(unet, context_width=31), 1, RuntimeError),
    "bad token": (partial(text_encoder, first_token=1000), 1, IndexError),
    "too big": (too_big, 1, MemoryError),
}


def generator(draw):
    return torch.Generator().manual_seed(draw.getrandbits(32))


def latents(draw):
    height, width = draw.choice(SIZES)
    return torch.randn(draw.randint(1, 2), 4, height // 8, width // 8, generator=generator(draw))


def build():
    pipe = families.build("sd15")
    loras.load("style", 1)(pipe)  # whose strengths a recording replaces for a moment
    return pipe


def for_one_thread(pipe):
    """Schedulers and tokenizers keep state during a call."""
    own = {name: copy.deepcopy(getattr(pipe, name)) for name in ("scheduler", "tokenizer")}
    twin = type(pipe)(**pipe.components | own, requires_safety_checker=False)
    twin.set_progress_bar_config(disable=True)
    return twin


@torch.no_grad()
def perform(pipe, kind, seed):
    call, _, error = KINDS[kind]
    expected = error or ()
    try:
        result = call(pipe, random.Random(seed))
    except expected as raised:
        return type(raised)
    assert error is None, f"{kind} {seed} raised nothing"
    return result


def check(pipe, kind, seed, expected):
    result = perform(pipe, kind, seed)
    if torch.is_tensor(expected):
        error = relative_error(result, expected)
        assert error < TOLERANCE, f"{kind} {seed} is off by {error}"
    else:
        assert result is expected, f"{kind} {seed} gave {result}, not {expected}"


def work(pipe, calls, check=check):
    done = Counter()
    for call in calls:
        check(pipe, *call)
        assert_thread_is_clean()
        done[call[0]] += 1
    return done


class Interrupter:
    """Sends SIGINT to the main thread at random moments, and repeats each call that this stops."""

    def __init__(self):
        self.counts = Counter()
        self._draw = random.Random(0)
        signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number, frame):
        """Spares the code outside compiled calls, where tqdm, for one, could be left holding a lock."""
        if any(each.f_code is CompiledForward.__call__.__code__ for each, _ in traceback.walk_stack(frame)):
            self.counts["interrupted recordings" if thread_state.recorder() else "other interrupts"] += 1
            raise KeyboardInterrupt

    def check(self, pipe, *call):
        delay = 10 ** self._draw.uniform(-3.5, -0.5)
        timer = threading.Timer(delay, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        timer.start()
        try:
            check(pipe, *call)
            return
        except KeyboardInterrupt:
            assert_thread_is_clean()
        finally:
            timer.cancel()
            timer.join()
        self.check(pipe, *call) if self._draw.random() < 0.5 else check(pipe, *call)


def alive(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def heap_bytes():
    """What malloc has handed out and not had back, which is exact where the resident size is not."""

    class Statistics(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Statistics
    statistics = read()
    return statistics.field4 + statistics.field7  # hblkhd and uordblks


def soak_once(pipe, pipes, calls, interrupter):
    """From compiling to restoring."""
    stretto.compile(pipe)
    with ThreadPoolExecutor(THREADS - 1) as pool:
        others = [pool.submit(work, pipes[i], calls[i::THREADS]) for i in range(1, THREADS)]
        done = work(pipes[0], calls[::THREADS], interrupter.check)
        done = sum((each.result() for each in others), done)
    report = stretto.explain(pipe)
    assert report.fallbacks == []
    done["evictions"] = report.recordings - alive(Recording)
    del report
    stretto.restore(pipe)
    assert (alive(Recording), alive(Fake), _core.arena_bytes_held()) == (0, 0, 0)
    assert gc.isenabled() and not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    return done


def main(count):
    faulthandler.enable()
    torch.set_num_threads(2)
    cache.MAX_RECORDINGS = KEPT_RECORDINGS
    eager, pipe = build(), build()
    deck = [kind for kind, (_, times, _) in KINDS.items() for _ in range(times)]
    kinds = (deck * count)[:count]
    random.Random(0).shuffle(kinds)
    unlike_eager = {"explain": None, "too big": MemoryError}
    calls = [
        (kind, seed, unlike_eager[kind] if kind in unlike_eager else perform(eager, kind, seed))
        for seed, kind in enumerate(kinds)
    ]
    pipes = [for_one_thread(pipe) for _ in range(THREADS)]

    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + HEADROOM,) * 2)
    interrupter, done, held = Interrupter(), Counter(), []
    for first in range(ROUNDS):
        done += soak_once(pipe, pipes, calls[first::ROUNDS], interrupter)
        held.append({"bytes": heap_bytes(), "objects": sys.getallocatedblocks(), "files": process.num_fds()})
    while len(interrupter.counts) < 2:  # by chance, a short run may have had only one kind
        soak_once(pipe, pipes, calls[: 2 * THREADS], interrupter)
    growth = {name: held[-1][name] - held[0][name] for name in held[0]}
    print(json.dumps({"done": done + interrupter.counts, "growth": growth}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
