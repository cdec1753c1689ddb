"""A small thread-safe cache."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from stretto.base.locks import fork_safe_lock

Item = TypeVar("Item")


class LRU(Generic[Item]):
    """Keeps the `capacity` most recently used items."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, Item] = OrderedDict()
        self._lock = fork_safe_lock()

    def get(self, key: Hashable) -> Item | None:
        with self._lock:
            item = self._items.get(key)
            if item is not None:
                self._items.move_to_end(key)
            return item

    def put(self, key: Hashable, item: Item) -> None:
        with self._lock:
            self._items[key] = item
            self._items.move_to_end(key)
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
