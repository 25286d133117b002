"""A distributed array as the driver knows it: chunks on devices, seen through a window."""

from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ...channels.regions import Region, Shape, relative, shape_of
from ..modes import REPLICA, Mode
from .layout import Cell, Layout
from .windows import Window, open_window

next_number = count().__next__


class Storage:
    """The chunks themselves. Those of a `real_storage` are freed when it is collected."""

    #: None for an array that exists only inside a compiled function.
    number: int | None = None
    #: How many runs that write to its replicas have failed, and after how many of those the
    #: replicas have been made equal again.
    failed_writes = repaired_writes = 0

    def __init__(self, layout: Layout, dtype: np.dtype[Any], mode: Mode, is_real: bool) -> None:
        self.layout = layout
        self.dtype = dtype
        self.mode = mode
        if is_real:
            self.number = next_number()


class Piece(NamedTuple):
    """Part of one chunk."""

    #: None for a temporary of the script.
    storage: Storage | None
    number: int
    chunk_shape: Shape
    #: None for the whole chunk.
    window: Window | None = None

    def part(self, inner: Region, outer: Region) -> "Piece":
        """The piece stands for `outer`."""
        if inner == outer:
            return self
        window = (self.window or open_window(self.chunk_shape)).part(relative(inner, outer))
        return Piece(self.storage, self.number, self.chunk_shape, window)


class ChunkedArray:
    def __init__(self, storage: Storage, window: Window | None = None) -> None:
        if window == open_window(storage.layout.shape):
            window = None
        self.storage = storage
        self.window = window
        is_component = window is not None and window.component is not None
        self.dtype = np.empty(0, storage.dtype).real.dtype if is_component else storage.dtype
        self.mode = storage.mode
        self.shape = storage.layout.shape if window is None else window.shape

    @property
    def layout(self) -> Layout:
        return self.storage.layout if self.window is None else self._seen[0]

    def piece(self, cell_number: int) -> Piece:
        if self.window is not None:
            return self._seen[1][cell_number]
        region = self.storage.layout.cells[cell_number].region
        return Piece(self.storage, cell_number, shape_of(region))

    @cached_property
    def _seen(self) -> tuple[Layout, list[Piece]]:
        assert self.window is not None
        cells, pieces, base = [], [], self.storage.layout
        for number, (device, chunk) in enumerate(base.cells):
            if (shown := self.window.onto(chunk)) is not None:
                cells.append(Cell(device, shown[0]))
                pieces.append(Piece(self.storage, number, shape_of(chunk), shown[1]))
        return Layout(self.shape, cells, base.devices[:1]), pieces

    @property
    def holds_values(self) -> bool:
        """Whether each chunk has the array's values, and not parts to be combined."""
        return self.mode is REPLICA or not self.layout.has_overlaps

    def select(self, key: Any) -> "ChunkedArray":
        return ChunkedArray(self.storage, self._window().select(key))

    def transpose(self, order: tuple[int, ...]) -> "ChunkedArray":
        return ChunkedArray(self.storage, self._window().transpose(order))

    def component(self, name: str) -> "ChunkedArray":
        """The "real" or "imag" part of complex elements."""
        return ChunkedArray(self.storage, self._window()._replace(component=name))

    def read_only(self) -> "ChunkedArray":
        return ChunkedArray(self.storage, self._window()._replace(is_read_only=True))

    def _window(self) -> Window:
        return self.window or open_window(self.shape)

    def is_same_as(self, other: object) -> bool:
        return isinstance(other, ChunkedArray) and (other.storage, other.window) == (
            self.storage,
            self.window,
        )
