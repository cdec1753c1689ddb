"""The function that Dynamo calls with each graph, and what it gets back."""

import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from stretto.base import log
from stretto.base.errors import FallbackError
from stretto.base.stats import Stats
from stretto.base.work import Work
from stretto.capture.cache import MAX_RECORDINGS
from stretto.capture.functions import CompiledFunction, Declined
from stretto.capture.guards import keys
from stretto.capture.lowering.builder import as_tensors
from stretto.capture.replay.options import Options
from stretto.capture.trace import thread_state
from stretto.dynamo import mutation, numbers, reports
from stretto.dynamo.interpreter import Interpreter, dotted, find_obstacle

# No "freeze": all instances of a class share a graph, and would share the weights kept for it.
_OPTIONS = ("precision", "strict")
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_GRADIENTS = "gradients are needed; call it under torch.no_grad() to run it compiled"


def stretto(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
    name: str | None = None,
) -> "CompiledGraph":
    """`mode` and `name` are for Inductor, and are accepted so that only `backend` has to change.

    A mode without CUDA graphs means that here too.
    """
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict; got {type(options).__name__}")
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise ValueError(f"options may hold {' and '.join(map(repr, _OPTIONS))}; got {unknown[0]!r}")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}; got {mode!r}")
    log.configure_from_environment()
    return CompiledGraph(module, Options(**options, graphs=not mode.endswith("no-cudagraphs")))


class _Version(NamedTuple):
    function: CompiledFunction
    written: tuple[int, ...] | None  # the inputs that it writes to, sought only once a recording is refused


class CompiledGraph:
    """Dynamo guards the Python state. Shapes that it left symbolic get a recording each."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module = module
        self._options = options
        self._obstacle = find_obstacle(module.graph)
        self._break = _describe_break(module)
        self._unowned = Stats("graph")
        examples = as_tensors([node.meta.get("example_value") for node in module.graph.nodes])
        self._differentiable = any(example.grad_fn is not None for example in examples)

        (results,) = module.graph.output_node().args
        self._detached = [not getattr(numbers.example_of(each), "requires_grad", False) for each in results]  # type: ignore[union-attr]

        inputs = module.graph.find_nodes(op="placeholder")
        self._wrapped = {i: node for i, node in enumerate(inputs) if numbers.is_wrapped(node)}
        self._operands = [i for i, node in enumerate(inputs) if numbers.is_operand(node)]
        self._weights = [
            i for i, node in enumerate(inputs) if isinstance(numbers.example_of(node), nn.Parameter)
        ]
        attributes = sorted({node.target for node in module.graph.find_nodes(op="get_attr")})
        self._constants = as_tensors([operator.attrgetter(each)(module) for each in attributes])
        self._names = [*map(_name_of, inputs), *["a constant"] * len(self._constants)]
        self._version = self._compile(None)

    def __call__(self, *args: Any) -> Any:
        if thread_state.passing_through():
            return self._module.forward(*args)
        stats = reports.current(self._unowned)
        if self._differentiable and torch.is_grad_enabled():
            return self._run_in_pytorch(args, _GRADIENTS, stats)
        if self._break:
            self._forbid_if_strict(self._break, stats)
            stats.add_call(
                [Work("graph break", "", "", False, self._break, 0, 0, 0)], [0.0], time.perf_counter()
            )
        try:
            return self._replay(args, stats)
        except Declined as declined:
            reason = str(declined)
        self._forbid_if_strict(reason, stats)
        return self._run_in_pytorch(args, reason, stats)

    def _compile(self, written: tuple[int, ...] | None) -> _Version:
        module, unwrapped = self._module, set(self._wrapped.values())
        count = len(self._names) - len(self._constants)

        def run(*args: Any) -> Any:
            inputs = mutation.copy_written(args[:count], written or ())
            return *Interpreter(module, unwrapped)(*inputs), [inputs[i] for i in written or ()]

        return _Version(CompiledFunction(run, self._names, self._weights, MAX_RECORDINGS), written)

    def _replay(self, args: Sequence[Any], stats: Stats) -> Any:
        if self._obstacle:
            raise Declined(self._obstacle)
        inputs = list(args)
        for i in self._wrapped:
            inputs[i] = args[i].item()
        for i in self._operands:
            inputs[i] = torch.scalar_tensor(float(inputs[i]), dtype=torch.float64, device="cpu").float()
        function, written = self._version
        if (
            written
            and not keys.find_unsupported(args, self._names[: len(args)])
            and mutation.shares_memory(args, written)
        ):
            raise Declined("it writes to an argument that shares memory with another")
        try:
            results, grad_enabled, copies = function.replay(inputs + self._constants, self._options, stats)
        except Declined:
            if written is not None or not self._find_writes(inputs):
                raise
            return self._replay(args, stats)
        if written:
            results = mutation.write_back(results, [args[i] for i in written], copies)
        torch.set_grad_enabled(grad_enabled)
        return tuple(
            each.detach() if detached and getattr(each, "requires_grad", False) else each
            for each, detached in zip(results, self._detached, strict=True)
        )

    def _find_writes(self, inputs: Sequence[Any]) -> bool:
        if thread_state.find_observer() or keys.find_unsupported(inputs, self._names[: len(inputs)]):
            return False
        written = mutation.find_written(Interpreter(self._module, set(self._wrapped.values())), inputs)
        self._version = self._compile(written) if written else self._version._replace(written=())
        return bool(written)

    def _forbid_if_strict(self, reason: str, stats: Stats) -> None:
        if self._options.strict:
            raise FallbackError(f"strict=True, but PyTorch would run part of {stats.component}: {reason}")

    def _run_in_pytorch(self, args: Sequence[Any], reason: str, stats: Stats) -> Any:
        work = Work("graph", "Python forward", "", False, reason, 0, 0, 0)
        return self._version.function.run_in_pytorch(lambda: self._module.forward(*args), args, work, stats)


def _name_of(placeholder: fx.Node) -> str:
    source = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", None)
    source = source() if callable(source) else source
    return (source and dotted(source).removeprefix("self.")) or placeholder.name


def _describe_break(module: fx.GraphModule) -> str | None:
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    place = f" at {cause.user_stack[-1].filename}:{cause.user_stack[-1].lineno}" if cause.user_stack else ""
    return f"Dynamo ends a graph{place}: {str(cause.reason).strip().splitlines()[0]}"
