"""What an actor keeps for one driver: the chunks of its arrays."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...channels.regions import Shape
from .. import backends
from ..modes import REPLICA, Mode

#: A chunk by its number: an array, or a Placeholder.
Table: TypeAlias = dict[int, Any]


class Placeholder:
    """A chunk whose arrivals wait as partial updates until it is read."""

    def __init__(self, xp: Any, shape: Shape, dtype: Any, mode: Mode, combines: bool) -> None:
        """What no update covers is the mode's identity. With `combines`, updates may overlap."""
        self._xp, self._shape, self._dtype = xp, shape, dtype
        self._mode, self._combines = mode, combines
        self._data: Any = None
        self.updates: list[tuple[Any, Any]] = []

    def apply(self, index: Any, values: Any) -> None:
        """An index of None is the whole chunk."""
        is_new = self._data is None
        if is_new:
            self._allocate(is_filled=index is not None)
        place = self._data if index is None else self._data[index]
        if self._combines and not is_new:
            self._mode.combine(place, values, out=place)
        else:
            place[...] = values

    def _allocate(self, is_filled: bool) -> None:
        self._data = self._xp.empty(self._shape, self._dtype)
        if is_filled and self._mode is not REPLICA:
            np.copyto(self._data, self._mode.identity(self._dtype))  # keeps -0.0 on a GPU

    def materialize(self) -> Any:
        while self.updates:
            self.apply(*self.updates[0])
            del self.updates[0]  # only now, so that running out of memory loses nothing
        if self._data is None:
            self._allocate(is_filled=True)
        return self._data


class Store:
    """Lives as long as a graph that has it for a constant, and so no longer than its driver."""

    def __init__(self) -> None:
        self.backend = backends.choose()
        #: By the number of the array.
        self.tables: dict[int, Table] = {}


@dataclass(frozen=True)
class StoreName:
    """Arrives in an actor as the Store of that name."""

    name: str

    def __reduce__(self) -> Any:
        return _store_named, (self.name,)


_lock = threading.Lock()
_stores: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()


def _store_named(name: str) -> Store:
    with _lock:
        store = _stores.get(name)
        if store is None:
            store = _stores[name] = Store()
        return store
