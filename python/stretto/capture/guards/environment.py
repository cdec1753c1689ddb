"""What a recording has read outside the module and its arguments: globals, classes, functions and settings.

A `Snapshot` of the module is taken before the call, so it can follow only the user's own code. Libraries are
too large for that. Here the functions that really ran say where to look.
"""

import builtins
import contextvars
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from importlib.util import resolve_name
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from stretto.capture.guards import code, keys, purity
from stretto.capture.guards.keys import Identity, Key
from stretto.capture.guards.purity import Trust
from stretto.capture.guards.snapshot import Snapshot
from stretto.capture.guards.watch import MISSING, Change, Variable
from stretto.capture.guards.writes import Writes

# Special methods are called without being named, but these are not called on an object that exists already.
_UNCALLED = frozenset({"__init__", "__setstate__"})
_BOOKKEEPING = frozenset({"__dict__", "__class__", "__weakref__", "__annotations__", "__slotnames__"})
# These call a built-in function without Python's reporting it.
_HIGHER_ORDER = frozenset({"map", "starmap", "filter", "iter", "partial", "defaultdict", "reduce"})
_MEMOISED = functools._lru_cache_wrapper


@dataclass(frozen=True, eq=False)
class Footprint:
    """Enough to find, at any later time, what one recording would read."""

    seeds: tuple[Any, ...]  # the classes, Python modules and functions among the module's state
    codes: tuple[tuple[CodeType, dict[str, Any]], ...]  # with their globals
    settings: tuple[Callable[[], Any], ...]
    strings: frozenset[str]  # among the state and the arguments, which `getattr` may be given
    asked_for_gradients: bool  # whether it read a tensor's `requires_grad`
    key: Key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Footprint) and self.key == other.key


class Environment(Snapshot):
    def __init__(
        self, seeds: Iterable[Any], strings: frozenset[str], state: Snapshot, is_final: bool
    ) -> None:
        """What `state` holds is its to guard. One that is not final grows while the recording runs."""
        super().__init__(())
        self._seeds = tuple(seeds)
        self._strings = strings
        self._known = state.indices
        self._is_final = is_final
        self._codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._settings: list[Callable[[], Any]] = []
        self._waiting: dict[int, list[FunctionType]] = {}  # by the id of their code, which has not run
        self._classes: list[tuple[type, set[str]]] = []  # with the names that have been looked up
        self._modules: list[ModuleType] = []  # held as values, so that any code could look into them
        self._looked_up: set[tuple[int, str]] = set()
        self._mentioned: set[str] = set()
        self._by_users: set[str] = set()
        for seed in self._seeds:
            self._add("", getattr(seed, "__name__", ""), seed)

    @classmethod
    def starting_from(cls, state: Snapshot, arguments: Snapshot) -> "Environment":
        found = {id(each): each for each in (*state.objects, *arguments.objects) if _is_seed(each)}
        strings = state.key.strings() | arguments.key.strings()
        return cls((torch.nn.Parameter, *found.values()), strings, state, is_final=False)

    @classmethod
    def of(cls, footprint: Footprint, state: Snapshot) -> "Environment":
        self = cls(footprint.seeds, footprint.strings, state, is_final=True)
        self._settings += footprint.settings
        self._codes = {id(each[0]): each for each in footprint.codes}
        for running, space in footprint.codes:
            self._read_for(running, space)
        self._settle()
        self._seal()
        return self

    def footprint(self, asked_for_gradients: bool) -> Footprint:
        codes = tuple(self._codes.values())
        parts = (*self._seeds, *(part for each in codes for part in each), *self._settings)
        key = Key((*map(Identity, parts), self._strings, asked_for_gradients))
        return Footprint(self._seeds, codes, tuple(self._settings), self._strings, asked_for_gradients, key)

    def values(self) -> Hashable:
        """Equal whenever the code would read the same. Holds for as long as the watch is unchanged."""
        tensors = keys.describe_leaves(self.leaves) if self.leaves else None
        return self.key, tensors, self.boundary, *(each() for each in self._settings)

    def undo_changes(self, writes: Writes) -> str | None:
        """Leaves what a library has filled in at its first use, as it would be after any call."""
        if self.watch.unchanged():
            return None
        changes = (each for each in self.watch.changes() if not each.was_empty or self._is_users(each))
        return self._undo(changes, writes)

    def _is_users(self, change: Change) -> bool:
        return not self._by_users.isdisjoint(self._names_of(change))

    def add_setting(self, getter: Callable[[], Any]) -> None:
        if getter not in self._settings:
            self._settings.append(getter)

    def add_code(self, running: CodeType, space: dict[str, Any]) -> None:
        """Takes code that is about to run for the first time."""
        self._codes[id(running)] = (running, space)
        for function in self._waiting.pop(id(running), ()):
            self._add_function_state(function.__qualname__, function)
        self._read_for(running, space)
        self._settle()

    def _read_for(self, running: CodeType, space: dict[str, Any]) -> None:
        names = code.names_in(running)
        if "getattr" in names.globals:
            names = names._replace(mentioned=names.mentioned | self._strings)
        self._mentioned |= names.mentioned
        if not purity.is_library(space.get("__name__")):
            self._by_users |= names.mentioned
        for name in names.globals:
            self._look_up(space, name, names)
            if name not in space:
                self._look_up(vars(builtins), name, names)
        for name in names.imports:
            for module in _imported(name, space.get("__package__")):
                self._search(module, names.mentioned, names, set())

    def _look_up(
        self, space: dict[str, Any], name: str, by: code.Names | None, visited: set[int] | None = None
    ) -> None:
        value = space.get(name, MISSING)
        is_module = isinstance(value, ModuleType)
        if (id(space), name) not in self._looked_up:
            self._looked_up.add((id(space), name))
            if is_module:
                self._tokens.append(Identity(self.watch.add_variable(Variable(space, name))))
            else:
                self._add_variable("", Variable(space, name), name)
        if is_module:
            self._search(value, by.mentioned if by else self._by_users, by, visited or set())
        elif by and not _HIGHER_ORDER.isdisjoint(by.mentioned) and _is_impure_builtin(value):
            self._stop(f"it may call {purity.describe(value)}, which has to run on every call")

    def _search(self, module: ModuleType, names: Any, by: code.Names | None, visited: set[int]) -> None:
        if id(module) in visited:
            return
        visited.add(id(module))
        space = vars(module)
        for name in sorted((space.keys() & names) - _BOOKKEEPING):
            self._look_up(space, name, by, visited)

    def _settle(self) -> None:
        while True:
            self._walk()
            for kind, searched in self._classes:
                for name in sorted((vars(kind).keys() & self._mentioned) - searched):
                    searched.add(name)
                    self._add_items(kind.__name__, [(name, vars(kind)[name])])
            for module in self._modules:
                self._search(module, self._by_users, None, set())
            if not self._pending:
                return

    def _expand(self, path: str, value: Any) -> None:
        if value is sys.modules:
            return
        if id(value) in self._known and not _is_seed(value):
            self._tokens.append(("in the module's state", self._known[id(value)]))
        elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, list | dict | set):
            self._tokens.append(Identity(value))
        elif isinstance(value, contextvars.ContextVar):
            self._add_variable(path, Variable(value, "value"), "value")
        elif isinstance(value, threading.local):
            self._add_variable(path, Variable(value, "__dict__"), "__dict__")
        elif isinstance(value, _MEMOISED):
            self._tokens.append(Identity(value))
            self._add(path, "__wrapped__", value.__wrapped__)
            # The user's may hold objects that are changed later. A recording adds to it, hence not yet.
            if self._is_final and not purity.is_library(value.__module__):
                self._add_items(path, enumerate(gc.get_referents(value)))
        elif _is_judged_when_called(value):
            self._tokens.append(Identity(value))
        else:
            super()._expand(path, value)

    def _expand_function(self, path: str, function: FunctionType) -> None:
        self._tokens.append(Identity(function))
        if id(function.__code__) in self._codes:
            self._add_function_state(path, function)
        elif purity.trust_in(str(function.__globals__.get("__name__"))) in (Trust.PURE, Trust.PLUMBING):
            self._add_wrapped(path, function)
        elif not self._is_final:
            self._waiting.setdefault(id(function.__code__), []).append(function)
        elif not self._by_users.isdisjoint(vars(function)):  # it is not called, but its attributes are read
            self._add_items(path, self.watch.add_dict(vars(function)))

    def _expand_namespace(self, path: str, space: type | ModuleType) -> None:
        self._tokens.append(Identity(space))
        if isinstance(space, ModuleType):
            self._modules.append(space)
            return
        if purity.is_fixed(space) or purity.trust_in(str(space.__module__)) is not Trust.GUARDED:
            return
        self._add_items("", [(base.__name__, base) for base in (*space.__bases__, type(space))])
        members = self.watch.add_class(space)
        special = [name for name in members if name.startswith("__") and _is_method(members[name])]
        called = (name for name in special if self._is_called(name, members))
        self._add_items(space.__name__, [(name, members[name]) for name in called])
        self._classes.append((space, {*special, *_BOOKKEEPING}))
        if not purity.is_library(space.__module__) and "getattr" in self._by_users:
            self._mentioned.update(name for name in members if not name.startswith("_"))

    def _is_called(self, name: str, members: Any) -> bool:
        ran = id(getattr(members[name], "__code__", None)) in self._codes
        return name not in _UNCALLED or ran or not self._is_final

    def _hide(self, path: str, reason: str) -> None:
        self._stop(reason)


def _is_impure_builtin(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) and not (purity.is_pure(value) or purity.is_setting(value))


def _is_method(member: Any) -> bool:
    return callable(member) or isinstance(member, staticmethod | classmethod | property)


def _is_seed(value: Any) -> bool:
    if type(value) is FunctionType:
        return purity.is_library(value.__globals__.get("__name__"))
    return issubclass(type(value), type | ModuleType | _MEMOISED)


def _is_judged_when_called(value: Any) -> bool:
    """Such as `os.environ` and `random.gauss`: using one calls Python code, which is then judged."""
    owner = value.__self__ if type(value) is MethodType and type(value.__func__) is FunctionType else value
    return type(owner).__module__ in ("os", "random")


def _imported(name: str, package: str | None) -> list[ModuleType]:
    """The loaded modules that an `import` statement may give, with any number of leading dots."""
    levels = range(1, package.count(".") + 2) if package else ()
    full = [name, name.partition(".")[0], *(resolve_name("." * level + name, package) for level in levels)]
    return [sys.modules[each] for each in full if isinstance(sys.modules.get(each), ModuleType)]
