"""A collective of one dense array from each member: its header, and the communicator's call."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy import frombuffer

from .....channels import CPUCommunicator, GlooCommunicator
from .....channels.codec import Failure, Message, wire
from .....channels.communicators import ndarrays
from .....channels.communicators.base import method_of
from .....channels.communicators.builtin import BuiltinCommunicator
from .....channels.communicators.host import buffers
from .....channels.communicators.host.reduce import reducer_for
from .....channels.transport.device import manifest
from .....channels.transport.device.resources import Accelerator
from ....compiler.plan import CollectiveOp
from .headers import HeaderExchange, Home, Shape, first_failure, first_frame, make_header

#: An allreduce on the host of up to this much, from all members together, travels with its headers.
_INLINE_BYTES = 128 << 10
_ON_HOST = (CPUCommunicator, GlooCommunicator)
#: These send each member its own part of an input.
SPLITTING = ("reducescatter", "alltoall")


class Prepared(NamedTuple):
    header: Message
    #: Takes the headers, calls the communicator, and returns the result.
    run: Callable[[list[Any]], Any] | None


def result_shape(kind: str, size: int, shape: Shape) -> Shape:
    if kind == "allgather":
        return (size * shape[0], *shape[1:]) if shape else (size,)
    if kind in SPLITTING and (not shape or shape[0] % size):
        raise ValueError(
            f"{kind} splits axis 0 equally among its {size} members, "
            f"which it cannot do with shape {tuple(shape)}"
        )
    return (shape[0] // size, *shape[1:]) if kind == "reducescatter" else shape


class ArrayCollective:
    def __init__(
        self,
        operation: CollectiveOp,
        accelerator: Accelerator,
        exchange: HeaderExchange,
        names: dict[int, str],
    ) -> None:
        self._operation = operation
        self._kind = operation.method
        self._accelerator = accelerator
        self._member = accelerator.groups[operation.group]
        self._members = exchange.members
        self._size = len(exchange.members)
        self._may_inline = self._kind == "allreduce" and exchange.is_direct
        self._names = names
        self._is_root = operation.root == exchange.party
        self._is_follower = self._kind == "broadcast" and not self._is_root

    def takes(self, value: Any) -> bool:
        """Whether it is a dense array, or the None of a member that only receives."""
        try:
            library = ndarrays.library_of(value)
        except TypeError:
            return value is None and self._is_follower
        return library != ndarrays.TORCH or value.layout is sys.modules[library].strided

    def prepare(self, array: Any) -> Prepared:
        """Raises for what this member alone can see to be wrong."""
        if array is None:
            return Prepared(make_header(()), None)
        if self._can_inline(array):
            return self._prepare_inline(array)
        array = ndarrays.packed(array)
        if (op := self._operation.op) is not None:
            ndarrays.check_reducible(ndarrays.dtype_name(array.dtype), op)
        home = None
        if self._kind == "broadcast" and self._is_root:
            home = ndarrays.library_of(array), ndarrays.device_of(array) == "cpu"
        return Prepared(make_header(((array.dtype, array.shape),), home), self._prepare_one(array))

    def _can_inline(self, array: Any) -> bool:
        """Members whose headers agree all find the same."""
        if not self._may_inline or type(self._member.communicator) not in _ON_HOST:
            return False
        return bool(math.prod(array.shape) * array.itemsize * self._size <= _INLINE_BYTES)

    def _prepare_inline(self, array: Any) -> Prepared:
        """One round in place of two, for the small sums of tensor-parallel inference."""
        assert self._operation.op is not None
        elements, dtype = buffers.read(array)
        reducer, result = reducer_for(dtype, self._operation.op), ndarrays.empty_like(array)
        output = buffers.Output(result, "the result")

        def run(headers: list[Any]) -> Any:
            reducer(output.elements, [frombuffer(header[1], elements.dtype) for header in headers])
            output.finish()
            return result

        return Prepared([make_header(((array.dtype, array.shape),)), elements], run)

    def agree(self, prepared: Prepared, received: list[Any]) -> Prepared | Failure | None:
        """Raises ValueError, on every member, if the headers do not agree. None if a member has
        a tree."""
        frames = list(map(first_frame, received))
        if frames.count(first_frame(prepared.header)) == self._size:
            return prepared
        frames = list(map(bytes, frames))
        if (failure := first_failure(self._members, frames)) is not None:
            return failure
        if any(frame[0] == wire.TREES for frame in frames):
            return None
        headers = dict(zip(self._members, frames, strict=True))
        fields = {
            party: wire.read_header(headers[party], wire.COLLECTIVE, tuple, object)
            for party in sorted(headers)
        }
        layouts = {party: layout for party, (layout, _) in fields.items() if layout}
        first, expected = next(iter(layouts.items()))
        for party, layout in layouts.items():
            if layout != expected:
                raise ValueError(
                    f"the members of {self._operation.label} must bring the same shapes and "
                    f"dtypes, but {self._names[first]} has {manifest.show(expected)} and "
                    f"{self._names[party]} has {manifest.show(layout)}"
                )
        if prepared.run is not None:
            return prepared
        ((dtype, shape),), home = fields[self._operation.root]
        return Prepared(prepared.header, partial(self._follow_root, dtype, shape, home))

    def _follow_root(self, dtype: str, shape: Shape, home: Home, headers: list[Any]) -> Any:
        library, on_host = home
        device = "cpu" if on_host else self._accelerator.device
        return self._prepare_one(ndarrays.empty(library, shape, dtype, device))(headers)

    def _prepare_one(self, array: Any) -> Callable[[list[Any]], Any]:
        shape = result_shape(self._kind, self._size, array.shape)
        source = self._within_reach(array)
        has_result = self._kind != "reduce" or self._is_root
        result = self.allocate(source, shape) if has_result else None
        home = result if source is array or result is None else ndarrays.empty_like(array, shape)

        def run(_headers: object) -> Any:
            if 0 not in shape:
                self._call(source, result)
                if home is not result:
                    ndarrays.copy(home, result)
            return home

        return run

    def _within_reach(self, array: Any) -> Any:
        """The array, or a copy as a tensor on our device if the communicator cannot take it."""
        communicator = self._member.communicator
        if isinstance(communicator, _ON_HOST):
            return array
        if isinstance(communicator, BuiltinCommunicator):
            if ndarrays.device_of(array) == self._accelerator.device:
                return array
            try:
                communicator.check_array(array)
                return array
            except (TypeError, ValueError):
                pass
        elif ndarrays.library_of(array) == ndarrays.TORCH:
            return array
        staged = ndarrays.empty(ndarrays.TORCH, array.shape, array.dtype, self._accelerator.device)
        ndarrays.copy(staged, array)
        return staged

    def allocate(self, like: Any, shape: Shape) -> Any:
        communicator = self._member.communicator
        if isinstance(communicator, BuiltinCommunicator):
            return communicator.allocate(like, shape)
        return ndarrays.empty_like(like, shape)

    def _call(self, source: Any, result: Any) -> None:
        operation = self._operation
        arguments = [] if operation.op is None else [operation.op]
        if self._kind in ("broadcast", "reduce"):
            arguments.append(self._member.ranks[operation.root])  # type: ignore[arg-type]
        with self._accelerator.selected():
            method_of(self._member.communicator, self._kind)(source, result, *arguments)
