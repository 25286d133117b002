"""Stands in for the module `cupy.cuda.nccl`, between threads or processes of one machine.

It is stricter than NCCL in one way: a call blocks its thread until the peers have made theirs,
where NCCL would block only the stream. `calls` and `faults` are not CuPy's.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from . import findings, gpus, memory, nccl_links, streams
from .binding_check import as_c, check_with_real_nccl
from .nccl_transfers import DATA_TYPES, OPS, NcclCall, Transfer

available = True

NCCL_INT8 = NCCL_CHAR = 0
NCCL_UINT8 = 1
NCCL_INT32 = NCCL_INT = 2
NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = 3, 4, 5
NCCL_FLOAT16 = NCCL_HALF = 6
NCCL_FLOAT32 = NCCL_FLOAT = 7
NCCL_FLOAT64 = NCCL_DOUBLE = 8
NCCL_BFLOAT16 = 9
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)

_CUDA_ERROR, _INTERNAL_ERROR, _INVALID_ARGUMENT, _INVALID_USAGE, _REMOTE_ERROR = 1, 3, 4, 5, 6
_STATUSES = (
    "SUCCESS",
    "UNHANDLED_CUDA_ERROR",
    "SYSTEM_ERROR",
    "INTERNAL_ERROR",
    "INVALID_ARGUMENT",
    "INVALID_USAGE",
    "REMOTE_ERROR",
)
_ID_SIZE = 128
_TRANSFERS = ("send", "recv", "allReduce", "reduceScatter", "allGather", "reduce", "broadcast")
_C_TYPES = {"count": "size_t", "datatype": "int", "op": "int", "peer": "int"}
_Method = TypeVar("_Method", bound=Callable[..., None])

#: The latest calls in this process, oldest first, apart from queries. Creation is "init".
calls: deque[NcclCall] = deque(maxlen=streams.LOG_LENGTH)


class NcclError(RuntimeError):
    def __init__(self, status: int, detail: str = "simulated") -> None:
        super().__init__(f"NCCL_ERROR_{_STATUSES[status]}: {detail}")
        self.status, self._detail = status, detail

    def __reduce__(self) -> Any:
        return NcclError, (self.status, self._detail)


class Faults:
    """Switches for every communicator of this process."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sticky: set[str] = set()
        #: How many calls are stuck now.
        self.stuck = 0
        #: Set it to a status, such as 6, for `check_async_error` to raise that.
        self.async_error: int | None = None
        #: Whether each transfer leaves its stream held: see `MockStream.hold`.
        self.hold_streams = False

    def stick(self, *names: str) -> None:
        """These calls block until `release`, whatever is aborted. By default, every transfer;
        "init", "abort" and "destroy" can be named too."""
        if unknown := set(names) - {*_TRANSFERS, "init", "abort", "destroy"}:
            raise ValueError(f"no NCCL call is named {', '.join(sorted(unknown))}")
        with self._changed:
            self._sticky.update(names or _TRANSFERS)

    def release(self) -> None:
        """Turn every switch off, and let stuck calls and held streams go on."""
        with self._changed:
            self._sticky.clear()
            self.async_error, self.hold_streams = None, False
            self._changed.notify_all()
        streams.release_all()

    def _pass(self, name: str) -> None:
        with self._changed:
            if name not in self._sticky:
                return
            self.stuck += 1
            try:
                self._changed.wait_for(lambda: name not in self._sticky)
            finally:
                self.stuck -= 1


faults = Faults()


class _Group(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.posted: list[_Posted] = []


_Posted = tuple["NcclCommunicator", Transfer, streams.MockStream]
_group = _Group()


def get_version() -> int:
    return 23207


get_build_version = get_version


def get_unique_id() -> bytes:
    return os.urandom(_ID_SIZE)


def groupStart() -> None:
    calls.append(NcclCall("groupStart"))
    _group.depth += 1


def groupEnd() -> None:
    calls.append(NcclCall("groupEnd"))
    if not _group.depth:
        raise NcclError(_INVALID_USAGE, "groupEnd without groupStart on this thread")
    _group.depth -= 1
    if not _group.depth:
        posted, _group.posted = _group.posted, []
        _run(posted)


def _run(posted: list[_Posted]) -> None:
    """All the transfers advance together."""
    with ExitStack() as stack:
        communicators = dict.fromkeys(communicator for communicator, _, _ in posted)
        for communicator in communicators:
            communicator._enter()
            stack.callback(communicator._in_use.release)
        _enqueue(posted)
        for _, transfer, _ in posted:
            faults._pass(transfer.call.name)
        for _, transfer, _ in posted:
            transfer.announce()
        nccl_links.advance(
            (link for communicator in communicators for link in communicator._links),
            lambda: sum(not each._has_finished(transfer) for each, transfer, _ in posted) == 0,
        )
        for _, transfer, _ in posted:
            if disagreement := transfer.disagreement():
                findings.record(disagreement)
                raise NcclError(_INVALID_USAGE, disagreement)
            transfer.deliver()


def _enqueue(posted: list[_Posted]) -> None:
    # A group waits for all its streams on a GPU, and they all wait for it.
    for index in {stream.device_index for _, _, stream in posted}:
        here = [(transfer, s) for _, transfer, s in posted if s.device_index == index]
        involved = [stream for _, stream in here]
        streams.join(involved)
        for transfer, stream in here:
            memory.enqueue(stream, f"nccl {transfer.call.name}", transfer.locate())
            if faults.hold_streams:
                stream.hold()
            streams.join(involved)


def _checked(method: _Method) -> _Method:
    @functools.wraps(method)
    def checked(self: "NcclCommunicator", /, *args: Any, **kwargs: Any) -> None:
        check_with_real_nccl(method.__name__, *args, **kwargs)
        method(self, *args, **kwargs)

    return cast(_Method, checked)


class NcclCommunicator:
    """On the current GPU. Creating it blocks until every rank has come."""

    def __init__(self, ndev: int, commId: bytes, rank: int, config: None = None) -> None:
        self._links: list[nccl_links.Connection] = []
        self._size, self._rank = as_c("int", ndev), as_c("int", rank)
        if type(commId) is not bytes or config is not None:
            raise TypeError(f"expected an id of bytes and no config, not {commId!r} and {config!r}")
        calls.append(NcclCall("init", self._rank, self._size))
        if len(commId) != _ID_SIZE or not 0 <= self._rank < self._size:
            raise NcclError(_INVALID_ARGUMENT, f"rank {rank} of {ndev}, id of {len(commId)} bytes")
        self._index = gpus.current.index
        self._in_use, self._freeing = threading.Lock(), threading.Lock()
        self._freed_by: str | None = None
        self._abandoned_by: int | None = None
        faults._pass("init")
        uuid = gpus.uuid_of(self._index)
        try:
            self._links = nccl_links.connect(commId, self._size, self._rank, uuid)
        except ValueError as error:
            raise NcclError(_INVALID_USAGE, str(error)) from None
        except ConnectionError as error:
            raise NcclError(_REMOTE_ERROR, str(error)) from None

    def rank_id(self) -> int:
        self._check_live("rank_id")
        return self._rank

    def size(self) -> int:
        self._check_live("size")
        return self._size

    def device_id(self) -> int:
        self._check_live("device_id")
        return self._index

    @_checked
    def send(self, sendbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._post("send", count, datatype, stream, source=sendbuf, peer=peer)

    @_checked
    def recv(self, recvbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._post("recv", count, datatype, stream, destination=recvbuf, peer=peer)

    @_checked
    def allReduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int
    ) -> None:
        self._post("allReduce", count, datatype, stream, source=sendbuf, destination=recvbuf, op=op)

    @_checked
    def reduceScatter(
        self, sendbuf: int, recvbuf: int, recvcount: int, datatype: int, op: int, stream: int
    ) -> None:
        buffers = {"source": sendbuf, "destination": recvbuf}
        self._post("reduceScatter", recvcount, datatype, stream, op=op, **buffers)

    @_checked
    def allGather(self, sendbuf: int, recvbuf: int, count: int, datatype: int, stream: int) -> None:
        self._post("allGather", count, datatype, stream, source=sendbuf, destination=recvbuf)

    @_checked
    def reduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, root: int, stream: int
    ) -> None:
        buffers = {"source": sendbuf, "destination": recvbuf}
        self._post("reduce", count, datatype, stream, op=op, peer=root, **buffers)

    @_checked
    def broadcast(
        self, sendbuff: int, recvbuff: int, count: int, datatype: int, root: int, stream: int
    ) -> None:
        buffers = {"source": sendbuff, "destination": recvbuff}
        self._post("broadcast", count, datatype, stream, peer=root, **buffers)

    def check_async_error(self) -> None:
        """Raises if a peer has died, or has left while a call waits for it."""
        self._check_live("check_async_error")
        if (status := faults.async_error) is not None:
            raise NcclError(status, "an injected asynchronous error")
        for peer, link in enumerate(self._links):
            link.pump()
            if self._freed_by is None and (link.has_died or peer == self._abandoned_by):
                raise NcclError(_REMOTE_ERROR, f"rank {peer} is gone")

    def abort(self) -> None:
        """From any thread. A call in progress then raises."""
        self._free("abort")
        streams.release_all()

    def destroy(self) -> None:
        if self._in_use.locked():
            findings.record(f"rank {self._rank} was destroyed during a call; only abort ends one")
        self._free("destroy")

    def __del__(self) -> None:
        for link in self._links:
            link.close()

    def _free(self, name: str) -> None:
        calls.append(NcclCall(name, self._rank))
        if not self._freeing.acquire(blocking=False):
            findings.record(
                f"rank {self._rank}'s handle was freed twice, the second time by {name}"
            )
            return
        faults._pass(name)
        self._freed_by = name
        for link in self._links:
            link.close()

    def _check_live(self, name: str) -> None:
        if self._freed_by is not None:
            message = f"{name} used rank {self._rank}'s handle after {self._freed_by}"
            findings.record(message)
            raise NcclError(_INVALID_ARGUMENT, message)

    def _enter(self) -> None:
        self._check_live("groupEnd")
        if not self._in_use.acquire(blocking=False):
            raise findings.record(f"two threads called rank {self._rank}'s communicator at once")

    def _post(self, name: str, count: int, datatype: int, handle: int, **others: int) -> None:
        given = {"count": count, "datatype": datatype, "stream": handle, **others}
        fields = {key: as_c(_C_TYPES.get(key, "intptr_t"), value) for key, value in given.items()}
        call = NcclCall(name, self._rank, **fields)
        calls.append(call)
        self._check_live(name)
        for key, limit in (("datatype", len(DATA_TYPES)), ("op", len(OPS)), ("peer", self._size)):
            if not 0 <= fields.get(key, 0) < limit:
                raise NcclError(_INVALID_ARGUMENT, f"{name} was given {fields[key]} as its {key}")
        stream = streams.from_handle(fields["stream"], self._index)
        if stream is None or stream.device_index != self._index:
            raise NcclError(_CUDA_ERROR, f"{handle:#x} is not a stream of GPU {self._index}")
        transfer = Transfer(call, self._links, self._index)
        if transfer.is_collective and not count:
            return  # NCCL drops these, though not an empty send or recv
        if _group.depth:
            transfer.locate()
            _group.posted.append((self, transfer, stream))
        else:
            _run([(self, transfer, stream)])

    def _has_finished(self, transfer: Transfer) -> bool:
        if self._freed_by is not None:
            raise NcclError(_INTERNAL_ERROR, f"{transfer.call.name} was ended by {self._freed_by}")
        ended = [peer for peer in transfer.peers if self._links[peer].has_ended]
        awaited = transfer.listen()
        self._abandoned_by = next((peer for peer in awaited if peer in ended), self._abandoned_by)
        return not awaited
