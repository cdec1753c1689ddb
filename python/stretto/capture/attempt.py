"""One attempt to record a call, which leaves no trace whether or not it succeeds."""

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stretto.capture.edits import Edits
from stretto.capture.generators import undoing_draws
from stretto.capture.importer import Importer
from stretto.capture.ledger import join_scopes
from stretto.capture.outputs import Outputs
from stretto.capture.recorder import Recorder, describe_error
from stretto.capture.recording import Recording
from stretto.capture.signals import Split
from stretto.capture.snapshot import Snapshot
from stretto.capture.strengths import Strengths
from stretto.integrations import diffusers, transformers
from stretto.log import logger


class Refusal(NamedTuple):
    reason: str
    raised: bool = False  # an exception stopped the recording: bad input, or something that fake tensors lack


def record(
    run: Callable[[], Any],
    state: Snapshot,
    arguments: Snapshot,
    scope: str,
    name: str,
    strengths: Strengths | None = None,
) -> Recording | Refusal:
    """A replay takes the leaves of `state`, `arguments` and `strengths`, then the objects of `arguments`."""
    attempt = functools.partial(_attempt, run, state, arguments, strengths or Strengths(), scope, name)
    outcome, draws = undoing_draws(attempt)
    return Refusal(draws) if draws and isinstance(outcome, Recording) else outcome


def _attempt(
    run: Callable[[], Any], state: Snapshot, arguments: Snapshot, strengths: Strengths, scope: str, name: str
) -> Recording | Refusal:
    edits = Edits(arguments.containers)
    try:
        with (
            strengths.standing_in(),
            diffusers.caches_bypassed(state.objects),
            transformers.tracing_announced(),
        ):
            outcome, fakes = _trace(run, state, arguments, strengths, edits, scope, name)
    finally:
        changes = [("it changes the module's Python state", state.undo_changes() or strengths.changed)]
        edits.undo()
        changes.append(("it changes its arguments", arguments.undo_changes()))
    changes.append(("it keeps a tensor for later calls", _evict(fakes)))
    if isinstance(outcome, Refusal):
        return outcome
    return next((Refusal(reason) for reason, happened in changes if happened), outcome)


def _trace(
    run: Callable[[], Any],
    state: Snapshot,
    arguments: Snapshot,
    strengths: Strengths,
    edits: Edits,
    scope: str,
    name: str,
) -> tuple[Recording | Refusal, list[weakref.ref[torch.Tensor]]]:
    importer = Importer(
        state.leaves + arguments.leaves + strengths.leaves,
        [*state.leaf_names, *arguments.leaf_names, *["a strength"] * len(strengths.leaves)],
        len(state.leaves),
    )
    recorder = Recorder(
        importer, scope, {key: join_scopes(scope, path) for key, path in state.scopes.items()}
    )
    outcome: Recording | Refusal
    try:
        with recorder.active():
            result = run()
        outputs = Outputs(result, edits.made(), importer, state, arguments)
        importer.g.verify()
        outcome = Recording(importer.g, outputs, name)
    except Split as split:
        outcome = Refusal(str(split))
    except MemoryError:
        raise  # which says nothing of the module, so must not be remembered as a refusal
    except Exception as error:
        logger.debug("recording %s raised %s", name, describe_error(error))
        outcome = Refusal(f"recording raised {describe_error(error)}", raised=True)
    if recorder.split:
        outcome = Refusal(recorder.split)
    elif recorder.failure:
        outcome = Refusal(f"while recording, {recorder.failure}", raised=True)
    return outcome, importer.release()


def _evict(fakes: Sequence[weakref.ref[torch.Tensor]]) -> bool:
    """Tells whether a fake tensor outlives the recording, and empties the `lru_cache`s that hold one."""
    for generation in range(3):
        if not any(fake() is not None for fake in fakes):
            return False
        gc.collect(generation)
    survivors = {id(fake()) for fake in fakes if fake() is not None}
    if survivors:
        for cache in gc.get_objects():
            if type(cache) is functools._lru_cache_wrapper and _holds(cache, survivors):
                cache.cache_clear()
    return bool(survivors)


def _holds(cache: object, ids: set[int]) -> bool:
    level = [cache]
    for _ in range(4):  # the cache's dict, an entry, and two levels of containers in it
        level = gc.get_referents(*level)
        if any(id(item) in ids for item in level):
            return True
        level = [item for item in level if type(item) in (dict, list, tuple)]
    return False
