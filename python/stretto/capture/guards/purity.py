"""Which code may run inside a recording. Whatever is not listed here has to run on every call.

Python code outside the standard library needs no entry: what it reads is guarded, and what it calls is judged
in turn. The lists are for code that cannot be followed in that way.
"""

import enum
import functools
import re
import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch


class Trust(enum.Enum):
    GUARDED = enum.auto()  # what it reads is guarded, and what it calls is judged
    PURE = enum.auto()  # it has no state that matters, but what it calls is judged
    PLUMBING = enum.auto()  # only the Python that it calls is judged
    IGNORED = enum.auto()  # nothing below it bears on the result
    IMPURE = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STANDARD = sys.stdlib_module_names - {"__main__", "test"}
# These are too large to follow by name before a call, so only the parts of them that run are guarded.
_LIBRARIES = _STANDARD | _words("torch numpy diffusers transformers peft accelerate einops torchvision timm")
# Hugging Face's `kernels` decorates transformers' layers. Its bare name could be a user's file.
_LIBRARY_PARTS = ("stretto.attention.", "stretto.quantized.", "kernels._internals.")

# By module or package. The longest match counts.
_TRUST = {
    name: trust
    for trust, names in {
        Trust.PURE: """
            _collections_abc _weakrefset abc bisect collections contextlib copy copyreg dataclasses enum
            fractions functools heapq json numbers operator statistics string textwrap types weakref
        """,
        Trust.PLUMBING: """
            stretto.attention stretto.base.interrupts stretto.capture.trace.recorder
            stretto.capture.trace.repeats stretto.capture.wrapper stretto.capture.module_hooks
            torch._compile torch._dynamo torch._ops torch._library torch.library torch.overrides
            torch.utils._device torch.utils._python_dispatch torch.utils._pytree
        """,
        Trust.IGNORED: """
            _frozen_importlib _frozen_importlib_external _py_warnings annotationlib importlib inspect logging
            re traceback typing typing_extensions warnings packaging
            stretto.capture stretto.base stretto.integrations stretto.platforms
            diffusers.utils.deprecation_utils diffusers.utils.import_utils diffusers.utils.logging
            transformers.utils.import_utils transformers.utils.logging
            torch._dynamo.convert_frame torch._subclasses torch.jit._builtins torch.utils.hooks
        """,
        # Their first use registers operators, which must not be stopped half way.
        Trust.IMPURE: "torch._functorch.vmap torch._functorch.predispatch",
    }.items()
    for name in names.split()
}

# Modules, and the homes of classes, whose C code depends on its arguments alone.
_PURE_NATIVE = _words(
    """
    builtins math cmath operator _operator itertools functools _functools collections _collections types
    typing _typing abc _abc re _sre _bisect _heapq _json _struct unicodedata decimal weakref _weakref
    _warnings _contextvars _thread numpy
    """
)
_IMPURE_NAMES = _words(
    """
    print input open breakpoint eval exec globals get_ident get_native_id start_new_thread
    fromfile tofile dump is_inference
    """
)
_PURE_IN_SYS = _words("exc_info exception intern getrecursionlimit _getframe _getframemodulename")
_OPERATOR_MODULES = _words("torch._C._nn torch._C._fft torch._C._linalg torch._C._special torch._C._nested")
_TORCH_VALUES = (torch.Tensor, torch.Size, torch.device, torch.dtype, torch.autograd.Function)
# Those that set a mode do so for a `with` block, and the recorder checks that the block has ended.
_PURE_IN_TORCH = _words(
    """
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _log_api_usage_once
    is_grad_enabled _set_grad_enabled is_autocast_enabled set_autocast_enabled get_autocast_dtype
    set_autocast_dtype is_autocast_cache_enabled set_autocast_cache_enabled autocast_increment_nesting
    autocast_decrement_nesting clear_autocast_cache _is_autocast_available _is_any_autocast_enabled
    get_default_dtype _get_tracing_state _is_tracing _are_functorch_transforms_active unwrap_if_dead
    _len_torch_function_stack _get_function_stack_at _len_torch_dispatch_stack _get_dispatch_stack_at
    _get_dispatch_mode _get_privateuse1_backend_name _parse_to _infer_size is_functorch_wrapped_tensor
    _get_accelerator _accelerator_getAccelerator _cuda_getDeviceCount _cuda_isCurrentStreamCapturing
    _set_sdp_use_flash _set_sdp_use_mem_efficient _set_sdp_use_math _set_sdp_use_cudnn
    _set_sdp_use_overrideable _set_sdp_priority_order __enter__ __exit__
    """
)
_GETTER = re.compile(r"(^|_)(get|is)_")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def is_library(module_name: object) -> bool:
    if not isinstance(module_name, str):
        return False
    return module_name.partition(".")[0] in _LIBRARIES or f"{module_name}.".startswith(_LIBRARY_PARTS)


@functools.lru_cache(maxsize=1024)
def trust_in(module_name: str) -> Trust:
    """Of the Python code in a module."""
    name = module_name
    while name and name not in _TRUST:
        name = name.rpartition(".")[0]
    if name:
        return _TRUST[name]
    return Trust.IMPURE if module_name.partition(".")[0] in _STANDARD else Trust.GUARDED


def is_setting(function: Any) -> bool:
    """Whether it reads one of PyTorch's global settings, which a guard can read as well."""
    name = function.__name__
    if _home(function).partition(".")[0] != "torch" or not _is_plain_function(function):
        return False
    if not _GETTER.search(name) or name == "is_inference_mode_enabled":
        return False  # a recording runs in inference mode, whatever its caller does
    try:
        return bool(function() == function())
    except (TypeError, RuntimeError):  # it takes arguments
        return False


def is_pure(function: Any) -> bool:
    """Of a built-in function or method: whether it touches only its arguments and its own object."""
    name, home = function.__name__, _home(function)
    if name in _IMPURE_NAMES:
        return False
    if home.partition(".")[0] != "torch":
        return _is_pure_home(home) or (home == "sys" and name in _PURE_IN_SYS)
    if not _is_plain_function(function):
        return issubclass(_class_of(function), _TORCH_VALUES) or name in ("__enter__", "__exit__")
    is_operator = home in _OPERATOR_MODULES or getattr(torch._C._VariableFunctions, name, None) is function
    return is_operator or name in _PURE_IN_TORCH


def describe(function: Any) -> str:
    if _is_plain_function(function):
        return f"{_home(function)}.{function.__name__}".removeprefix("builtins.")
    return f"{_class_of(function).__name__}.{function.__name__}"


def is_fixed(kind: type) -> bool:
    """Whether Python code is unable to patch the class."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE)


@functools.lru_cache(maxsize=1024)
def hides_state(kind: type) -> bool:
    """Whether part of the class is C code that is not known. Calls to such objects are not reported."""
    homes = [str(getattr(base, "__module__", "")) for base in kind.__mro__]
    if any(home.startswith("torch") and not home.startswith(("torch.nn", "torchao")) for home in homes):
        return False
    if hasattr(kind, "__members__"):  # an enumeration of pybind11's
        return False
    return any(
        (is_fixed(base) or isinstance(vars(base).get("__new__"), BuiltinFunctionType))
        and not _is_pure_home(home)
        and home != "datetime"
        for base, home in zip(kind.__mro__, homes, strict=True)
    )


def _is_pure_home(home: str) -> bool:
    return home.partition(".")[0] in _PURE_NATIVE and not home.startswith("numpy.random")


def _is_plain_function(function: Any) -> bool:
    owner = function.__self__
    # pybind11 passes a record of its own as `self`.
    is_record = "pybind11" in type(owner).__name__ or type(owner).__name__ == "PyCapsule"
    return owner is None or isinstance(owner, ModuleType) or is_record


def _class_of(method: Any) -> type:
    owner = method.__self__
    return owner if isinstance(owner, type) else type(owner)


def _home(function: Any) -> str:
    if _is_plain_function(function):
        return function.__module__ or "builtins"
    kinds = (*_class_of(function).__mro__, *type(function.__self__).__mro__)
    name = function.__name__
    # A subclass's own method of that name may have called it through `super`.
    definers = (
        kind
        for kind in kinds
        if name in vars(kind) and (is_fixed(kind) or getattr(vars(kind)[name], "__objclass__", None) is kind)
    )
    return str(next(definers, _class_of(function)).__module__)
