"""The checks of the conformance suite. Each runs on all members at once.

Transfers follow one order that all members share, because a send may wait for its receive.
"""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy

from ...errors import ChannelError
from ...platform.reduce_op import ReduceOp
from .cases import (
    COLLECTIVES,
    REDUCTIONS,
    Collective,
    directed_pairs,
    offset,
    ops_for,
    plain,
    sample,
    strided,
    transfer,
    transposed,
    written_late,
)
from .member import Member, require

_Function = Callable[[Member], None]

_COMMON_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
_RARE_DTYPES = (
    *("bool", "int16", "uint16", "uint32", "uint64"),
    *("complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
)
#: Of float32: 12 MB, and no multiple of a likely chunk.
_LARGE = 3_000_017


class Check(NamedTuple):
    function: _Function
    groups: tuple[str, ...]
    #: Whether it leaves the communicator destroyed.
    is_final: bool
    #: Whether the communicator is built with `use_communication_streams`.
    overlaps: bool


CHECKS: dict[str, Check] = {}


def _check(*groups: str, overlaps: bool = False) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        is_final = "destroy" in groups or not groups
        CHECKS[function.__name__] = Check(function, groups, is_final, overlaps)
        return function

    return register


def _on_new_stream(member: Member) -> Any:
    streams = member.streams
    return nullcontext() if streams is None else streams.stream(streams.Stream())


def _expect_channel_error(what: str, function: Callable[..., Any], *arguments: Any) -> None:
    try:
        function(*arguments)
    except ChannelError:
        return
    except Exception as error:
        raise AssertionError(f"{what} raised {error!r}, which is not a ChannelError") from None
    raise AssertionError(f"{what} returned, and should have raised ChannelError")


def _in_background(function: Callable[[], Any]) -> "Future[Any]":
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tensorwire-conformance", daemon=True).start()
    return future


@_check("p2p", "collectives", "graph")
def ranks(member: Member) -> None:
    found = [member.call("get_rank", handle) for handle in member.handles]
    require(sorted(found) == list(range(member.size)), f"get_rank gives the members {found}")
    own = found[member.index]
    require(member.rank == own, f"get_self_rank is {member.rank}, and get_rank says {own}")
    size = member.call("get_world_size")
    require(size == member.size, f"get_world_size is {size}, not {member.size}")
    handles = member.call("get_actor_handles")
    is_same = len(handles) == member.size and all(handle in handles for handle in member.handles)
    require(is_same, f"get_actor_handles gives {handles}, not {member.handles}")


@_check("p2p", "graph")
def send_recv(member: Member) -> None:
    transfer(member, (7, 5))


@_check("p2p", "graph")
def send_order(member: Member) -> None:
    """Messages of one size arrive in order, and a later one leaves an earlier one alone."""
    for is_sender, peer, seed in directed_pairs(member):
        messages = [numpy.arange(6) + 10 * number + seed for number in range(20)]
        if is_sender:
            for message in messages:
                member.call("send", member.array(message), peer)
            continue
        received = [member.recv((6,), "float32", peer) for _ in messages]
        for number, message in enumerate(messages):
            member.expect(received[number], message, f"message {number} from rank {peer}")


@_check("p2p")
def recv_without_allocator(member: Member) -> None:
    """Every other check gives one, which a communicator is free to ignore."""
    for is_sender, peer, seed in directed_pairs(member):
        if is_sender:
            member.call("send", member.array(sample(seed, (9,))), peer)
        else:
            received = member.call("recv", (9,), member.dtype("float32"), peer)
            member.expect(received, sample(seed, (9,)), f"the array from rank {peer}")


@_check("p2p", "graph")
def enqueue_recv(member: Member) -> None:
    transfer(member, (7, 5), method="enqueue_recv")


@_check("p2p", "graph")
def snapshot(member: Member) -> None:
    """The sender may overwrite its array as soon as send has returned."""
    for length, (is_sender, peer, seed) in itertools.product((16, 100_000), directed_pairs(member)):
        values = sample(seed, (length,))
        if is_sender:
            array = member.array(values)
            member.call("send", array, peer)
            member.expect(array, values, "an array that has been sent")
            array[...] = 77
        else:
            time.sleep(0.03)
            received = member.recv((length,), "float32", peer)
            member.expect(received, values, f"an array that rank {peer} overwrote after sending")


@_check("p2p", "graph")
def send_dtypes(member: Member) -> None:
    for dtype in filter(member.has_dtype, _COMMON_DTYPES):
        transfer(member, (3, 7), dtype)


@_check("p2p", "rare_dtypes")
def send_rare_dtypes(member: Member) -> None:
    for dtype in filter(member.has_dtype, _RARE_DTYPES):
        transfer(member, (3, 7), dtype)


@_check("p2p", "graph")
def send_empty_and_0d(member: Member) -> None:
    for shape in ((0,), (), (3, 0, 2), (4,)):  # the last shows that both ends are still in step
        transfer(member, shape)


@_check("p2p", "graph")
def send_large(member: Member) -> None:
    transfer(member, (_LARGE,))


@_check("p2p", "layouts")
def send_layouts(member: Member) -> None:
    for is_sender, peer, seed in directed_pairs(member):
        values = sample(seed, (4, 6))
        cases = [
            (lay.__name__, lay(member, values, "float32"), values)
            for lay in (transposed, strided, offset)
        ]
        row = member.array(values)[0]
        is_torch = member.library == "torch"
        repeated = row.expand(4, 6) if is_torch else numpy.broadcast_to(row, (4, 6))
        cases.append(("expanded", repeated, numpy.broadcast_to(values[0], (4, 6))))
        for layout, array, expected in cases:
            if is_sender:
                member.call("send", array, peer)
            else:
                member.expect(member.recv((4, 6), "float32", peer), expected, f"the {layout} array")


@_check("p2p", "streams", "graph")
def send_on_current_stream(member: Member) -> None:
    """And what recv returns is complete, so it can be read from another stream with no wait."""
    for is_sender, peer, seed in directed_pairs(member):
        values = sample(seed, (64, 64))
        with _on_new_stream(member):
            if is_sender:
                member.call("send", written_late(member, values, "float32"), peer)
                continue
            received = member.recv(values.shape, "float32", peer)
        member.expect(received, values, "an array sent and received on side streams")


def _make_collective_check(name: str) -> None:
    def check(member: Member) -> None:
        ops = list(ReduceOp) if name in REDUCTIONS else [ReduceOp.SUM]
        roots = range(member.size if name in ("broadcast", "reduce") else 1)
        for op, root in itertools.product(ops, roots):
            Collective(member, name, op=op, root=root).run()

    check.__name__ = name
    _check("collectives", "graph")(check)


for _name in COLLECTIVES:
    _make_collective_check(_name)


@_check("collectives", "graph")
def in_place(member: Member) -> None:
    for op in ReduceOp:
        Collective(member, "allreduce", op=op).run(lay_output=None)


@_check("collectives", "graph")
def inputs_unchanged(member: Member) -> None:
    for name in COLLECTIVES:
        collective = Collective(member, name, op=ReduceOp.AVG)
        member.expect(collective.run(), collective.input, f"the input of {name}, afterwards,")


def _try_dtypes(member: Member, dtypes: Sequence[str]) -> None:
    for dtype, name in itertools.product(filter(member.has_dtype, dtypes), COLLECTIVES):
        for op in ops_for(dtype) if name in REDUCTIONS else [ReduceOp.SUM]:
            Collective(member, name, dtype=dtype, op=op).run()


@_check("collectives", "graph")
def collective_dtypes(member: Member) -> None:
    _try_dtypes(member, _COMMON_DTYPES)


@_check("collectives", "rare_dtypes")
def collective_rare_dtypes(member: Member) -> None:
    _try_dtypes(member, _RARE_DTYPES)


@_check("collectives", "graph")
def collective_empty_and_0d(member: Member) -> None:
    for name in COLLECTIVES:
        Collective(member, name, (0, 3)).run()
        Collective(member, name, None if name in ("reducescatter", "alltoall") else ()).run()


@_check("collectives", "graph")
def collective_large(member: Member) -> None:
    for name in COLLECTIVES:
        Collective(member, name, (_LARGE // member.size * member.size,)).run()


@_check("collectives", "layouts")
def collective_layouts(member: Member) -> None:
    layouts = (transposed, plain), (plain, transposed), (strided, offset), (offset, strided)
    for name, (lay_input, lay_output) in itertools.product(COLLECTIVES, layouts):
        collective = Collective(member, name)
        collective.what += f", from {lay_input.__name__} into {lay_output.__name__},"
        collective.run(lay_input, lay_output)


@_check("collectives", "streams", "graph")
def collective_on_current_stream(member: Member) -> None:
    for name in COLLECTIVES:
        with _on_new_stream(member):
            Collective(member, name).run(lay_input=written_late)


@_check("p2p", "streams", "graph", overlaps=True)
def communication_streams(member: Member) -> None:
    """As a graph overlaps transfers with computation: ordered by events and nothing else."""
    streams, communicator = member.streams, member.communicator
    before = streams and streams.current_stream()
    for method, (is_sender, peer, seed) in itertools.product(
        ("recv", "enqueue_recv"), directed_pairs(member)
    ):
        values = sample(seed, (64, 64))
        array: Any = written_late(member, values, "float32") if is_sender else None
        with communicator.send_stream if is_sender else communicator.recv_stream:
            own = streams and streams.current_stream()
            if is_sender:
                _order(streams, before, own)
                member.call("send", array, peer)
            else:
                array = member.recv(values.shape, "float32", peer, method)
        now = streams and streams.current_stream()
        require(now == before, "leaving send_stream or recv_stream left another stream current")
        if is_sender or method == "enqueue_recv":
            _order(streams, own, before)
        if is_sender:
            array[...] = 77
        else:
            member.expect(array, values, f"the result of {method} under recv_stream")
            _order(streams, before, own)  # before its memory goes back to that stream


def _order(streams: Any, first: Any, second: Any) -> None:
    if streams is not None:
        event = streams.Event()
        event.record(first)
        second.wait_event(event)


@_check("p2p", "destroy", "graph")
def destroy_releases_recv(member: Member) -> None:
    if member.rank != 0:
        return
    is_destroying = threading.Event()

    def destroy_soon() -> None:
        time.sleep(0.2)
        is_destroying.set()
        member.call("destroy")

    destroyed = _in_background(destroy_soon)
    _expect_channel_error("a recv that destroy cut short", member.recv, (4,), "float32", 1)
    require(is_destroying.is_set(), "recv gave up on a silent peer before destroy was called")
    destroyed.result()


@_check("p2p", "collectives", "destroy", "graph")
def destroy_repeats(member: Member) -> None:
    for destroyed in [_in_background(member.communicator.destroy) for _ in range(4)]:
        destroyed.result()
    member.call("destroy")


@_check("p2p", "destroy", "graph")
def send_after_destroy(member: Member) -> None:
    member.call("destroy")
    peer = (member.rank + 1) % member.size
    _expect_channel_error("send after destroy", member.call, "send", member.blank((4,)), peer)
    _expect_channel_error("recv after destroy", member.recv, (4,), "float32", peer)


@_check("collectives", "destroy", "graph")
def collective_after_destroy(member: Member) -> None:
    collectives = [Collective(member, name) for name in COLLECTIVES]
    member.call("destroy")
    for collective in collectives:
        _expect_channel_error(f"{collective.name} after destroy", collective.run)


@_check()
def peer_death(member: Member) -> None:
    """The suite kills the last member's process while the others wait for it."""
    if member.index != member.size - 1:
        peer = member.call("get_rank", member.handles[-1])
        _expect_channel_error("recv from a dead peer", member.recv, (4,), "float32", peer)
