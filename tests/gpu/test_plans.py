"""Whole plans on a GPU: each way for a tensor to travel, and the collectives."""

from operator import attrgetter, itemgetter, methodcaller

import pytest
import torch

import tensorwire.dag as tw
from tensorwire.dag import InputNode, MultiOutputNode, Replicas
from tests.gpu.rig import DEVICE, IS_REAL, edge, nccl_among
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

WAYS = ["unhinted", "shm", "ipc", "nccl", "overlapped nccl"]
OVERLAP = {"overlap_gpu_communication": True}


@pytest.fixture(params=WAYS)
def way(request, actors):
    """The writer, the reader, the transport, and the options of `compile`."""
    if "nccl" in request.param:
        ends = actors[0], actors[2]
        return *ends, nccl_among(ends), OVERLAP if "overlapped" in request.param else {}
    return *actors[:2], {"unhinted": None, "shm": "shm", "ipc": "nccl"}[request.param], {}


def test_tensors_of_any_layout_and_dtype_arrive_on_the_gpu(way):
    square = torch.arange(12.0).reshape(3, 4)
    forms = [None, attrgetter("T"), itemgetter((slice(None), slice(None, None, 2)))]
    forms += [methodcaller("expand", 2, 3, 4), itemgetter((1, 2)), itemgetter(slice(0, 0))]
    dtypes = torch.bfloat16, torch.int16, torch.bool, torch.complex64, torch.float8_e4m3fn
    forms += [methodcaller("to", dtype) for dtype in dtypes] + [methodcaller("repeat", 999, 99)]
    with edge(*way) as graph:
        for form in forms:
            device, got = graph.execute(square, form).get()
            assert device == DEVICE
            torch.testing.assert_close(got, form(square) if form else square, rtol=0, atol=0)


def test_nested_tensors_keep_their_kind_of_device_and_errors_pass(way):
    value = {"a": torch.ones(3), "host": torch.ones(2), "deep": {"b": torch.arange(5)}}
    with edge(*way) as graph:
        for _ in range(3):
            failed, got = graph.execute(KeyError(), None), graph.execute(value, None).get()
            with pytest.raises(KeyError):
                failed.get()
            assert (got["a"][0], got["host"][0], got["deep"]["b"][0]) == (DEVICE, "cpu", DEVICE)
            assert (got["a"][1].tolist(), got["deep"]["b"][1].tolist()) == ([1] * 3, [*range(5)])


def test_a_reused_buffer_is_sent_as_a_snapshot(way):
    writer, reader, transport, options = way
    with InputNode() as inp:
        sent = [writer.bind("refill", inp[index]) for index in range(3)]
        for node in sent if transport else ():
            node.with_tensor_transport(transport, static_shape=True, direct_return=True)
        output = reader.bind("extremes", *sent)
    with compile_plain(output, **options) as graph:
        refs = [graph.execute(n, n + 1, n + 2) for n in range(20)]
        got = [ref.get(MAX_WAIT) for ref in refs]
    assert got == [[(n + i, n + i) for i in range(3)] for n in range(20)]


@pytest.mark.parametrize("options", [{}, OVERLAP], ids=["plain", "overlapped"])
def test_replicas_on_the_writers_gpu_and_on_another_get_snapshots_as_they_change(actors, options):
    """With one GPU, both get CUDA IPC."""
    writer, *members = actors
    replicas = Replicas(members)
    with InputNode() as number:
        there = writer.bind("refill", number).with_tensor_transport()
        output = writer.bind("extremes", replicas.echo.bind(there).with_tensor_transport())
    with compile_plain(output, **options) as graph:
        for chosen in (members[:1], members[1:], members):
            refs = [graph.execute(n) for n in range(12)]
            graph.set_replicas(replicas, chosen, timeout=MAX_WAIT)
            refs += [graph.execute(n) for n in range(12, 20)]
            assert [ref.get(MAX_WAIT) for ref in refs] == [[(n, n)] for n in range(20)]


@pytest.mark.parametrize(("device", "arrives_on"), [("cpu", "cpu"), ("gpu", DEVICE)])
def test_the_hint_can_name_the_device(actors, device, arrives_on):
    with edge(*actors[:2], "auto", device=device) as graph:
        got = graph.execute({"a": torch.ones(1), "host": torch.ones(1)}, None).get()
    assert (got["a"][0], got["host"][0]) == (arrives_on, arrives_on)


def test_device_tensors_go_to_and_from_the_driver(actors):
    with InputNode() as inp:
        moved = actors[0].bind("to_gpu", inp[0]).with_tensor_transport("nccl")
        given = actors[0].bind("report", inp[1].with_tensor_transport("nccl", device="default"))
    with compile_plain(MultiOutputNode([moved, given])) as graph:
        own = torch.ones(2, device="cuda" if IS_REAL else "cpu")
        result, (device, _) = (ref.get(MAX_WAIT) for ref in graph.execute(torch.arange(3), own))
    assert (result.device, result.tolist(), device) == (own.device, [0, 1, 2], own.device.type)


def leave_the_default_stream(actor):
    actor.before = torch.cuda.current_stream()
    actor.before.synchronize()
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    return stream.cuda_stream


def go_back(actor):
    torch.cuda.set_stream(actor.before)


def stream_in_use():
    return torch.cuda.current_stream().cuda_stream


def test_steps_run_on_the_stream_that_their_actor_chose(actors):
    chosen = actors[1].run(leave_the_default_stream)
    try:
        with InputNode() as inp, compile_plain(actors[1].bind("obey", inp)) as graph:
            assert graph.execute(stream_in_use).get(MAX_WAIT) == chosen != 0
    finally:
        actors[1].run(go_back)


def test_two_actors_on_one_gpu_use_ipc(actors):
    with edge(*actors[:2], "auto") as graph:
        assert "tensors by CUDA IPC" in str(graph.plan)
        for size in (1, 5, 3_000_000, 5):
            assert graph.execute(torch.ones(size), None).get()[1].sum() == size
        assert actors[1].call("mapped_buffers") >= 2


_weights = {}


def make_weights(_actor):
    _weights.update((f"layer{n}", torch.full((2,), n, device="cuda")) for n in range(300))


def weights(_):
    return _weights


def last_of(tensors):
    return len(tensors), tensors["layer299"].tolist()


@pytest.mark.skipif(IS_REAL, reason="only the simulator counts launches")
def test_a_dict_of_300_costs_each_end_of_nccl_one_launch_and_no_copy(actors):
    writer, reader = ends = actors[0], actors[2]
    writer.run(make_weights)
    with InputNode() as inp:
        sent = writer.bind("apply", weights, inp).with_tensor_transport(nccl_among(ends))
        output = reader.bind("apply", last_of, sent)
    with compile_plain(output) as graph:
        before = [actor.call("counts") for actor in ends]
        assert graph.execute(0).get(MAX_WAIT) == (300, [299, 299])
        graph.teardown()
        used = [actor.call("counts") - then for actor, then in zip(ends, before, strict=True)]
    wrote, read = ({name: n for name, n in vars(one).items() if n} for one in used)
    assert wrote == {"nccl_calls": 300, "nccl_launches": 1, "nccl_groups": 1, "events": 1}
    tolist = "copies_to_host", "pageable_copies", "blocking_copies", "host_synchronizations"
    assert read == wrote | dict.fromkeys(tolist, 1)


@pytest.mark.parametrize("group", ["nccl", "overlapped nccl", "one gpu", "alone"])
def test_collectives_between_transfers(actors, group):
    members = {"one gpu": actors[:2], "alone": actors[:1]}.get(group, [actors[0], actors[2]])
    transport = nccl_among(members) if "nccl" in group else "nccl"
    size, rows = len(members), [torch.arange(8.0).reshape(2, 4) * (rank + 1) for rank in range(2)]
    with InputNode() as inp:
        own = [m.bind("to_gpu", inp[rank], attrgetter("T")) for rank, m in enumerate(members)]
        own = [node.with_tensor_transport(transport) for node in own]
        swapped = [m.bind("echo", node) for m, node in zip(members, own[::-1], strict=True)]
        kinds = ("allreduce", "allgather", "reducescatter", "broadcast", "alltoall")
        results = [getattr(tw, kind).bind(swapped, transport=transport)[-1] for kind in kinds]
        results.append(tw.reduce.bind(swapped, "max", size - 1, transport)[-1])
        results += tw.allreduce.bind([own, swapped], "avg", transport)[-1]
        sent = [node.with_tensor_transport(transport) for node in results]
        output = MultiOutputNode([members[0].bind("report", node) for node in sent])
    inputs = [row.T for row in rows[:size]][::-1]
    total, stacked = sum(inputs), torch.stack(inputs)
    expected = [total, torch.cat(inputs), total.chunk(size)[-1], inputs[0]]
    expected += [torch.cat([x.chunk(size)[-1] for x in inputs]), stacked.amax(0)]
    expected += [stacked.mean(0)] * 2
    with compile_plain(output, **OVERLAP if "overlapped" in group else {}) as graph:
        for _ in range(3):
            if size > 1:
                with pytest.raises(ValueError, match="same shapes"):
                    graph.execute(rows[0], torch.ones(4, 4))[0].get(MAX_WAIT)
            devices, got = zip(*(r.get(MAX_WAIT) for r in graph.execute(*rows[:size])), strict=True)
            assert set(devices) == {DEVICE}
            torch.testing.assert_close(list(got), expected)


def test_nccl_takes_host_arrays_by_way_of_the_gpu(actors):
    members = [actors[0], actors[2]]
    with InputNode() as inp:
        inputs = [member.bind("echo", inp[rank]) for rank, member in enumerate(members)]
        output = MultiOutputNode(tw.allreduce.bind(inputs, transport=nccl_among(members)))
    with compile_plain(output) as graph:
        tensor, array = (
            r.get(MAX_WAIT) for r in graph.execute(torch.ones(2), torch.ones(2).numpy())
        )
    assert tensor.is_cpu and tensor.tolist() == array.tolist() == [2, 2]


def gradients(rank, length=4):
    """Small and large ones on the GPU, one that rank 1 lacks, and some on the host."""
    base = torch.arange(2.0 * length, device="cuda").reshape(length, 2) + rank
    forms = {"tracked": base.clone().requires_grad_(), "transposed": base.T, "empty": base[:0]}
    forms |= {str(dtype): base.to(dtype) for dtype in (torch.bfloat16, torch.int16, torch.bool)}
    forms |= {"large": base.repeat(1 << 18, 1), "host": base.cpu(), "numpy": base.cpu().numpy()}
    return dict(sorted(forms.items(), reverse=rank == 1))


def training_step(rank, length):
    sparse = torch.eye(3)[rank].to_sparse()  # the simulated GPU has no sparse tensors
    extras = {"loss": 1.0 + rank, "sparse": sparse.cuda() if IS_REAL else sparse}
    return extras | {"all": gradients(rank, length), "used": None if rank else gradients(rank)}


def on_host(tree):
    """The kinds of device that its dense tensors were on, and its values."""
    devices = {name: x.device.type for name, x in tree.items() if torch.is_tensor(x)}
    return devices, {name: torch.as_tensor(x).detach().cpu() for name, x in tree.items()}


def inspect_step(tree):
    return tree["loss"], tree["sparse"].cpu(), on_host(tree["all"]), on_host(tree["used"])


def gradients_on_host(_actor, rank):
    return on_host(gradients(rank))


@pytest.mark.parametrize(("group", "ordered"), [("nccl", True), ("nccl", False), ("one gpu", True)])
def test_collectives_of_trees(actors, group, ordered):
    members = actors[:2] if group == "one gpu" else [actors[0], actors[2]]
    transport = nccl_among(members) if group == "nccl" else "nccl"
    with InputNode() as lengths:
        steps = [m.bind("apply", training_step, n, lengths[n]) for n, m in enumerate(members)]
        total = tw.allreduce.bind(steps, transport=transport)[1]
        own = [m.bind("apply", gradients, n) for n, m in enumerate(members)]
        moved = [kind.bind(own, transport=transport)[1] for kind in (tw.alltoall, tw.broadcast)]
        outputs = [members[1].bind("apply", inspect_step, total)]
        outputs += [members[1].bind("apply", on_host, node) for node in moved]
    (devices, one), (_, other) = (m.run(gradients_on_host, n) for n, m in enumerate(members))
    sums = {name: one[name] + other[name] for name in one}
    halves = {name: torch.cat([x[name][len(x[name]) // 2 :] for x in (one, other)]) for name in one}
    with compile_plain(MultiOutputNode(outputs), get_timeout=MAX_WAIT, ordered=ordered) as graph:
        with pytest.raises(ValueError, match=r"at \['all'\]\['host'\]"):
            graph.execute(4, 2)[0].get()
        (loss, sparse, *summed), *others = (ref.get() for ref in graph.execute(4, 4))
    assert (loss, sparse.is_sparse, sparse.to_dense().tolist()) == (3.0, True, [1, 1, 0])
    assert devices["large"] == DEVICE
    for got, wanted in zip([*summed, *others], [sums, one, halves, one], strict=True):
        assert got[0] == devices
        torch.testing.assert_close(got[1], wanted)
