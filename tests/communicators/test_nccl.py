"""NcclCommunicator's own code, on the simulated GPU and the mock NCCL."""

import math
import os
import pickle
import weakref
from concurrent import futures
from unittest import mock

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.channels.communicators.nccl import cupy_binding, pending, warm_up
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.communicators.nccl.device import find_device
from tensorwire.channels.platform import current_host
from tensorwire.channels.platform.reduce_op import ReduceOp

from .members import begin
from .simulated_pair import MAX_WAIT, on_both, pair, until  # noqa: F401

TRANSFERS = ("send", "recv", "allReduce", "allGather", "reduceScatter", "reduce", "broadcast")


def every_call(me, communicator):
    x, one, two, four = (me.torch.ones(length, device="sim") for length in (2, 1, 2, 4))
    if me.rank == 0:
        communicator.send(x, 1)
    else:
        communicator.enqueue_recv((2,), x.dtype, 0)
    communicator.allreduce(x, two, ReduceOp.SUM)
    communicator.allgather(x, four)
    communicator.reducescatter(x, one, ReduceOp.MAX)
    communicator.broadcast(x, two, 1)
    communicator.reduce(x, two, ReduceOp.MIN, 1)
    communicator.alltoall(x, two)


@on_both
def test_any_layout_is_sent_and_received_into(me):
    communicator, torch = me.join(), me.torch
    grid = torch.arange(12.0).reshape(3, 4)
    views = [
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x[1, :1].expand(50, 50),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.requires_grad_() * 2,
    ]
    for view in views:
        expected = view(grid.clone()).detach()
        if me.rank == 0:
            communicator.send(view(grid.to("sim")), 1)
            continue
        wide = torch.zeros(*expected.shape, 2, dtype=expected.dtype, device="sim")
        got = communicator.recv(expected.shape, expected.dtype, 0, lambda *_, w=wide: w[..., 0])
        assert torch.equal(got.cpu(), expected)
        assert not wide[..., 1].cpu().any()


@on_both
def test_buffers_may_overlap(me):
    communicator, first = me.join(), 10 * me.rank

    def fresh():
        return me.tensor([first, first + 1, first + 2, first + 3])

    x = fresh()
    communicator.allreduce(x[:3], x[1:], ReduceOp.SUM)
    assert x.tolist() == [first, 10, 12, 14]
    x = fresh()
    communicator.alltoall(x, x)
    assert x.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][me.rank]
    for start in (0, 1, 2):  # one of which is NCCL's own in-place form
        x = fresh()
        communicator.allgather(x[start : start + 2], x)
        assert x.tolist() == [start, start + 1, start + 10, start + 11]
        gather = me.calls("allGather")[-1]
        offset = gather.source - gather.destination
        assert offset == 8 * me.rank if start == 2 * me.rank else not -8 < offset < 16
        x = fresh()
        communicator.reducescatter(x, x[start : start + 2], ReduceOp.SUM)
        assert x[start : start + 2].tolist() == [[10, 12], [14, 16]][me.rank]


@on_both
def test_every_dtype_of_torch_moves_as_bytes(me):
    communicator, torch = me.join(), me.torch
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype)}
    kinds = ("torch.float", "torch.bfloat", "torch.complex", "torch.int", "torch.uint")
    raw = torch.arange(32, dtype=torch.uint8)
    for dtype in sorted((d for d in dtypes if str(d).startswith(kinds)), key=str):
        if me.rank == 0:
            communicator.send(raw.to("sim").view(dtype), 1)
        else:
            got = communicator.recv((32 // dtype.itemsize,), dtype, 0)
            assert got.dtype == dtype
            assert got.view(torch.uint8).tolist() == raw.tolist()
    assert {(call.count, call.datatype) for call in me.calls("send", "recv")} == {(32, 1)}


@on_both
def test_reductions_that_nccl_lacks(me):
    communicator = me.join()
    for dtype, op, inputs, expected in [
        ("int16", "SUM", ([30000, -5], [2000, 2]), [32000, -3]),
        ("int8", "AVG", ([127, -128, -3], [127, -128, 0]), [127, -128, -1]),
        ("uint32", "MAX", ([2**32 - 1, 0], [1, 2**31]), [2**32 - 1, 2**31]),
        ("complex64", "PRODUCT", ([1j, 2], [1j, 1 + 1j]), [-1, 2 + 2j]),
        ("complex128", "AVG", ([1j], [1]), [0.5 + 0.5j]),
        ("float8_e4m3fn", "SUM", ([1.5], [2]), [3.5]),
    ]:
        x = me.tensor(inputs[me.rank], dtype)
        communicator.allreduce(x, x, ReduceOp[op])
        assert x.tolist() == expected, (dtype, op)


@on_both
def test_a_reduced_bool_is_0_or_1(me):
    communicator = me.join()
    x = me.tensor([[1, 1, 0, 0], [1, 0, 1, 0]][me.rank], "bool")
    for op, expected in (("SUM", [1, 1, 1, 0]), ("PRODUCT", [1, 0, 0, 0])):
        out = me.torch.empty_like(x)
        communicator.allreduce(x, out, ReduceOp[op])
        assert out.view(me.torch.uint8).tolist() == expected
    with pytest.raises(ValueError, match="AVG has no meaning"):
        communicator.allreduce(x, x, ReduceOp.AVG)


@on_both
def test_a_sent_tensor_is_kept_until_its_stream_is_done(me):
    communicator = me.join(overlaps=True)
    if me.rank == 1:
        assert communicator.recv((2,), me.torch.float32, 0).tolist() == [1, 2]
        return
    x, main = me.tensor([1, 2]), me.sim.current_stream()
    me.faults.hold_streams = True
    with communicator.send_stream as stream:
        stream.wait_stream(main)
        communicator.send(x, 1)
    allocated = me.sim.memory_allocated()
    del x
    assert me.sim.memory_allocated() == allocated
    me.faults.release()
    until(lambda: me.sim.memory_allocated() == allocated - 8)


@on_both
def test_what_is_received_on_recv_stream_may_be_used_and_freed_on_the_callers(me):
    """The simulated allocator records a violation unless it was told of the second stream."""
    communicator = me.join(overlaps=True)
    if me.rank == 0:
        communicator.send(me.tensor([1, 2]), 1)
        return
    with communicator.recv_stream:
        x = communicator.recv((2,), me.torch.float32, 0)
    doubled = x * 2
    communicator.destroy()
    del x
    assert doubled.tolist() == [2, 4]


@on_both
def test_recv_waits_for_the_device_and_enqueue_recv_does_not(me):
    communicator, float32 = me.join(), me.torch.float32
    if me.rank == 0:
        communicator.send(me.tensor([1]), 1)
        communicator.send(me.tensor([2]), 1)
        return
    me.faults.hold_streams = True
    first = communicator.enqueue_recv((1,), float32, 0)
    assert not me.sim.current_stream().query()
    second = begin(communicator.recv, (1,), float32, 0)
    until(lambda: len(me.calls("recv")) == 2)
    with pytest.raises(futures.TimeoutError):
        second.result(0.2)
    me.faults.release()
    assert (first.item(), second.result(MAX_WAIT).item()) == (1, 2)


@on_both
def test_calls_use_the_current_stream_and_leave_the_host_free(me):
    communicator, stream = me.join(), me.sim.Stream()
    synchronizations = me.simulation.device_synchronizations
    with me.sim.stream(stream):
        stream.hold()
        every_call(me, communicator)
    assert not stream.query()
    assert {call.stream for call in me.calls(*TRANSFERS)} == {stream.cuda_stream}
    assert {call.name for call in me.calls(*TRANSFERS)} == set(TRANSFERS)
    assert me.simulation.device_synchronizations == synchronizations


@on_both
def test_each_call_is_well_formed_for_the_real_binding(me):
    real = pytest.importorskip("cupy.cuda.nccl")
    hollow = real.NcclCommunicator.__new__(real.NcclCommunicator)
    communicator, made = me.join(), []
    raw = communicator._handle._raw
    for name in TRANSFERS:
        method = getattr(raw, name)
        setattr(raw, name, lambda *a, n=name, m=method: (made.append((n, a)), m(*a)))
    every_call(me, communicator)
    assert {name for name, _ in made} == set(TRANSFERS)
    for name, arguments in made:
        with pytest.raises(real.NcclError):  # for the handle; bad arguments are a TypeError
            getattr(hollow, name)(*arguments)
        declared = getattr(real.NcclCommunicator, name).__doc__.splitlines()[0]
        words = [part.split()[-1] for part in declared.rstrip(")").split(", ")[1:]]
        given = dict(zip(words, arguments, strict=True))
        ops = {"allReduce": real.NCCL_SUM, "reduceScatter": real.NCCL_MAX, "reduce": real.NCCL_MIN}
        if name in ("reduceScatter", "reduce") and given["datatype"] == real.NCCL_UINT8:
            ops[name] = real.NCCL_MAX  # the flags that say where there is a NaN
        else:
            assert given["datatype"] == (real.NCCL_FLOAT32 if name in ops else real.NCCL_UINT8)
        assert (given.get("op"), given.get("root", 1)) == (ops.get(name), 1)
        assert given.get("recvcount", 1) == 1


@on_both
def test_the_streams_are_reusable_and_nest(me):
    own, plain, main = me.join(overlaps=True), me.join(), me.sim.current_stream()
    sending, seen = own.send_stream, []
    for _ in range(2):
        with sending:
            with own.recv_stream, sending:
                seen.append(me.sim.current_stream())
            with own.recv_stream:
                seen.append(me.sim.current_stream())
            assert me.sim.current_stream() is seen[0]
    assert seen[:2] == seen[2:] and len({main, *seen}) == 3
    with plain.send_stream, plain.recv_stream:
        assert me.sim.current_stream() is main


@on_both
def test_two_communicators_launch_in_one_order(me):
    first, second = me.join(), me.join()
    streams = [me.sim.Stream() for _ in range(3)]

    def reduce_on(stream, communicator):
        with me.sim.stream(stream):
            x = me.torch.ones(1, device="sim")
            communicator.allreduce(x, x, ReduceOp.SUM)
        return [entry for entry in stream.log if entry.startswith("wait")]

    reduce_on(streams[0], first)
    assert reduce_on(streams[1], first) == []
    assert reduce_on(streams[1], second) == []
    assert reduce_on(streams[2], first) == [f"wait for {streams[1]}"]


@on_both
def test_empty_arrays_never_reach_nccl(me):
    communicator, empty = me.join(), me.torch.empty(0, 3, device="sim")
    communicator.send(empty, me.peer)
    assert communicator.recv((0, 3), empty.dtype, me.peer).shape == (0, 3)
    communicator.allreduce(empty, empty, ReduceOp.SUM)
    communicator.alltoall(empty, empty)
    communicator.broadcast(empty, empty, 0)
    assert not me.calls(*TRANSFERS)


@on_both
def test_warm_up_opens_each_edge_in_one_group(me):
    communicator = me.join()
    communicator.warm_up([(0, 1), (1, 0), (0, 1)], collectives=False)
    names = [call.name for call in me.simulation.nccl.calls]
    assert names == ["init", "groupStart", "send", "recv", "groupEnd"]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_warm_up_reaches_the_sizes_that_real_gpus_get(size):
    """The simulator stops at smaller ones. These tensors have sizes and no memory."""
    torch, call = pytest.importorskip("torch"), mock.Mock()
    side = mock.Mock(empty=lambda shape, _: torch.empty(shape, device="meta"))
    warm_up.open_algorithms(call, warm_up.scratch(side, size, True), size - 1, size)
    wholes = [each.args[1] for each in call.allgather.call_args_list]
    assert [whole.nbytes >> 10 for whole in wholes] == [4**n for n in range(9)]
    for own, whole in (each.args for each in call.allgather.call_args_list):
        assert (own.storage_offset() + len(own), len(own) * size) == (len(whole), len(whole))


@on_both
def test_warm_up_makes_each_collective_at_sizes_up_to_the_largest(me):
    communicator = me.join(size=1)
    with mock.patch.object(warm_up, "LARGEST_BYTES", 1 << 16):
        communicator.warm_up([], collectives=True)
    for name in ("allReduce", "reduceScatter", "allGather"):
        sizes = [call.count * (4 if call.datatype == 7 else 1) for call in me.calls(name)]
        assert sizes == [1 << 10, 1 << 12, 1 << 14, 1 << 16]
    assert me.calls("broadcast")


@on_both
def test_max_and_min_keep_a_nan_from_any_member(me):
    communicator, torch, nan = me.join(), me.torch, math.nan
    rows = [[nan, 1, nan, 4, -math.inf, 7], [2, nan, nan, 3, 5, math.inf]]
    for dtype in ("float16", "bfloat16", "float32", "float64", "float8_e5m2"):
        for op, combine in ((ReduceOp.MAX, torch.maximum), (ReduceOp.MIN, torch.minimum)):
            expected = combine(*torch.tensor(rows))
            x, part, at_root = (me.tensor(rows[me.rank][:n], dtype) for n in (6, 3, 6))
            communicator.reducescatter(x, part, op)
            communicator.reduce(x, at_root, op, 1)
            communicator.allreduce(x, x, op)
            for found, wanted in [
                (x, expected),
                (part, expected[3 * me.rank :][:3]),
                (at_root, expected if me.rank else torch.tensor(rows[0])),
            ]:
                torch.testing.assert_close(found.cpu().float(), wanted, equal_nan=True)


@on_both
def test_many_tensors_of_any_layout_go_in_one_group(me):
    communicator, torch = me.join(), me.torch
    grid = torch.arange(6.0).reshape(2, 3)
    views = [lambda x: x, lambda x: x.T, lambda x: x[:0], lambda x: x.int()]
    if me.rank == 0:
        communicator.send_many([view(grid.to("sim")) for view in views], [1])
    else:
        outlines = [(tuple(view(grid).shape), view(grid).dtype) for view in views]
        for got, view in zip(communicator.recv_many(outlines, 0), views, strict=True):
            assert torch.equal(got.cpu(), view(grid))
    names = [call.name for call in me.simulation.nccl.calls]
    assert names == ["init", "groupStart", *[("send", "recv")[me.rank]] * 3, "groupEnd"]


@pytest.mark.parametrize("limit", [{"MAX_CALLS": 3}, {"MAX_BYTES": 24}, {"MAX_BYTES": 1}])
@on_both
def test_a_call_waits_while_the_gpu_is_too_far_behind(me, limit):
    communicator, x, y = me.join(size=1), me.tensor([1]), me.tensor([0])
    me.faults.hold_streams = True
    with mock.patch.multiple(pending, **limit):
        calls = begin(lambda: [communicator.allgather(x, y) for _ in range(6)])
        until(lambda: communicator.pending.is_awaited)
        assert len(communicator.pending) == (2 if limit == {"MAX_BYTES": 1} else 3)
        me.faults.release()
        calls.result(MAX_WAIT)
    assert len(me.calls("allGather")) == 6


@on_both
def test_a_view_counts_as_all_the_memory_that_it_holds_but_only_once(me):
    communicator, y = me.join(size=1), me.tensor([0])
    cache, *others = (me.tensor([1] * 1000) for _ in range(3))
    with mock.patch.object(pending, "MAX_BYTES", 4000):
        communicator.allgather(cache[:1], y)
        until(lambda: not communicator.pending)
        me.faults.hold_streams = True
        for position in range(3):
            communicator.allgather(cache[position : position + 1], y)
            assert communicator.pending.has_room()
        communicator.allgather(others.pop()[:1], y)
        assert not communicator.pending.has_room()


@on_both
def test_a_destroyed_communicator_lets_go_of_whom_it_reported_to(me):
    communicator, x, on_abort = me.join(size=1), me.tensor([1]), lambda _: None
    communicator.report_aborts(on_abort)
    communicator.allreduce(x, x)
    communicator.destroy()
    on_abort = weakref.ref(on_abort)
    assert on_abort() is None


@on_both
def test_bad_arguments_are_refused_and_nothing_is_lost(me):
    import numpy

    c, x, torch, peer = me.join(), me.tensor([1, 2]), me.torch, me.peer
    expanded, short = x[:1].expand(2), me.tensor([1, 2], "int16")

    def changed(owner, name, answer, call):
        with mock.patch.object(owner, name, lambda *_: answer, create=True):
            call()

    for kind, match, call in [
        (ValueError, "on sim:0.*on cpu", lambda: c.send(x.cpu(), peer)),
        (ValueError, "NumPy array is on the host", lambda: c.check_array(numpy.ones(2))),
        (TypeError, "dense", lambda: c.check_array(torch.ones(2).to_sparse())),
        (TypeError, "not a list", lambda: c.send([1], peer)),
        (ValueError, "itself", lambda: c.send(x, me.rank)),
        (ValueError, "from 0 to 1", lambda: c.broadcast(x, x, 2)),
        (ValueError, "needs a recv_buf of 4, not 2", lambda: c.allgather(x, x)),
        (ValueError, "cannot split 1 ", lambda: c.reducescatter(x[:1], x[:1], ReduceOp.SUM)),
        (ValueError, "cannot split 1 ", lambda: c.alltoall(x[:1], x[:1])),
        (ValueError, "float32.*int32", lambda: c.allreduce(x, x.int(), ReduceOp.SUM)),
        (ValueError, "must be a ReduceOp", lambda: c.allreduce(x, x, 0)),
        (ValueError, "allocator gave", lambda: c.recv((3,), x.dtype, peer, lambda *_: x)),
        (ValueError, "expanded", lambda: c.recv((2,), x.dtype, peer, lambda *_: expanded)),
        (ValueError, "expanded", lambda: c.allreduce(x, expanded, ReduceOp.SUM)),
        (ValueError, "expanded", lambda: c.allreduce(short, short[:1].expand(2), ReduceOp.SUM)),
        # All that a view of a freed storage has for an address is its offset.
        (ValueError, "freed", lambda: changed(type(x), "data_ptr", 4, lambda: c.send(x[1:], peer))),
        (
            RuntimeError,
            "cannot be captured",
            lambda: changed(me.sim, "is_current_stream_capturing", True, lambda: c.send(x, peer)),
        ),
    ]:
        with pytest.raises(kind, match=match):
            call()
    assert not me.calls(*TRANSFERS)
    c.allreduce(x, x, ReduceOp.SUM)
    assert x.tolist() == [2, 4]


@on_both
def test_a_finished_call_keeps_no_array(me):
    communicator, x = me.join(), me.tensor([1])
    communicator.allreduce(x, x, ReduceOp.SUM)
    reference, allocated = weakref.ref(x), me.sim.memory_allocated()
    del x
    until(lambda: reference() is None and me.sim.memory_allocated() == allocated - 4)


@on_both
def test_non_blocking_mode_is_refused(me):
    for setting in ("0", "0x0", " 0"):
        with (
            mock.patch.dict(os.environ, NCCL_COMM_BLOCKING=setting),
            pytest.raises(RuntimeError, match="NCCL_COMM_BLOCKING"),
        ):
            me.join()
    assert not me.calls("init")
    with mock.patch.dict(os.environ, NCCL_COMM_BLOCKING="1"):
        assert me.join().get_self_rank() == me.rank


def test_an_instance_travels_and_cannot_be_used_before_it_joins():
    twin = pickle.loads(pickle.dumps(NcclCommunicator(2, ["a", "b"], timeout=5)))
    assert (twin.get_rank("b"), twin.get_transport_name()) == (1, "accelerator")
    with pytest.raises(ChannelClosedError, match="has not joined"):
        twin.allreduce(None, None, ReduceOp.SUM)
    twin.destroy()


def test_a_process_without_a_gpu_is_told_so():
    pytest.importorskip("cupy.cuda.nccl")
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(RuntimeError, match="NCCL needs a GPU, and this process sees none"):
        NcclCommunicator.check_usable()


@pytest.mark.parametrize(
    ("assigned", "index"), [(None, 1), ({1: "1", 2: "2"}, 1), ({3: "3"}, 3), ({}, None)]
)
def test_cupy_takes_only_a_gpu_that_this_process_was_given(monkeypatch, assigned, index):
    """Ray may leave all of the node's GPUs in a worker's sight."""
    runtime = mock.Mock(getDeviceCount=lambda: 4, getDevice=lambda: 1)
    monkeypatch.setitem(cupy_binding._substitutes, "runtime", runtime)
    monkeypatch.setattr("tensorwire.channels.accelerator.context.is_present", lambda _: False)
    monkeypatch.setattr(type(current_host()), "assigned_devices", lambda *_: assigned)
    if index is None:
        with pytest.raises(RuntimeError, match=r"Ray gave it none.*num_gpus"):
            find_device()
    else:
        assert find_device().index == index


def test_a_missing_library_is_named_with_its_fix():
    with (
        mock.patch.dict(cupy_binding._substitutes, nccl=mock.Mock(available=False)),
        pytest.raises(ImportError, match="CUDA build of torch, which brings NCCL"),
    ):
        NcclCommunicator.check_usable()
    with (
        mock.patch.object(cupy_binding, "import_module", side_effect=ImportError),
        pytest.raises(ImportError, match=r"tensorwire\[cuda12\].*tensorwire\[cuda13\]"),
    ):
        NcclCommunicator.check_usable()


@on_both
def test_with_tls_an_id_from_an_unknown_host_needs_the_opt_in(me):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USE_TLS", "1")
        with pytest.raises(RuntimeError, match="TENSORWIRE_ALLOW_UNENCRYPTED=1"):
            me.join()
        patch.setenv("TENSORWIRE_ALLOW_UNENCRYPTED", "1")
        assert me.join().get_self_rank() == me.rank
