"""What each NCCL call reads, exchanges, computes and writes.

Both sides of a transfer announce it, and each finishes only on hearing the other. So a send
waits for its recv, and both see a disagreement.
"""

import functools
from importlib import import_module
from typing import Any, NamedTuple

import numpy

from . import findings, memory
from .memory import Access
from .nccl_links import Connection

# Apart from the communicators' own tables, so that a mistake there shows.
#: By NCCL's number: the name and the size.
DATA_TYPES = (
    ("int8", 1),
    ("uint8", 1),
    ("int32", 4),
    ("uint32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("bfloat16", 2),
    ("float8_e4m3fn", 1),
    ("float8_e5m2", 1),
)
OPS = ("SUM", "PROD", "MAX", "MIN", "AVG")
#: NCCL's MAX and MIN are C's fmax and fmin, which drop a NaN.
_COMBINE = (numpy.add, numpy.multiply, numpy.fmax, numpy.fmin, numpy.add)
#: NCCL chooses an algorithm by size. Its limits depend on the hardware, so these are only typical.
TREE_BELOW, NVLS_FROM = 64 << 10, 1 << 20


class NcclCall(NamedTuple):
    """An entry of the call log. What a call does not take is None."""

    name: str
    rank: int | None = None
    count: int | None = None  # type: ignore[assignment]  # hides tuple.count
    datatype: int | None = None
    op: int | None = None
    #: Or the root.
    peer: int | None = None
    stream: int | None = None
    source: int | None = None
    destination: int | None = None


def _reduced(parts: list[bytes], datatype: int, op: int) -> bytes:
    name, averages = DATA_TYPES[datatype][0], OPS[op] == "AVG"
    if "int" in name:
        total = functools.reduce(_COMBINE[op], [numpy.frombuffer(part, name) for part in parts])
        if averages:  # the sum has wrapped by now, as NCCL's does
            total = (total - numpy.fmod(total, len(parts))) // len(parts)
        return bytes(total.tobytes())
    torch = import_module("torch")
    dtype = getattr(torch, name)
    wide = torch.float64 if name == "float64" else torch.float32
    arrays = [torch.frombuffer(bytearray(part), dtype=dtype).to(wide).numpy() for part in parts]
    with numpy.errstate(all="ignore"):
        total = functools.reduce(_COMBINE[op], [a / len(parts) if averages else a for a in arrays])
    return bytes(torch.from_numpy(total).to(dtype).view(torch.uint8).numpy().tobytes())


def _describe(header: list[Any]) -> str:
    name, count, datatype, op, root = header
    text = f"{name} of {count} {DATA_TYPES[datatype][0]}"
    return text + ("" if op is None else f" by {OPS[op]}") + ("" if root is None else f" at {root}")


class Transfer:
    """One rank's part in a send, a recv or a collective."""

    def __init__(self, call: NcclCall, links: list[Connection], index: int) -> None:
        self.call, self.links, self._index = call, links, index
        self.is_collective = call.name not in ("send", "recv")
        assert call.count is not None and call.datatype is not None
        self._size = call.count * DATA_TYPES[call.datatype][1]
        root = call.peer if self.is_collective else None
        self._header = [call.name, call.count, call.datatype, call.op, root]
        self.peers = list(range(len(links))) if self.is_collective else [call.peer or 0]
        self._heard: dict[int, tuple[Any, bytes]] = {}
        self._read: Access | None = None
        self._written: Access | None = None

    def route(self) -> tuple[str, int | None]:
        """What has to be connected first: an algorithm, or one direction to one peer."""
        name = self.call.name
        if not self.is_collective:
            return name, self.call.peer
        size = self._size * (len(self.links) if name in ("allGather", "reduceScatter") else 1)
        if name not in ("broadcast", "reduce") and size >= NVLS_FROM:
            return "nvls", None
        return "tree" if name == "allReduce" and size < TREE_BELOW else "ring", None

    def locate(self) -> list[Access]:
        """The memory that it touches. Raises Violation if that is not its GPU's to touch."""
        call, ranks = self.call, len(self.links)
        is_root = call.peer == call.rank
        reads = {"recv": 0, "broadcast": is_root, "reduceScatter": ranks}.get(call.name, 1)
        writes = {"send": 0, "reduce": is_root, "allGather": ranks}.get(call.name, 1)
        self._read = self._locate(call.source, reads * self._size, writes=False)
        self._written = self._locate(call.destination, writes * self._size, writes=True)
        if self._read and self._written and self._read.allocation is self._written.allocation:
            own_part = (call.rank or 0) * self._size
            in_place = {"allGather": own_part, "reduceScatter": -own_part}.get(call.name, 0)
            source, destination = self._read.region, self._written.region
            if source.overlaps(destination) and source.start - destination.start != in_place:
                raise findings.record(f"the buffers of {call.name} overlap without being in place")
        return [access for access in (self._read, self._written) if access]

    def _locate(self, pointer: int | None, size: int, writes: bool) -> Access | None:
        if not size:
            return None
        access = memory.locate(pointer or 0, size, writes, self.call.name)
        if access.allocation.index not in (None, self._index):
            raise findings.record(
                f"{self.call.name} on GPU {self._index} was given memory of GPU "
                f"{access.allocation.index}"
            )
        return access

    def announce(self) -> None:
        name, size = self.call.name, self._size
        data = bytes(self._read.bytes()) if self._read else b""
        for peer in self.peers:
            part = data[peer * size : (peer + 1) * size] if name == "reduceScatter" else data
            is_needed = name != "reduce" or peer == self.call.peer
            topic = "collective" if self.is_collective else name
            self.links[peer].post(topic, self._header, part if is_needed else b"")

    def listen(self) -> list[int]:
        """The ranks that it still waits for. The transfers of a group must be asked in order."""
        topic = {"send": "recv", "recv": "send"}.get(self.call.name, "collective")
        for peer in self.peers:
            if peer not in self._heard and (queue := self.links[peer].inbox[topic]):
                self._heard[peer] = queue.popleft()
        return [p for p in self.peers if p not in self._heard or not self.links[p].is_flushed]

    def disagreement(self) -> str | None:
        first = 0 if self.is_collective else 1
        for peer, (header, _) in self._heard.items():
            if header[first:] != self._header[first:]:
                return (
                    f"mismatched calls: rank {self.call.rank} posted {_describe(self._header)}, "
                    f"and rank {peer} {_describe(header)}"
                )
        return None

    def spoil(self) -> None:
        if self._written is not None:
            numpy.frombuffer(self._written.bytes(), "uint8")[:] = memory.POISON

    def deliver(self) -> None:
        if self._written is None:
            return
        parts = [self._heard[peer][1] for peer in self.peers]
        if self.call.op is None:
            self._written.bytes()[:] = b"".join(parts)
        else:
            self._written.bytes()[:] = _reduced(parts, self.call.datatype or 0, self.call.op)
