"""Tells whether objects still hold what they held. Neither `hash` nor `==` can: most objects go by
identity, and `1 == 1.0`, `0.0 == -0.0`."""

import copyreg
import hashlib
import pickle
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .array import DistributedArray

#: How the names of some classes begin. They are handles, whose changing insides hold no operand.
_HANDLES = (
    "ray.",
    "logging.",
    "_thread.lock",
    "_thread.RLock",
    "tensorwire.dag.",
    "tensorwire.channels.",
)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, without which a class cannot be changed


class Fingerprint:
    """Of all that a value refers to, except the elements of distributed arrays and the globals of
    functions. It keeps nothing alive. If some state is hidden, as a generator's is, it equals no
    other fingerprint."""

    def __init__(self, value: Any) -> None:
        digest = hashlib.sha256()
        pickler = _Pickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        self._identified = pickler.identified = []
        self._digest: object
        try:
            pickler.dump(value)
            self._digest = digest.digest()
        except Exception:  # an object may refuse with any error
            self._digest = object()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint) or self._digest != other._digest:
            return False
        # The id of an object that has gone may now be another's.
        return all(ref() is not None for ref in self._identified + other._identified)


class _Pickler(pickle.Pickler):
    """Its pickles are never loaded."""

    identified: list[weakref.ref[Any]]

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        return tuple, (), self._contents(value)  # as the state, which may refer back to the value

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, DistributedArray):
            chunked = value._chunked
            return kind.__name__, self._identity(chunked.storage), repr(chunked.window)
        if kind is np.ndarray and not value.dtype.hasobject:
            elements = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            dtype = value.dtype.str if value.dtype.names is None else repr(value.dtype)
            return dtype, value.shape, hashlib.sha256(elements.data).digest()
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, id(value.__globals__), cells, defaults, vars(value)
        if issubclass(kind, type):
            classes = [one for one in value.__mro__ if one.__flags__ & _HEAP_TYPE]
            return self._identity(value), list(map(_data_of, classes))
        if kind is ModuleType:
            return self._identity(value), _data_of(value)
        if hasattr(kind, "_fingerprinted"):
            return kind.__name__, value._fingerprinted()
        if kind is CodeType or f"{kind.__module__}.{kind.__name__}".startswith(_HANDLES):
            return (self._identity(value),)
        attributes = getattr(value, "__dict__", None)  # some of which `__getstate__` may leave out
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # the name of a global
            return reduced, id(value)
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
        return kind, parts, attributes

    def _identity(self, value: Any) -> int:
        self.identified.append(weakref.ref(value))
        return id(value)


def _data_of(namespace: Any) -> list[tuple[str, Any]]:
    """The attributes of a class or module, without its code."""
    return [
        (name, value)
        for name, value in vars(namespace).items()
        if not name.startswith(("__", "_abc_"))
        and not (callable(value) or hasattr(type(value), "__get__") or type(value) is ModuleType)
    ]
