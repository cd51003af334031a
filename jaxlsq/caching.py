"""Bounded caches that threads can share. Losing an entry costs time, and changes no result."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Recent:
    """A mapping that keeps the `most` entries that were used last. A large one counts as more."""

    def __init__(self, most: int) -> None:
        self.most, self._lock = most, threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._held = 0

    def get(self, key: Hashable, default: Any = None) -> Any:
        with self._lock:
            if key not in self._entries:
                return default
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, counts_as: int = 1) -> Any:
        """Returns the `value`."""
        with self._lock:
            self._held += counts_as - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, counts_as
            while self._held > self.most and len(self._entries) > 1:
                self._held -= self._entries.popitem(last=False)[1][1]
        return value
