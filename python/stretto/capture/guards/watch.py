"""Notices changes to mutable Python objects, quickly enough to ask on every call, and can undo them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice, repeat
from operator import is_, itemgetter, methodcaller
from types import CellType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()
WHOLE: Any = object()  # in place of a key


class Variable(NamedTuple):
    """A name in a dict of globals, a class or a Python module; a slot; a closure's cell; a thread's value."""

    owner: Any
    name: str

    def read(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, MISSING)
        if isinstance(self.owner, type | ModuleType):
            return vars(self.owner).get(self.name, MISSING)
        if type(self.owner) is ContextVar:
            return self.owner.get(MISSING)
        if isinstance(self.owner, threading.local):
            return vars(self.owner)
        try:
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return MISSING

    def write(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            if value is MISSING:
                _base(self.owner).__delitem__(self.owner, self.name)
            else:
                _base(self.owner).__setitem__(self.owner, self.name, value)
            return
        if type(self.owner) is ContextVar:  # which cannot be emptied
            self.owner.set(None if value is MISSING else value)
            return
        base: Any = type(self.owner) if isinstance(self.owner, type | ModuleType | CellType) else object
        if value is MISSING:
            base.__delattr__(self.owner, self.name)
        else:
            base.__setattr__(self.owner, self.name, value)


class Change(NamedTuple):
    holder: Any
    key: Any
    was_empty: bool  # it only fills a place that was missing or None
    undo: Callable[[], object]


def _same(now: Iterable[Any], before: Iterable[Any]) -> bool:
    return all(map(is_, now, before))


def _base(mapping: dict[Any, Any]) -> Any:
    """Subclasses may forbid writes, or mirror them elsewhere; the built-in methods do neither."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


class _Group:
    """Dicts with the same keys, of which two or more matter."""

    def __init__(self, keys: tuple[str, ...], watched: tuple[str, ...]) -> None:
        self.keys = keys
        self.read = itemgetter(*watched)
        self.dicts: list[dict[str, Any]] = []
        self.sizes: list[int] = []
        self.values: list[Any] = []
        self.all_values: list[Any] = []  # for undoing

    def unchanged(self) -> bool:
        return list(map(len, self.dicts)) == self.sizes and _same(
            chain.from_iterable(map(self.read, self.dicts)), self.values
        )


class Watch:
    """Compares by identity, over flat lists, so that the loops run in C."""

    def __init__(self) -> None:
        self._empty: list[Any] = []  # most of a module's dicts are
        self._groups: dict[tuple[str, ...], _Group] = {}
        self._dicts: list[dict[Any, Any]] = []
        self._dict_sizes: list[int] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._collections: list[Any] = []
        self._collection_sizes: list[int] = []
        self._members: list[Any] = []
        self._ordered: dict[int, list[tuple[Any, Any]]] = {}  # the items of each OrderedDict, by id
        self._free: list[tuple[list[Any], int]] = []  # places in `_values` and `_members`
        self._spaces: list[dict[str, Any]] = []  # with the next two, the variables that lie in dicts
        self._names: list[str] = []
        self._bindings: list[Any] = []
        self._variables: list[Variable] = []
        self._contents: list[Any] = []
        self._namespaces: dict[type, dict[str, Any]] = {}  # copies of those of classes
        self._views: list[Mapping[str, Any]] = []
        self._view_sizes: list[int] = []
        self._view_values: list[Any] = []
        self._objects: list[object] = []
        self._classes: list[type] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []

    def add_empty(self, containers: Iterable[Any]) -> None:
        self._empty += containers

    def add_dict(self, mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
        if not mapping:
            self._empty.append(mapping)
            return ()
        items = list(dict.items(mapping))  # at once, since another thread may be adding to it
        self._dicts.append(mapping)
        self._dict_sizes.append(len(items))
        self._keys += map(itemgetter(0), items)
        self._values += map(itemgetter(1), items)
        if type(mapping) is not dict and isinstance(mapping, OrderedDict):
            # A reordered OrderedDict keeps its values in their first order underneath.
            items = self._ordered[id(mapping)] = list(OrderedDict.items(mapping))
        return items

    def add_entries(
        self, mapping: dict[str, Any], keys: tuple[str, ...], watched: tuple[str, ...]
    ) -> tuple[Any, ...]:
        """Watches a plain dict's size and some entries, and returns their values. `keys` decide which."""
        group = self._groups.get(keys) or self._groups.setdefault(keys, _Group(keys, watched))
        values = group.read(mapping)
        group.dicts.append(mapping)
        group.all_values += islice(mapping.values(), len(keys))
        group.sizes.append(len(keys))
        group.values += values
        return values

    def add_collection(self, collection: Any) -> list[Any]:
        """Takes a list, set or deque."""
        members = list(collection)
        self._collections.append(collection)
        self._collection_sizes.append(len(members))
        self._members += members
        return members

    def set_free(self, holder: Any, position: int) -> None:
        """Lets `accept` change what is expected at a position of `holder`, the last dict or list added."""
        expected = self._values if isinstance(holder, dict) else self._members
        self._free.append((expected, len(expected) - len(holder) + position))

    def accept(self, values: Iterable[Any]) -> None:
        for (expected, position), value in zip(self._free, values, strict=True):
            expected[position] = value

    def add_variable(self, variable: Variable) -> Any:
        value = variable.read()
        if type(variable.owner) is dict:
            self._spaces.append(variable.owner)
            self._names.append(variable.name)
            self._bindings.append(value)
        else:
            self._variables.append(variable)
            self._contents.append(value)
        return value

    def add_class(self, kind: type) -> dict[str, Any]:
        """Watches all that the class itself defines, and returns that."""
        members = self._namespaces[kind] = vars(kind).copy()
        self._views.append(vars(kind))
        self._view_sizes.append(len(members))
        self._view_values += members.values()
        return members

    def add_class_of(self, value: object) -> None:
        """Some libraries patch a layer by assigning to its `__class__`."""
        self._objects.append(value)
        self._classes.append(type(value))

    def add_array(self, array: np.ndarray) -> None:
        self._arrays.append((array, array.copy()))

    def unchanged(self) -> bool:
        flatten = chain.from_iterable
        try:
            return (
                not any(self._empty)
                and all(group.unchanged() for group in self._groups.values())
                and list(map(len, self._dicts)) == self._dict_sizes
                and _same(flatten(map(dict.values, self._dicts)), self._values)
                and _same(flatten(self._dicts), self._keys)
                and list(map(len, self._collections)) == self._collection_sizes
                and _same(flatten(self._collections), self._members)
                and _same(map(dict.get, self._spaces, self._names, repeat(MISSING)), self._bindings)
                and _same(map(Variable.read, self._variables), self._contents)
                and list(map(len, self._views)) == self._view_sizes
                and _same(flatten(map(methodcaller("values"), self._views)), self._view_values)
                and _same(map(type, self._objects), self._classes)
                and all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in self._arrays)
            )
        except (KeyError, RuntimeError):  # the second if another thread resized a container under the loop
            return False

    def changes(self) -> Iterator[Change]:
        for mapping in filter(None, self._empty):
            yield from _changed_entries(mapping, mapping, {})
        for group in self._groups.values():
            saved = iter(group.all_values)
            for mapping in group.dicts:
                yield from _changed_entries(mapping, mapping, dict(zip(group.keys, saved, strict=False)))
        all_items, all_members = zip(self._keys, self._values, strict=True), iter(self._members)
        for mapping, size in zip(self._dicts, self._dict_sizes, strict=True):
            items = self._ordered.get(id(mapping), list(islice(all_items, size)))
            yield from _changed_entries(mapping, mapping, dict(items))
        for kind, before in self._namespaces.items():
            yield from _changed_entries(kind, vars(kind), before)
        for collection, size in zip(self._collections, self._collection_sizes, strict=True):
            members = list(islice(all_members, size))
            if len(collection) != len(members) or not _same(collection, members):
                grew = isinstance(collection, set) and collection.issuperset(members)
                yield Change(collection, WHOLE, grew, partial(_refill, collection, members))
        variables = chain(self._variables, map(Variable, self._spaces, self._names))
        for variable, content in zip(variables, chain(self._contents, self._bindings), strict=True):
            if variable.read() is not content:
                yield Change(*variable, _is_empty(content), partial(variable.write, content))
        for value, kind in zip(self._objects, self._classes, strict=True):
            if type(value) is not kind:
                yield Change(value, "__class__", False, partial(object.__setattr__, value, "__class__", kind))
        for array, copy in self._arrays:
            if array.shape == copy.shape and array.tobytes() != copy.tobytes():
                yield Change(array, WHOLE, False, partial(np.copyto, array, copy))


def _is_empty(value: Any) -> bool:
    return value is MISSING or value is None


def _changed_entries(holder: Any, mapping: Any, before: dict[Any, Any]) -> Iterator[Change]:
    now = dict(_base(mapping).items(mapping)) if isinstance(mapping, dict) else mapping.copy()
    for key in before | now:
        if (old := before.get(key, MISSING)) is not now.get(key, MISSING):
            yield Change(holder, key, _is_empty(old), partial(_put_back, holder, key, before))
    if isinstance(holder, dict) and before.keys() == now.keys() and list(before) != list(now):
        yield Change(holder, WHOLE, False, partial(_reorder, holder, before))


def _put_back(holder: Any, key: Any, before: dict[Any, Any]) -> None:
    old = before.get(key, MISSING)
    if old is MISSING and key not in (holder if isinstance(holder, dict) else vars(holder)):
        return  # it was watched twice
    was_deleted = isinstance(holder, dict) and key not in holder
    Variable(holder, key).write(old)
    if was_deleted:
        _reorder(holder, before)


def _reorder(mapping: dict[Any, Any], order: Iterable[Any]) -> None:
    """Never empties the dict on the way, since it may be a module's `__dict__` that another thread reads."""
    base = _base(mapping)
    for key in order:
        if key in mapping:
            base.__setitem__(mapping, key, base.pop(mapping, key))


def _refill(collection: Any, members: list[Any]) -> None:
    collection.clear()
    (collection.extend if isinstance(collection, MutableSequence) else collection.update)(members)
