"""Runs a graph of Dynamo's node by node, for the recorder."""

import re
from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.utils._python_dispatch import _disable_current_modes

from stretto.capture.exceptions import GraphBreak
from stretto.capture.trace import thread_state

_EXITS = {_enter_autocast: _exit_autocast, _enter_inference_mode: _exit_inference_mode}
_SIZE_CHECKS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)
_NOT_NAMES = ("getattr", "_modules", "_parameters", "_buffers")


def find_obstacle(graph: fx.Graph) -> str | None:
    """Why no call of this graph can be recorded."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return f"it uses the higher-order operator {node.target.name()}"
        if node.op == "call_module":
            return f"Dynamo did not trace into {node.target}"
        # A replay would not make the change. Grad mode is the one that the backend repeats.
        name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
        if name.lstrip("_").startswith("set_") and node.target is not torch._C._set_grad_enabled:
            return f"it changes a setting of PyTorch, with {name}"
    return None


def dotted(source: str) -> str:
    """Turns `L['self']._modules['a'].b` into `self.a.b`."""
    return ".".join(word for word in re.findall(r"\w+", source)[1:] if word not in _NOT_NAMES)


class Interpreter(fx.Interpreter):
    """Leaves PyTorch's modes as it found them, however the run ends."""

    def __init__(self, module: fx.GraphModule, unwrapped: Container[fx.Node]) -> None:
        """The inputs in `unwrapped` are given as what their `item()` stands for."""
        super().__init__(module)
        self.extra_traceback = False
        self._unwrapped = unwrapped
        self._regions: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any) -> tuple[Any, bool]:
        """Returns the graph's results, and whether it leaves gradients enabled."""
        with (
            thread_state.entered(passes_through=True) as self._frame,
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            try:
                results = self.run(*args)
                if self._regions:
                    raise GraphBreak("it ends inside an autocast or inference_mode region that it began")
                return results, torch.is_grad_enabled()
            finally:
                for leave, region in reversed(self._regions):
                    leave(region)

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "call_method" and node.args[0] in self._unwrapped:
            return self.env[node.args[0]]  # type: ignore[index]
        if node.target in _SIZE_CHECKS:
            with _disable_current_modes():  # on numbers that the recording guards, so once is enough
                return super().run_node(node)
        modules = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
        self._frame.scope = dotted(modules[-1]).partition(".")[2] if modules else ""
        if node.target in _EXITS.values():
            if not self._regions:
                raise GraphBreak("it leaves an autocast or inference_mode region that it did not begin")
            self._regions.pop()
        result = super().run_node(node)
        if node.target in _EXITS:
            self._regions.append((_EXITS[node.target], result))  # type: ignore[index]
        return result
