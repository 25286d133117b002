"""Stands in for the module `cupy.cuda.nccl`, between threads or processes of one machine.

As with NCCL, a call returns once it is on its stream, and the stream then waits for the peers.
Only the first use of a connection blocks the host. `calls` and `faults` are not CuPy's.
"""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

from . import backlog, counts, findings, gpus, memory, nccl_links, streams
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
#: For a send and a recv: this end of its connection, and the peer's.
_ENDS = {"send": ("send", "recv"), "recv": ("recv", "send")}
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
        #: Whether each launch stays unfinished, and its stream held: see `MockStream.hold`.
        self.hold_streams = False
        #: Whether a peer's end is an error within a host too. NCCL sees it only over a network.
        self.reports_deaths = False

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
            self.async_error, self.hold_streams, self.reports_deaths = None, False, False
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


@functools.cache
def _host() -> str:
    """NCCL reads it once in a process, for its first communicator."""
    return os.environ.get("NCCL_HOSTID", "")


def _reports_end_of(link: nccl_links.Connection) -> bool:
    return link.is_remote or faults.reports_deaths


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
        with streams.lock:
            counts.total.nccl_groups += 1
        _launch(posted)


def _launch(posted: list[_Posted]) -> None:
    with ExitStack() as stack:
        communicators = dict.fromkeys(communicator for communicator, _, _ in posted)
        for communicator in communicators:
            communicator._enter()
            stack.callback(communicator._in_use.release)
        for _, transfer, _ in posted:
            faults._pass(transfer.call.name)
        _connect(posted)
        with streams.lock:
            for communicator, transfer, _ in posted:
                communicator._check_not_ended(transfer)
            for index in dict.fromkeys(stream.device_index for _, _, stream in posted):
                _Kernel([each for each in posted if each[2].device_index == index])


def _connect(posted: list[_Posted]) -> None:
    """Blocks the host until the peers' hosts have come to the same new routes."""
    awaited = []
    for communicator, transfer, _ in posted:
        if (route := transfer.route()) in communicator._routes:
            continue
        communicator._routes.add(route)
        mine, theirs = _ENDS.get(route[0], ("all", "all"))
        for peer in set(transfer.peers) - {communicator._rank}:
            communicator._links[peer].post(f"connect {mine}", None)
            awaited.append((communicator, transfer, peer, f"connect {theirs}"))

    def is_connected() -> bool:
        for entry in awaited[:]:
            communicator, transfer, peer, topic = entry
            communicator._check_not_ended(transfer)
            link = communicator._links[peer]
            has_ended = link.has_ended
            if link.inbox[topic] and (link.is_flushed or has_ended):
                link.inbox[topic].popleft()
                awaited.remove(entry)
            elif has_ended and _reports_end_of(link):
                raise NcclError(_REMOTE_ERROR, f"rank {peer} is gone")
        return not awaited

    if awaited:
        with streams.lock:
            counts.total.nccl_connections += 1
        nccl_links.advance({each._links[peer] for each, _, peer, _ in awaited}, is_connected)


class _Kernel:
    """One launch on one GPU. Its transfers advance together. It waits for all their streams, and
    they all wait for it."""

    def __init__(self, posted: list[_Posted]) -> None:
        self._transfers = [(communicator, transfer) for communicator, transfer, _ in posted]
        self._communicators = {communicator for communicator, _, _ in posted}
        self._links = [link for each in self._communicators for link in each._links]
        involved = list(dict.fromkeys(stream for _, _, stream in posted))
        first = involved[0]
        self._lag = first.dice("lag").random() * streams.State.lag_seconds
        self._start: float | None = None
        self._has_announced = False
        streams.join(involved)
        after, accesses = dict(first.clock), []
        for _, transfer, stream in posted:
            accesses += (own := transfer.locate())
            memory.declare(stream, f"nccl {transfer.call.name}", own)
            streams.join(involved)
        work = backlog.Work(first, self._step)
        work.tick, work.after = after[first] + 1, after
        work.watchers += [link.watch for link in self._links]
        if faults.hold_streams:
            first.hold()
            streams.join(involved)
        self._clock = dict(first.clock)
        for communicator in self._communicators:  # its launches run in order, on any streams
            streams.merge(after, communicator._launched)
            communicator._launched = {first: work.tick}
        counts.total.nccl_launches += 1
        counts.total.nccl_calls += len(posted)
        memory.postpone(work, accesses)

    def _step(self) -> bool:
        if any(each._ended_by for each in self._communicators):
            counts.total.nccl_aborted += 1
            for _, transfer in self._transfers:
                transfer.spoil()
            return True
        self._start = self._start or time.monotonic() + self._lag
        if time.monotonic() < self._start:
            return False
        if not self._has_announced:
            self._has_announced = True
            for _, transfer in self._transfers:
                transfer.announce()
        for link in self._links:
            link.pump()
        unfinished = sum(not each._has_finished(transfer) for each, transfer in self._transfers)
        if unfinished or streams.is_held(self._clock):
            return False
        for communicator, transfer in self._transfers:
            if disagreement := transfer.disagreement():
                findings.record(disagreement)
                communicator._mismatch = disagreement
                transfer.spoil()
            else:
                transfer.deliver()
        return True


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
        self._ended_by: str | None = None
        self._abandoned_by: int | None = None
        self._mismatch: str | None = None
        self._launched: streams.Clock = {}
        self._routes: set[tuple[str, int | None]] = set()
        if os.environ.get("NCCL_RUNTIME_CONNECT") == "0":  # which leaves sends and receives lazy
            self._routes = {(algorithm, None) for algorithm in ("tree", "ring", "nvls")}
        faults._pass("init")
        uuid = gpus.uuid_of(self._index)
        try:
            self._links = nccl_links.connect(commId, self._size, self._rank, uuid, _host())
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
        """Raises if a peer on another host has died, or left work waiting for it."""
        self._check_live("check_async_error")
        if (status := faults.async_error) is not None:
            raise NcclError(status, "an injected asynchronous error")
        if self._mismatch is not None:
            raise NcclError(_INVALID_USAGE, self._mismatch)
        for peer, link in enumerate(self._links):
            if not _reports_end_of(link):
                continue
            link.pump()
            if self._freed_by is None and (link.has_died or peer == self._abandoned_by):
                raise NcclError(_REMOTE_ERROR, f"rank {peer} is gone")

    def abort(self) -> None:
        """Ends its unfinished work, which leaves poison in the buffers that it was to fill. That
        work must get its turn first, so this waits for whatever is ahead of it."""
        self._free("abort")

    def revoke(self) -> None:
        """NCCL's `ncclCommRevoke`, which CuPy lacks. It ends work as `abort` does, and a call that
        is blocked then raises. It frees nothing, so a thread may be inside."""
        calls.append(NcclCall("revoke", self._rank))
        self._check_live("revoke")
        self._end("revoke")

    def destroy(self) -> None:
        """Waits for its work."""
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
        if self._in_use.locked():
            findings.record(
                f"{name} of rank {self._rank}'s blocking communicator while a thread is inside it"
            )
        faults._pass(name)
        self._freed_by = name
        if name == "abort":
            self._end(name)
        streams.wait_unseen(self._launched)
        for link in self._links:
            link.close()

    def _end(self, name: str) -> None:
        with streams.lock:
            self._ended_by = name
            streams.release_all()
            streams.wait_unseen(self._launched)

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
            _launch([(self, transfer, stream)])

    def _check_not_ended(self, transfer: Transfer) -> None:
        if cause := self._ended_by or self._freed_by:
            raise NcclError(_INTERNAL_ERROR, f"{transfer.call.name} was ended by {cause}")

    def _has_finished(self, transfer: Transfer) -> bool:
        ended = [peer for peer in transfer.peers if self._links[peer].has_ended]
        awaited = transfer.listen()
        self._abandoned_by = next((peer for peer in awaited if peer in ended), self._abandoned_by)
        return not awaited
