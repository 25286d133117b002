"""What a segment holds, and where. Most versions repeat the layouts of the one before."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from ..finalizers import on_collection
from ..regions import Region, Shape, shape_of, size_of
from .dtypes import Dtype

Path: TypeAlias = tuple[str | int, ...]

#: Chunks begin at multiples of this. The first so many bytes are the buffer's own.
ALIGNMENT = 64
#: Plans of each kind: enough for a few channels, each with a few versions in view.
CACHED = 32


class Entry(NamedTuple):
    path: Path
    is_torch: bool
    dtype: Dtype
    shape: Shape


class Chunk(NamedTuple):
    """A region of an entry, in row-major order. Tied entries share it."""

    names: tuple[str, ...]
    region: Region
    dtype: Dtype
    offset: int
    shape: Shape

    def view(self, memory: Any) -> Any:
        return np.ndarray(self.shape, self.dtype.storage, memory, self.offset)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Layout:
    """Equal layouts are one object, so plans can be cached by identity."""

    def __init__(self, packed: bytes) -> None:
        self.packed, self.id = packed, hashlib.sha256(packed).hexdigest()[:32]
        entries, chunks = msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")
        self.entries: dict[str, Entry] = {
            name: Entry(path, is_torch, Dtype(*dtype), shape)
            for name, (path, is_torch, dtype, shape) in entries.items()
        }
        self.chunks: list[Chunk] = []
        end = ALIGNMENT
        for names, bounds in chunks:
            region, dtype = tuple(range(*axis) for axis in bounds), self.entries[names[0]].dtype
            self.chunks.append(Chunk(names, region, dtype, end, shape_of(region)))
            end += aligned(size_of(region) * dtype.itemsize)
        self.nbytes = end if chunks else 0

    @staticmethod
    def of(entries: Mapping[str, Entry], chunks: Iterable[tuple[Any, Region]]) -> "Layout":
        """Each chunk is given as its names and its region."""
        bounds = [(names, [(one.start, one.stop) for one in region]) for names, region in chunks]
        return Layout.unpack(msgpack.packb((entries, bounds), unicode_errors="surrogatepass"))

    @staticmethod
    def unpack(packed: bytes) -> "Layout":
        layout = ref() if (ref := _in_use.get(packed)) else None
        if layout is None:
            layout = Layout(packed)
            _in_use[packed] = on_collection(layout, partial(_in_use.pop, packed, None))
        return layout

    def only(self, numbers: Iterable[int]) -> "Layout":
        return Layout.of(self.entries, (self.chunks[number][:2] for number in numbers))

    @cached_property
    def chunks_by_name(self) -> dict[str, list[Chunk]]:
        found = defaultdict(list)
        for chunk in self.chunks:
            for name in chunk.names:
                found[name].append(chunk)
        return dict(found)


_in_use: dict[bytes, weakref.ref[Layout]] = {}
