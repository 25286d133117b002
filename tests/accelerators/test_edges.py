"""Accelerator edges on real actors with no GPU: by CPUCommunicator, and by one made for Ray."""

import os
import signal
import threading
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tensorwire.channels import CPUCommunicator, register_accelerator_context
from tensorwire.channels.codec import Failure
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import rays_communicator
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.rays_communicator import Rendezvous, take_calls


@dataclass
class Batch:
    hidden: dict
    name: str


def calls_on(ray, actor, *kinds):
    return [c for c in ray.get(actor.__ray_call__.remote(take_calls)) if not kinds or c[0] in kinds]


def edge(writer, reader, transport, options=None, **hint):
    """The writer obeys its input, and the reader returns what it gets."""
    with InputNode() as inp:
        sent = writer.obey.bind(inp).with_tensor_transport(transport, **hint)
        return reader.echo.bind(sent).compile(get_timeout=MAX_WAIT, **options or {})


@pytest.fixture(params=["default", "instance", "rays instance", "rays class", "overlapped"])
def through(request, workers):
    """Compiles an edge between two workers, by each route to a communicator."""
    pair = workers[:2]

    def compile_edge(**hint):
        transport = "nccl"
        if request.param == "instance":
            transport = CPUCommunicator(2, pair[::-1])
        elif request.param == "rays instance":
            transport = rays_communicator.instance(pair[::-1])
        elif request.param == "rays class":
            register_accelerator_context("cpu", Rendezvous)
        options = {"_overlap_gpu_communication": request.param == "overlapped"}
        return edge(*pair, transport, options, **hint)

    return compile_edge


def test_many_tensors_in_one_container_arrive_as_they_would_by_pickle(workers):
    def with_last(make):
        return lambda: [*torch.eye(4), make(torch.arange(6.0).reshape(2, 3))]

    def noted(tensor):
        tensor.note = "kept"
        return tensor

    def referring_to_itself():
        state = torch.nn.BatchNorm1d(2).state_dict()
        state._metadata[""]["tied"] = state["bias"]
        return state

    def outline(value):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        tensors = [(key, t.tolist(), t.dtype, t.requires_grad, vars(t)) for key, t in parts]
        return type(value), getattr(value, "_metadata", None), tensors

    lasts = torch.t, torch.Tensor.requires_grad_, noted, lambda t: t[:0], lambda t: (t * 1j).conj()
    makers = [
        lambda: tuple(torch.eye(4)),
        lambda: {(1, 2): torch.ones(1), **dict(enumerate(torch.eye(4)))},
        lambda: dict(zip("abcd", torch.eye(4).int(), strict=True)),
        lambda: torch.nn.BatchNorm1d(2).state_dict(),
        *map(with_last, lasts),
    ]
    for options in ({}, {"ordered": False}):
        with edge(*workers[:2], "nccl", options) as graph:
            for make in makers:
                assert outline(graph.execute(make).get()) == outline(make())
            tied = graph.execute(lambda: [*torch.eye(4)] * 2).get()
            assert tied[0] is tied[4]
            state = graph.execute(referring_to_itself).get()
            assert state._metadata[""]["tied"] is state["bias"]


def test_any_value_arrives_whole(through):
    square = torch.arange(12.0).reshape(3, 4)
    tensors = [square.T, square[:, ::2], square[0].expand(5, 4), torch.tensor(3), torch.empty(0, 2)]
    tensors += [square.to(d) for d in (torch.bfloat16, torch.int16, torch.bool, torch.complex64)]
    tensors += [square.to(torch.complex64).conj(), torch.ones(600_000), square.to_sparse()]
    with through() as graph:
        for tensor in tensors:
            torch.testing.assert_close(graph.execute(tensor).get(), tensor)
        for plain in (None, b"x" * 100_000, "text", {"none": ()}):
            assert graph.execute(plain).get() == plain
        weight = torch.nn.Parameter(square)
        batch = Batch(OrderedDict(a=[square, (square,)], w=weight, n=np.arange(3)), "b")
        got = graph.execute(batch).get()
    assert got.name == "b" and got.hidden["a"][0] is got.hidden["a"][1][0]
    assert torch.equal(got.hidden["a"][0], square) and got.hidden["n"].tolist() == [0, 1, 2]
    assert type(got.hidden["w"]) is torch.nn.Parameter and got.hidden["w"].requires_grad


@pytest.mark.usefixtures("long_stop_timeout")
def test_only_the_tensors_take_the_communicator(ray, workers):
    a, b = workers[:2]
    calls_on(ray, a), calls_on(ray, b)
    with edge(a, b, rays_communicator.instance([b, a])) as graph:
        value = {"x": torch.ones(2, 3), "ref": ray.put(5), "y": [torch.ones(4), np.ones(7)]}
        assert ray.get(graph.execute(value).get()["ref"]) == 5
        with pytest.raises(KeyError):
            graph.execute(KeyError()).get()
    sent = [("initialize", 1), ("send", (2, 3), 0), ("send", (4,), 0), ("destroy",)]
    received = [("initialize", 0), ("recv", (2, 3), 1), ("recv", (4,), 1), ("destroy",)]
    assert (calls_on(ray, a), calls_on(ray, b)) == (sent, received)


@pytest.mark.parametrize(("static_shape", "stored"), [(False, 4), (True, 20)])
def test_an_expanded_tensor_travels_as_its_storage_unless_shapes_are_static(
    workers, static_shape, stored
):
    expanded = torch.arange(4.0).expand(5, 4)
    with edge(*workers[:2], "nccl", static_shape=static_shape, direct_return=True) as graph:
        for tensor, count in ((expanded, stored), (expanded.contiguous(), 20)):
            received = graph.execute(tensor).get()
            assert torch.equal(received, tensor)
            assert received.untyped_storage().nbytes() == 4 * count


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_errors_fail_one_execution_and_leave_the_edge_in_step(through):
    orders = {
        KeyError: KeyError("raised"),
        TypeError: lambda: [torch.ones(1), threading.Lock()],
        ValueError: lambda: [torch.ones(2), Unloadable()],
        IndexError: IndexError("long" * 100_000),
    }
    with through() as graph:
        for number, (error, order) in enumerate(orders.items()):
            failed, fine = graph.execute(order), graph.execute(torch.full((3,), number))
            with pytest.raises(error):
                failed.get()
            assert fine.get().tolist() == [number] * 3


@pytest.mark.parametrize("spelling", ["static_shape", "_static_shape"])
def test_a_static_shape_that_changes_is_an_error_and_the_graph_goes_on(through, spelling):
    with through(**{spelling: True}) as graph:
        with pytest.raises(KeyError):
            graph.execute(KeyError()).get()
        assert graph.execute(("first", torch.ones(2))).get()[0] == "first"
        for changed in (torch.ones(3), torch.ones(2).int(), [torch.ones(2)] * 1 + [torch.ones(2)]):
            with pytest.raises(ValueError, match=r"static_shape.*\[float32\[2\]\], but these"):
                graph.execute(changed).get()
        name, tensor = graph.execute(("last", torch.zeros(2))).get()
        assert (name, tensor.tolist()) == ("last", [0, 0])


def test_a_static_shape_is_sent_once():
    from contextlib import ExitStack

    from tensorwire.channels import AcceleratorContext
    from tensorwire.channels.transport.device import manifest
    from tensorwire.channels.transport.device.communicator import TensorOptions, TensorSender
    from tensorwire.channels.transport.device.resources import Accelerator, GroupMember
    from tensorwire.channels.transport.shm.mesh import Mesh, Route, provision

    route, accelerator = Route(0, 0, (1,)), Accelerator(AcceleratorContext.get(), False)
    accelerator.groups[0] = GroupMember()
    with ExitStack() as descriptors:
        mesh = Mesh(*provision([route], 0, "namespace", descriptors)[0])
    sender = TensorSender(route, mesh, accelerator, 0, TensorOptions("default", True, True))
    layouts = []
    for _ in range(2):
        layouts.append(manifest.take_apart(sender.pack(torch.empty(0, 5))).layout)
        sender.transmit()
    mesh.leave()
    assert layouts == [(("float32", (0, 5)),), None]
    assert type(manifest.take_apart(sender.pack(Failure.brief("step")))) is Failure


def test_a_direct_return_must_be_a_tensor(through):
    with through(_direct_return=True, _static_shape=True) as graph:
        with pytest.raises(ValueError, match=r"direct_return.*is a list"):
            graph.execute([torch.ones(2)]).get()
        assert graph.execute(torch.ones(2)).get().tolist() == [1, 1]


def test_a_reused_buffer_is_sent_as_a_snapshot(through):
    def refill(number):
        return lambda: vars(torch).setdefault("_reused", torch.empty(50_000)).fill_(number)

    with through() as graph:
        refs = [graph.execute(refill(number)) for number in range(30)]
        assert [ref.get().unique().tolist() for ref in refs] == [[n] for n in range(30)]


@pytest.mark.parametrize("transport", ["auto", "nccl"])
def test_a_gpu_device_is_the_cpu_where_there_is_none(workers, transport):
    with edge(*workers[:2], transport, device="cuda") as graph:
        assert graph.execute(torch.ones(2)).get().tolist() == [1, 1]


def test_one_value_reaches_several_actors_itself_and_the_driver(workers):
    register_accelerator_context("cpu", Rendezvous)
    with InputNode() as inp:
        sent = workers[0].echo.bind(inp).with_tensor_transport("nccl")
        output = MultiOutputNode([sent, *(w.add.bind(sent, i) for i, w in enumerate(workers))])
    with output.compile() as graph:
        results = [ref.get(MAX_WAIT).item() for ref in graph.execute(torch.tensor(10))]
    assert results == [10, 10, 11, 12, 13]


@pytest.mark.usefixtures("long_stop_timeout")
def test_an_instances_other_actors_are_initialized_too(ray, workers):
    calls_on(ray, workers[2])
    with edge(workers[0], workers[1], rays_communicator.instance(workers[:3])) as graph:
        assert list(graph.map(range(200))) == list(range(200))
    assert calls_on(ray, workers[2]) == [("initialize", 2), ("destroy",)]


def test_one_of_our_instances_serves_several_graphs_at_once(workers):
    given = CPUCommunicator(2, workers[:2])
    with edge(*workers[:2], given) as there, edge(*workers[1::-1], given) as back:
        refs = [graph.execute(torch.tensor(n)) for n in range(20) for graph in (there, back)]
        assert [ref.get().item() for ref in refs] == [n // 2 for n in range(40)]


def test_an_actor_may_compile_a_graph_that_it_is_a_member_of(ray, workers):
    def drive(other):
        me = ray.get_runtime_context().current_actor
        with edge(me, other, "nccl") as graph:
            return graph.execute(torch.ones(2)).get().tolist()

    assert ray.get(workers[1].apply.remote(drive, workers[0]), timeout=MAX_WAIT) == [1, 1]


class FailsToJoin(Rendezvous):
    def connect(self, rank):
        super().connect(rank)  # or rank 0 may never be built
        if rank == 1:
            raise OSError("no fabric")


class FailsToSend(Rendezvous):
    def send(self, value, peer_rank):
        raise OSError("link down")


class ReturnsNothing(Rendezvous):
    def recv(self, *args):
        super().recv(*args)


def test_a_communicator_that_cannot_join_fails_the_compile_with_its_cause(ray, workers):
    register_accelerator_context("cpu", FailsToJoin)
    calls_on(ray, workers[0])
    with pytest.raises(OSError, match="no fabric"):
        edge(*workers[:2], "nccl")
    assert eventually(lambda: calls_on(ray, workers[0], "destroy")) == [("destroy",)]


@pytest.mark.parametrize(
    ("kind", "error", "text"),
    [(FailsToSend, OSError, "link down"), (ReturnsNothing, TypeError, "returned a NoneType")],
)
def test_an_error_in_a_communicator_ends_the_graph_with_its_cause(workers, kind, error, text):
    with edge(*workers[:2], rays_communicator.instance(workers[:2], kind)) as graph:
        with pytest.raises(error, match=text):
            graph.execute(torch.ones(2)).get()
        assert graph.is_teardown
    with edge(*workers[:2], "nccl") as graph:
        assert graph.execute(1).get() == 1


@pytest.mark.long
@pytest.mark.parametrize("registered", [False, True])
def test_a_death_releases_the_peer_and_the_graph_recovers(ray, workers, spawn, gate, registered):
    if registered:
        register_accelerator_context("cpu", Rendezvous)
    victim = spawn(max_restarts=1)
    pid = ray.get(victim.pid.remote())
    with InputNode() as inp:
        held = victim.obey.bind(inp[0])
        sent = workers[0].echo.bind(inp[1]).with_tensor_transport("nccl")
        output = victim.collect.bind(held, sent)
    with output.compile(get_timeout=MAX_WAIT) as graph:
        ref = graph.execute(gate, torch.ones(2))
        gate.wait_until_reached()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ray.exceptions.ActorDiedError, match=f"pid {pid}"):
            ref.get()
        graph.recover(MAX_WAIT)
        assert graph.execute(1, torch.ones(2)).get()[0][1].tolist() == [1, 1]
