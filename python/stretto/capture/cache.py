"""Decides, for one module, which calls are recorded."""

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from stretto import _core
from stretto.base.lru import LRU
from stretto.capture.attempt import Attempt, Refusal
from stretto.capture.guards import keys
from stretto.capture.guards.environment import Environment, Footprint
from stretto.capture.guards.scales import Question, Scales
from stretto.capture.guards.snapshot import Snapshot
from stretto.capture.lowering.aliases import Geometry
from stretto.capture.replay.recording import Recording
from stretto.capture.trace import thread_state

MAX_RECORDINGS = 32
# A counter or a varying float would cost a recording on every call. After this many for the same tensors, new
# Python values have to come back a few times before they are recorded.
MAX_VARIANTS = 8
REPEATS = 3
# Each LoRA that is loaded or chosen gives a module another module signature, and most never come back.
MAX_SIGNATURES = 4
SAMPLED_BYTES = 512


class Conditions(NamedTuple):
    """What one attempt turned out to depend on, beyond its key."""

    questions: tuple[Question, ...]
    footprint: Footprint


class CallInputs(NamedTuple):
    """The parts of a call that say whether it meets some conditions."""

    state: Snapshot
    arguments: Snapshot
    scales: Scales

    def answer(self, conditions: Conditions) -> Hashable:
        questions, footprint = conditions
        environment = self.state.environments.get(footprint)
        if environment is None or not environment.watch.unchanged():
            environment = thread_state.exclusively(self._walk, footprint)
        leaves = self.state.leaves + self.arguments.leaves if footprint.asked_for_gradients else ()
        return (
            conditions,
            environment.values(),
            tuple(question.answer(self.scales.values) for question in questions),
            tuple(getattr(leaf, "requires_grad", None) for leaf in leaves),
        )

    def _walk(self, footprint: Footprint) -> Environment:
        known = self.state.environments
        if len(known) >= MAX_RECORDINGS:
            known.clear()
        environment = known[footprint] = Environment.of(footprint, self.state)
        return environment


class Cache:
    """For one module signature: a set of layers and adapters, with weights of given shapes and types."""

    def __init__(self) -> None:
        self.outcomes: LRU[Recording | Refusal] = LRU(MAX_RECORDINGS)
        self.kept = _core.KeptWeights()  # under freeze=True; shared by all the recordings
        self._conditions: LRU[list[Conditions]] = LRU(MAX_RECORDINGS)
        self._variants: LRU[set[int]] = LRU(MAX_RECORDINGS)
        self._sightings: LRU[int] = LRU(MAX_VARIANTS)

    def converted(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """The weights among the module's `leaves` of which a copy is kept. A key begins with a position."""
        positions = (key.partition(" ")[0] for key in self.kept.keys)
        return [leaves[int(position)] for position in positions if position.isdigit()]

    def find(self, key: Hashable, given: CallInputs) -> Recording | Refusal | None:
        for conditions in self._conditions.get(key) or ():
            if outcome := self.outcomes.get((key, given.answer(conditions))):
                return outcome
        return None

    def store(self, key: Hashable, given: CallInputs, attempt: Attempt) -> None:
        """The given scales have just been through the attempt."""
        conditions = Conditions(tuple(given.scales.questions), attempt.footprint)
        others = [each for each in self._conditions.get(key) or () if each != conditions]
        self._conditions.put(key, [conditions, *others][:MAX_RECORDINGS])
        self.outcomes.put((key, given.answer(conditions)), attempt.outcome)

    def replace(self, key: Hashable, given: CallInputs, refusal: Refusal) -> None:
        """Of the recording that `find` gives."""
        for conditions in self._conditions.get(key) or ():
            if self.outcomes.get(place := (key, given.answer(conditions))):
                self.outcomes.put(place, refusal)

    def answers(self, key: Hashable, given: CallInputs) -> Hashable:
        """How this call differs from others with its key, as far as earlier recordings have cared."""
        return tuple(map(given.answer, self._conditions.get(key) or ()))

    def admit(self, tensors: Hashable, values: Hashable) -> bool:
        """Whether a call that has no outcome yet should be recorded."""
        variants = self._variants.get(tensors) or set()
        self._variants.put(tensors, variants)
        if len(variants) < MAX_VARIANTS or hash(values) in variants:
            variants.add(hash(values))
            return True
        sightings = (self._sightings.get(hash((tensors, values))) or 0) + 1
        self._sightings.put(hash((tensors, values)), sightings)
        return sightings >= REPEATS


def sample_weights(leaves: Sequence[Any]) -> int:
    """A hash of the start of each matrix: often all that shows that a LoRA was fused or swapped."""
    matrices = (
        t
        for t in leaves
        if isinstance(t, torch.Tensor) and t.is_cpu and not keys.why_unsupported(t) and t.dim() > 1
    )
    return hash(tuple(ctypes.string_at(t.data_ptr(), min(_extent(t), SAMPLED_BYTES)) for t in matrices))


def _extent(tensor: torch.Tensor) -> int:
    return (
        tensor.nbytes
        if tensor.is_contiguous()
        else Geometry(tensor.shape, tensor.stride(), 0).end * tensor.itemsize
    )
