"""The host's pickler, taught to leave tensors, arrays and references out of the stream.

Building a pickler costs more than pickling a small value, so they are reused.
"""

import copyreg
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Container
from functools import cache
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from ..imported import imported
from ..platform import Host, current_host
from .delivery import AS_THEY_ARE, Delivery

if TYPE_CHECKING:
    from .tensors import TensorCodec

#: The stream, its out-of-band buffers, and the references that it refers to by index.
Pickled: TypeAlias = tuple[bytes, list[Any], list[Any]]
_Reducer: TypeAlias = Callable[["_Dumper", Any], Any]

#: Classes can be made without end, so the cache of their reducers is bounded.
_CACHED_TYPES = 4096


class HostChanged(BaseException):
    """Ray has started since the host was chosen, and the value needs Ray's pickler."""


def reference_at(index: int) -> Any:
    """A placeholder, which the unpickler replaces by a look-up in the fetched references."""
    raise pickle.UnpicklingError("a reference was loaded without its ref key")


@cache
def tensor_codec() -> "TensorCodec":
    """Imports torch, which takes seconds, so it is called only when a tensor is met."""
    from .tensors import TensorCodec

    return TensorCodec()


def load_codecs() -> None:
    """For the libraries that are in use: later, there may be no descriptor to import with."""
    if imported("numpy"):
        import_module(".arrays", __package__)
    if imported("torch"):
        tensor_codec()


class _Dumper(pickle.Pickler):
    """Mixed in before the host's pickler."""

    host: Host
    reducers: dict[type, _Reducer | None]

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.references: list[Any] = []
        #: Those that are still copying GPU tensors into the buffers.
        self.gpu_streams: set[Any] = set()
        self.delivery = AS_THEY_ARE
        self.check_host = False
        sink = SimpleNamespace(write=self.chunks.append)
        super().__init__(sink, protocol=5, buffer_callback=self.buffers.append)
        #: The types that the user has given a serializer.
        self.registered: Container[type] = getattr(self, "dispatch_table", copyreg.dispatch_table)

    def reducer_override(self, value: Any) -> Any:
        if self.check_host:  # here, so that values made of built-in types do not pay for it
            self.check_host = False
            if current_host() is not self.host:
                raise HostChanged
        kind = type(value)
        try:
            reducer = self.reducers[kind]
        except KeyError:
            if len(self.reducers) >= _CACHED_TYPES:
                self.reducers.clear()
            reducer = self.reducers[kind] = self._choose_reducer(kind)
        return NotImplemented if reducer is None else reducer(self, value)

    def _choose_reducer(self, kind: type) -> _Reducer | None:
        if issubclass(kind, (type, FunctionType)):
            # cloudpickle sends by value the code that its reader could not import.
            return getattr(self.host.pickler, "reducer_override", None)
        if issubclass(kind, self.host.reference_types):
            return _Dumper._set_aside
        # A library that is not imported has no objects here.
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _Dumper._reduce_tensor
        if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            from .arrays import reducer_for

            if (reduce := reducer_for(kind)) is None:
                return None
            if kind is sys.modules["numpy"].ndarray:
                return lambda _, array: reduce(array)
            return lambda me, array: NotImplemented if kind in me.registered else reduce(array)
        if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
            return _Dumper._reduce_cupy
        return None

    def _set_aside(self, reference: Any) -> Any:
        self.references.append(reference)
        return reference_at, (len(self.references) - 1,)

    def _reduce_tensor(self, tensor: Any) -> Any:
        return tensor_codec().reduce(tensor, self.delivery, self.registered, self.gpu_streams)

    def _reduce_cupy(self, array: Any) -> Any:
        if self.delivery.carried_device in (None, "cpu") or type(array) in self.registered:
            return NotImplemented
        from . import cupy_arrays  # only now, as it imports torch

        return cupy_arrays.reduce(array, self.delivery)


@cache
def _dumper_class(host: Host) -> type[_Dumper]:
    return type("Dumper", (_Dumper, host.pickler), {"host": host, "reducers": {}})


_spare: defaultdict[Host, list[_Dumper]] = defaultdict(list)


def dump(value: Any, host: Host, delivery: Delivery, check_host: bool = False) -> Pickled:
    """Safe from any thread, and from inside another dump. A pickler that fails is dropped."""
    spare = _spare[host]
    try:
        dumper = spare.pop()
    except IndexError:
        dumper = _dumper_class(host)()
    dumper.delivery = delivery
    dumper.check_host = check_host
    dumper.dump(value)
    while dumper.gpu_streams:
        dumper.gpu_streams.pop().synchronize()
    dumper.delivery = AS_THEY_ARE  # a spare must not keep the tensors that were set aside
    dumper.memo = {}  # clear_memo() would keep the table, and stay slow after one large value
    dumper.globals_ref = {}  # type: ignore[attr-defined]  # cloudpickle's own memo
    chunks, buffers, references = dumper.chunks, dumper.buffers, dumper.references
    stream = b"".join(chunks)
    chunks.clear()
    if buffers or references:
        pickled = stream, [buffer.raw() for buffer in buffers], references.copy()
        buffers.clear()
        references.clear()
    else:
        pickled = stream, [], []
    spare.append(dumper)
    return pickled
