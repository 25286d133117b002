"""Runs one collective for a batch of calls, whose shapes may differ.

The members first tell each other what each call brings. They then pack the inputs side by side,
into one array for each dtype, with a row for each member if the collective splits its input.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from ....channels.codec import Failure, wire
from ....channels.communicators import ndarrays
from ...compiler.plan import CollectiveOp
from .collectives import SPLITTING, result_shape
from .headers import HeaderExchange, Shape, first_frame


class _Piece(NamedTuple):
    call: int
    input: int
    shape: Shape


class PackedCollective:
    def __init__(
        self,
        operation: CollectiveOp,
        exchange: HeaderExchange,
        run: Callable[[Any], Any],
        unlock: Callable[[], None],
    ) -> None:
        """`run` is the collective of one array. Given a Failure, it gives one on every member."""
        self._kind, self._label = operation.method, operation.label
        self._exchange, self._run, self._unlock = exchange, run, unlock
        self._size = len(exchange.members)
        self._rows = self._size if self._kind in SPLITTING else 1
        self._root = list(exchange.members).index(operation.root)

    def __call__(self, calls: Sequence[Sequence[Any]]) -> list[list[Any] | None]:
        """Each call's results. All members find None for the same calls, which have not run."""
        results: list[Any] = [None] * len(calls)
        if len(calls) == 1:
            return results
        unpacked: set[int] = set()
        for pieces in self._agree(calls):
            try:
                packed = self._pack(calls, pieces)
            except Exception:
                packed = Failure.brief(self._label)
            if type(whole := self._run(packed)) is Failure:
                unpacked.update(piece.call for piece in pieces)
                continue
            for piece, part in zip(pieces, self._unpack(whole, pieces), strict=True):
                results[piece.call] = results[piece.call] or [None] * len(calls[piece.call])
                results[piece.call][piece.input] = part
        return [None if call in unpacked else own for call, own in enumerate(results)]

    def _agree(self, calls: Sequence[Sequence[Any]]) -> list[list[_Piece]]:
        own = bytes([wire.COLLECTIVE]) + msgpack.packb(list(map(_describe, calls)))
        headers = self._exchange.exchange(own, self._label, self._on_late)
        frames = [bytes(first_frame(header)) for header in headers]
        if any(frame[0] != wire.COLLECTIVE for frame in frames):
            return []
        described = [msgpack.unpackb(frame[1:], use_list=False) for frame in frames]
        groups: dict[Any, list[_Piece]] = defaultdict(list)
        for call, by_member in enumerate(zip(*described, strict=True)):
            if (layouts := self._common_layouts(by_member)) is not None:
                homes = tuple(one and one[0] for one in by_member)
                for index, (dtype, shape) in enumerate(layouts):
                    groups[homes, dtype].append(_Piece(call, index, shape))
        return list(groups.values())

    def _on_late(self) -> bool:
        """The late member may be calling this actor. A collective's inputs are its own copies."""
        self._unlock()
        return True

    def _common_layouts(self, by_member: Sequence[Any]) -> Any:
        if None in by_member or not by_member[self._root]:
            return None
        layouts, may_be_empty = by_member[self._root][1], self._kind == "broadcast"
        if not all(one[1] == layouts if one else may_be_empty for one in by_member):
            return None
        splits = self._rows == 1 or all(shape and not shape[0] % self._rows for _, shape in layouts)
        return layouts if splits else None

    def _spans(self, pieces: Sequence[_Piece]) -> list[slice]:
        spans, start = [], 0
        for piece in pieces:
            spans.append(slice(start, start := start + math.prod(piece.shape) // self._rows))
        return spans

    def _pack(self, calls: Sequence[Sequence[Any]], pieces: Sequence[_Piece]) -> Any:
        arrays, spans = [calls[piece.call][piece.input] for piece in pieces], self._spans(pieces)
        if arrays[0] is None:
            return None
        packed = ndarrays.empty_like(ndarrays.packed(arrays[0]), (self._rows, spans[-1].stop))
        for array, span in zip(arrays, spans, strict=True):
            if span.start != span.stop:
                ndarrays.copy(packed[:, span], ndarrays.packed(array).reshape(self._rows, -1))
        return packed

    def _unpack(self, whole: Any, pieces: Sequence[_Piece]) -> list[Any]:
        if whole is None:  # only the root of a reduce has a result
            return [None] * len(pieces)
        return [
            whole[:, span].reshape(result_shape(self._kind, self._size, piece.shape))
            for piece, span in zip(pieces, self._spans(pieces), strict=True)
        ]


def _describe(inputs: Sequence[Any]) -> Any:
    """Where they are, and their dtypes and shapes. It is () for no input, and None for a fault."""
    if inputs[0] is None and not inputs[1:]:
        return ()
    try:
        (home,) = {(ndarrays.library_of(one), ndarrays.device_of(one)) for one in inputs}
        return home, [(ndarrays.dtype_name(one.dtype), tuple(one.shape)) for one in inputs]
    except Exception:
        return None
