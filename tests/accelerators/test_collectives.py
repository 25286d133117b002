"""Collectives in a graph, on real actors with no GPU."""

import numpy as np
import pytest
import torch

import tensorwire.dag as tw
from tensorwire.channels import (
    ChannelError,
    CPUCommunicator,
    ReduceOp,
    register_accelerator_context,
)
from tensorwire.dag import ActorUnusableError, CompileError, InputNode, MultiOutputNode
from tensorwire.dag.runtime.worker import graph_worker
from tests.accelerators.test_edges import calls_on
from tests.support import rays_communicator
from tests.support.actors import MAX_WAIT, Gate, chain
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain
from tests.support.rays_communicator import Rendezvous

KINDS = ["allreduce", "allgather", "reducescatter", "broadcast", "reduce", "alltoall"]


def count_as_stuck_sooner():
    graph_worker.STUCK_SECONDS = 0.1


def wait_until_usable(actor):
    def try_to_compile():
        try:
            return chain(actor.echo)
        except ActorUnusableError:
            return None

    with eventually(try_to_compile) as graph:
        assert graph.execute(3).get(MAX_WAIT) == 3


def compiled(actors, kind, teardown_timeout=30, ordered=True, **options):
    """Each member obeys its own argument."""
    with InputNode() as inp:
        inputs = [actor.obey.bind(inp[rank]) for rank, actor in enumerate(actors)]
        outputs = getattr(tw, kind).bind(inputs, **options)
    limits = {"get_timeout": MAX_WAIT, "teardown_timeout": teardown_timeout}
    return MultiOutputNode(outputs).compile(ordered=ordered, **limits)


def results(graph, *inputs):
    return [ref.get() for ref in graph.execute(*inputs)]


def expected(kind, inputs, root=0):
    size, total = len(inputs), sum(inputs[1:], inputs[0])
    if kind == "alltoall":
        return [torch.cat([x.chunk(size)[rank] for x in inputs]) for rank in range(size)]
    return {
        "allreduce": [total] * size,
        "allgather": [torch.cat(inputs)] * size,
        "reducescatter": list(total.chunk(size)),
        "broadcast": [inputs[root]] * size,
        "reduce": [total if rank == root else None for rank in range(size)],
    }[kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("registered", [False, True], ids=["ours", "rays"])
def test_results_for_any_layout_dtype_and_library(workers, kind, registered):
    if registered:
        register_accelerator_context("cpu", Rendezvous)
    rooted = {"root": 2} if kind in ("broadcast", "reduce") else {}
    bases = [torch.arange(36).reshape(6, 6) % (5 + rank) for rank in range(3)]
    forms = [lambda x: x.float().T, lambda x: x.double()[:, ::2], lambda x: x[0].expand(3, 6)]
    forms += [lambda x: x.float().requires_grad_(), lambda x: x.repeat(5000, 1)]
    forms += [lambda x, d=d: x.to(d) for d in (torch.int16, torch.bfloat16, torch.complex64)]
    forms += [torch.Tensor.bool]
    with compiled(workers[:3], kind, **rooted) as graph:
        for form in forms:
            got = results(graph, *(lambda x=x, form=form: form(x) for x in bases))
            torch.testing.assert_close(got, expected(kind, list(map(form, bases)), **rooted))
        got = results(graph, *(x.numpy().astype(">i4").T for x in bases))
        for array, tensor in zip(got, expected(kind, [x.T for x in bases], **rooted), strict=True):
            assert array is tensor or (type(array), array.tolist()) == (np.ndarray, tensor.tolist())
        empties = results(graph, *[torch.empty(0, 2)] * 3)
        assert empties[2].shape == (0, 2)


def test_every_op_and_its_spellings(ray, workers):
    from ray.util.collective.types import ReduceOp as OtherReduceOp

    inputs = torch.tensor([1.0, 8.0]), torch.tensor([3.0, 2.0])
    answers = [
        (ReduceOp.PRODUCT, [3, 16]),
        (ReduceOp.AVG, [2, 5]),
        (OtherReduceOp.MIN, [1, 2]),
        (torch.distributed.ReduceOp.MAX, [3, 8]),
        ("sum", [4, 10]),
    ]
    for op, answer in answers:
        with compiled(workers[:2], "allreduce", op=op) as graph:
            assert [x.tolist() for x in results(graph, *inputs)] == [answer] * 2


def test_scalars_and_a_group_of_one(workers):
    with compiled(workers[:2], "allgather") as graph:
        assert results(graph, torch.tensor(1), torch.tensor(2))[1].tolist() == [1, 2]
    with compiled(workers[:2], "allreduce") as graph:
        assert results(graph, torch.tensor(1), np.array(2))[1].tolist() == 3
    for kind in KINDS:
        with compiled(workers[:1], kind) as graph:
            assert results(graph, torch.ones(2))[0].tolist() == [1, 1]


def test_the_other_members_of_a_broadcast_may_bring_nothing(workers):
    with compiled(workers[:3], "broadcast", root=1) as graph:
        for value in (torch.arange(4).reshape(2, 2), np.arange(3.0)):
            for got in results(graph, None, value, None):
                assert (type(got), got.tolist()) == (type(value), value.tolist())


def test_a_bucket_is_one_call_for_each_dtype(ray, workers):
    register_accelerator_context("cpu", Rendezvous)
    parts = [torch.ones(2, 3).T, torch.tensor(4), torch.ones(5), torch.empty(0)]
    with InputNode() as inp:
        rows = [[w.add.bind(inp, part) for w in workers[:2]] for part in parts]
        first, second = tw.allreduce.bind(rows)
    calls_on(ray, workers[0])
    with MultiOutputNode([first, second]).compile() as graph:
        torch.testing.assert_close(results(graph, 1), [[2 * (1 + p) for p in parts]] * 2)
    calls = calls_on(ray, workers[0], "allreduce")
    assert calls == [("allreduce", (11,), "SUM"), ("allreduce", (1,), "SUM")]


@pytest.mark.parametrize("kind", KINDS)
def test_one_members_fault_fails_that_execution_on_all(ray, workers, kind):
    good = torch.ones(3)
    faults = [
        (KeyError("only me"), KeyError, "only me"),
        (torch.ones(6), ValueError, r"Worker#1 has float32\[3\] and Worker#2 has float32\[6\]"),
        (good.int(), ValueError, r"Worker#2 has int32\[3\]"),
        ("text", TypeError, "not a str"),
    ]
    if kind not in ("allreduce", "reduce"):
        faults.append((good.to_sparse(), TypeError, "sparse"))
    with InputNode() as inp:
        outputs = getattr(tw, kind).bind([w.obey.bind(inp[i]) for i, w in enumerate(workers[:3])])
        output = MultiOutputNode([w.record.bind(x) for w, x in zip(workers, outputs, strict=False)])
    with output.compile(get_timeout=MAX_WAIT) as graph:
        for bad, error, text in faults:
            failed, fine = graph.execute(good, bad, good), graph.execute(good, good, good)
            with pytest.raises(error, match=text):
                failed[2].get()
            torch.testing.assert_close([ref.get() for ref in fine], expected(kind, [good] * 3))
    assert [len(ray.get(w.history.remote())) for w in workers[:3]] == [len(faults)] * 3


@pytest.mark.parametrize(
    ("kind", "options", "value", "text"),
    [
        ("reducescatter", {}, torch.ones(3), r"2 members.*shape \(3,\)"),
        ("alltoall", {}, torch.tensor(1.0), r"2 members.*shape \(\)"),
        ("allreduce", {"op": "max"}, torch.ones(2).cfloat(), "MAX has no meaning.*complex64"),
    ],
)
def test_what_has_no_meaning_fails_one_execution(workers, kind, options, value, text):
    with compiled(workers[:2], kind, **options) as graph:
        with pytest.raises(ValueError, match=text):
            results(graph, value, value)
        assert results(graph, torch.ones(2), torch.ones(2))[0].numel()


def test_calling_a_collective_uses_a_named_group(ray, workers):
    def member(rank):
        from tensorwire.channels import collective

        collective.init_collective_group(2, rank, "nccl", "called")
        tensor = torch.tensor([rank + 1])
        tw.allreduce(tensor, "called", op=ReduceOp.MAX)
        collective.destroy_collective_group("called")
        return tensor.item()

    assert ray.get([workers[2 * rank].apply.remote(member, rank) for rank in range(2)]) == [2, 2]
    with pytest.raises(TypeError, match=r"alltoall\.bind"):
        tw.alltoall(torch.ones(2))


def test_bad_binds(workers):
    a, b, c = workers[:3]
    with InputNode() as inp:
        x, y, z, x2 = (actor.echo.bind(inp) for actor in (a, b, c, a))
        refusals = {
            "empty list": lambda: tw.allreduce.bind([]),
            "takes a list of nodes, not": lambda: tw.allreduce.bind(x),
            "3 is not one": lambda: tw.allgather.bind([x, 3]),
            "on no actor": lambda: tw.allgather.bind([x, inp]),
            "on the same one": lambda: tw.allreduce.bind([x, x2]),
            "list 1 differs": lambda: tw.allreduce.bind([[x, y], [y, x2]]),
            "only allreduce": lambda: tw.reducescatter.bind([[x, y]]),
            "op must be": lambda: tw.allreduce.bind([x, y], op=2),
            "root must be": lambda: tw.broadcast.bind([x, y], root=2),
            "transport must be": lambda: tw.allreduce.bind([x, y], transport="pigeon"),
            "not those of": lambda: tw.alltoall.bind([x, z], CPUCommunicator(2, [a, b])),
        }
        for text, bind in refusals.items():
            with pytest.raises(ValueError, match=text):
                bind()
        output = tw.allreduce.bind(node for node in (x, y))[0]
    with pytest.raises(NotImplementedError):
        output.execute(1)


def test_all_members_take_part_when_one_result_is_used(workers):
    with InputNode() as inp:
        first = tw.allreduce.bind([w.echo.bind(inp) for w in workers])[0]
    with first.compile() as graph:
        assert [x.item() for x in graph.map(map(torch.tensor, range(100)))] == [*range(0, 400, 4)]
    tw.allgather.bind([first])
    with pytest.raises(CompileError, match="no output depends on allgather"):
        first.compile()


def test_rays_bind_gives_our_nodes_and_its_own_cpu_communicator_works(ray, workers):
    from ray.experimental.channel import CPUCommunicator as RaysCommunicator
    from ray.experimental.collective import allreduce

    with InputNode() as inp:
        inputs = [w.echo.bind(inp) for w in workers[:2]]
        outputs = allreduce.bind(inputs, transport=RaysCommunicator(2, workers[:2]))
    assert isinstance(outputs[0], tw.CollectiveOutputNode)
    with MultiOutputNode(outputs).compile() as graph:
        assert [x.tolist() for x in results(graph, torch.ones(1))] == [[2], [2]]


def test_the_root_is_a_position_in_the_list_whatever_the_ranks(workers):
    given = rays_communicator.instance(workers[2::-1])
    with compiled(workers[:3], "broadcast", root=0, transport=given) as graph:
        assert results(graph, *map(torch.tensor, range(3))) == [0, 0, 0]


def test_overlapping_groups_and_several_graphs_do_not_deadlock(workers):
    register_accelerator_context("cpu", Rendezvous)
    with InputNode() as inp:
        values = [w.echo.bind(inp) for w in workers]
        for pair in ((0, 1), (3, 2), (1, 2), (3, 0)):
            summed = tw.allreduce.bind([values[i] for i in pair])
            values[pair[0]], values[pair[1]] = summed
        output = workers[1].add.bind(*(value.with_tensor_transport("nccl") for value in values))
    with output.compile() as one, compiled(workers[::-1], "allreduce") as two:
        refs = [(one.execute(x), two.execute(*[x] * 4)[0]) for x in map(torch.tensor, range(30))]
        got = [(a.get(MAX_WAIT).item(), b.get().item()) for a, b in refs]
    assert got == [(16 * n, 4 * n) for n in range(30)]


def test_a_death_releases_the_other_members(plain, gate):
    def summing(actors):
        with InputNode() as inp:
            inputs = [actor.bind("obey", inp[rank]) for rank, actor in enumerate(actors)]
        return compile_plain(MultiOutputNode(tw.allreduce.bind(inputs)), get_timeout=MAX_WAIT)

    *survivors, victim = plain(), plain(), plain()
    with summing([*survivors, victim]) as graph:
        refs = graph.execute(torch.ones(1), torch.ones(1), gate)
        gate.wait_until_reached()
        victim.process.kill()
        with pytest.raises(ChannelError, match=rf"its actor Worker \(pid {victim.process.pid} "):
            refs[0].get()
    with summing(survivors) as graph:
        assert results(graph, torch.ones(1), torch.ones(1)) == [2, 2]


class NeverLetsGo(Rendezvous):
    gate: Gate

    def allreduce(self, *args):
        if self.rank == 0:
            self.gate.pass_through()
        super().allreduce(*args)


def test_a_member_stuck_in_its_communicator_is_unusable_and_not_killed(ray, workers, spawn, gate):
    stuck = spawn()
    ray.get(stuck.obey.remote(count_as_stuck_sooner))
    given = rays_communicator.instance([stuck, workers[0]], NeverLetsGo)
    given.gate = gate
    with chain(stuck.echo) as bystander:
        graph = compiled([stuck, workers[0]], "allreduce", teardown_timeout=0, transport=given)
        graph.execute(torch.ones(1), torch.ones(1))
        gate.wait_until_reached()
        queued = bystander.execute(1)
        graph.teardown()
        with pytest.raises(ActorUnusableError, match=r"stuck inside a communicator.*allreduce"):
            queued.get(MAX_WAIT)
    with pytest.raises(ActorUnusableError):
        chain(stuck.echo)
    assert ray.get(stuck.echo.remote("alive")) == "alive"
    with chain(workers[0].echo) as released:
        assert released.execute(2).get(MAX_WAIT) == 2
    gate.open()
    wait_until_usable(stuck)


def test_all_skip_a_collective_and_what_follows_once_one_member_has_failed(ray, workers):
    pair = workers[:2]
    with InputNode() as inp:
        parts = [actor.echo.bind(inp[0]) for actor in pair]
        fails = pair[0].obey.bind(inp[1])
        sums = tw.allreduce.bind(parts)
        updates = [actor.record.bind(inp[2]) for actor in pair]
    with MultiOutputNode(sums).compile(also=[fails, *updates], get_timeout=MAX_WAIT) as graph:
        with pytest.raises(KeyError):
            results(graph, np.ones(2), KeyError(), "failed")
        assert [total[0] for total in results(graph, np.full(2, 3), None, "fine")] == [6, 6]
    assert ray.get([actor.history.remote() for actor in pair]) == [["fine"]] * 2
