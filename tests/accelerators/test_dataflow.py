"""Streams, loops and branches whose items are tensors, on simulated GPUs."""

import itertools
import os
import random
import signal

import pytest
import torch

from tensorwire.channels.testing import current_simulation, simulated_gpus
from tensorwire.dag import Loop, allreduce, batched, cond
from tests.accelerators.test_simulated_gpus import copies, device_memory, reset, transfers
from tests.dag.helpers import repeat
from tests.dataflow.stages import Journal, Stage, compiled, read_until, take
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually


class GpuStage(Stage):
    def make(self, number, size=4):
        return torch.ones(size, device="cuda") * number

    def refill(self, start, stop=None, journal=None):
        """It reuses one tensor, and fails at -1."""
        tensor = torch.zeros(4, device="cuda")
        try:
            for number in itertools.count(start) if stop is None else range(start, stop):
                if number == -1:
                    raise KeyError(number)
                yield tensor.fill_(number)
        finally:
            if journal:
                journal.note("closed")

    def mean(self, tensor):
        assert tensor.is_cuda
        return tensor.sum().item() / tensor.numel()

    def increment(self, tensor):
        assert tensor.is_cuda
        return tensor + 1

    @batched(max_size=3, max_wait=1000)
    def increment_three(self, tensors):
        return list(map(self.increment, tensors))

    @batched(max_size=8)
    def means(self, tensors):
        return [(self.mean(tensor), len(tensors)) for tensor in tensors]


@pytest.fixture(scope="module")
def _pool(local_cluster):
    with simulated_gpus() as gpus:
        stage = local_cluster.remote(GpuStage)
        actors = [stage.options(num_gpus=share).remote() for share in (1, 1, 0.5, 0.5)]
        local_cluster.get([actor.pid.remote() for actor in actors])
        yield gpus, actors
        for actor in actors:
            local_cluster.kill(actor)


@pytest.fixture
def ask(ray):
    return lambda actor, question: ray.get(
        actor.apply.remote(lambda: question(current_simulation())), timeout=MAX_WAIT
    )


@pytest.fixture
def stages(_pool, ask):
    """Two with a GPU each, and two that share one."""
    gpus, actors = _pool
    for actor in actors:
        ask(actor, reset)
    yield actors
    for actor in actors:
        eventually(lambda a=actor: not ask(a, device_memory))
    assert gpus.violations(clear=True) == []


@pytest.fixture(params=["nccl", "ipc", repeat("overlapped nccl")])
def edge(request, stages, ask):
    """A writer, a reader, the options to compile with, and a count of the reader's transfers."""
    if request.param == "ipc":
        return *stages[2:], {}, lambda: ask(stages[3], copies)
    options = {"overlap_gpu_communication": request.param != "nccl"}
    return *stages[:2], options, lambda: len(ask(stages[1], transfers))


def warmed(graph, count, *inputs):
    """The count after one execution. An IPC edge's first message goes through the host."""
    _kept = graph.execute(*inputs)
    graph.drain(MAX_WAIT)
    return count()


def streaming(writer, reader, options, **hint):
    def build(inp):
        tensors = writer.refill.bind(inp[0], inp[1], inp[2])
        return reader.mean.bind(tensors.with_tensor_transport(**hint))

    return compiled(build, **options)


@pytest.mark.parametrize("hint", [{}, repeat({"static_shape": True})])
def test_the_items_of_many_streams_take_the_hinted_transport_as_snapshots(edge, hint):
    *ends, count = edge
    with streaming(*ends, **hint) as graph:
        before = warmed(graph, count, 0, 1, None)
        refs = {n: graph.execute(n, n + 8, None) for n in (0, 100, 200)}
        for n, ref in reversed(refs.items()):
            assert ref.get() == list(range(n, n + 8))
        assert count() - before == 24


def test_an_unread_stream_holds_up_no_other_on_its_edge(edge):
    writer, reader, options, _ = edge
    with streaming(writer, reader, options | {"stream_buffer_items": 3}) as graph:
        unread = graph.execute(1000, None, None)
        assert graph.execute(0, 15, None).get() == list(range(15))
        assert take(unread, 15) == list(range(1000, 1015))


def test_errors_and_cancels_leave_the_edge_in_step(edge, tmp_path):
    chance, journal = random.Random(0), Journal(tmp_path / "journal")
    writer, reader, options, _ = edge
    with streaming(writer, reader, options | {"stream_buffer_items": 3}) as graph:
        assert read_until(KeyError, graph.execute(-3, 5, None)) == [-3, -2]
        for number in range(5):
            with graph.execute(number, None, journal) as ref:
                count = chance.randrange(1, 4)
                assert take(ref, count) == list(range(number, number + count))
            graph.execute(number, None, None).cancel()
        assert graph.execute(0, 5, None).get() == list(range(5))
        graph.drain(MAX_WAIT)
        assert journal.lines() == ["closed"] * 5
        take(_torn_down := graph.execute(0, None, journal), 1)
    eventually(lambda: len(journal.lines()) == 6)


def test_tensors_go_both_ways_in_a_loop(edge):
    one, other, options, count = edge

    def build(start):
        with Loop(one.make.bind(start)) as loop:
            there = one.increment.bind(*loop.state).with_tensor_transport()
            back = other.increment.bind(there).with_tensor_transport()
            value = other.mean.bind(back)
            loop.repeat(back, until=other.apply.bind(lambda n: n >= 20, value))
        return value

    with compiled(build, **options) as graph:
        before = warmed(graph, count, 20)
        refs = {n: graph.execute(n) for n in (0, 10, 18)}
        for n, ref in refs.items():
            assert ref.get() == list(range(n + 2, 22, 2))
        assert count() - before >= 16


def test_a_tensor_from_outside_a_stream_crosses_once_and_only_for_a_chosen_branch(edge):
    writer, reader, options, count = edge

    def build(inp):
        weights = writer.make.bind(inp[0]).with_tensor_transport()

        def weigh():
            items = writer.generate.bind(range, 10)
            return reader.mean.bind(reader.add.bind(weights, items)).collect()

        return cond(inp[0], weigh, lambda: None)

    with compiled(build, **options) as graph:
        before = warmed(graph, count, 1)
        assert list(graph.map([0, 5, 0])) == [None, list(range(5, 15)), None]
        graph.drain(MAX_WAIT)
        assert count() - before == 1


def test_collect_and_last_keep_tensors_on_the_gpu(edge):
    writer, reader, options, count = edge

    def build(stop):
        tensors = writer.refill.bind(0, stop)
        every, last = (end.with_tensor_transport() for end in (tensors.collect(), tensors.last()))
        return [reader.mean.bind(every.each()), reader.mean.bind(last)]

    with compiled(build, **options) as graph:
        before = warmed(graph, count, 1)
        assert [ref.get() for ref in graph.execute(5)] == [list(range(5)), 4]
        assert count() - before == 6


def test_nccl_collectives_run_on_a_stream_and_in_a_loop_beside_each_other(stages, ask):
    pair = stages[:2]

    def on_a_stream(inp):
        items = stages[2].play.bind(inp)
        return pair[0].mean.bind(allreduce.bind([actor.make.bind(items) for actor in pair])[0])

    def in_a_loop(start):
        with Loop(*(actor.make.bind(start) for actor in pair), max_turns=8) as loop:
            totals = allreduce.bind([a.echo.bind(x) for a, x in zip(pair, loop.state, strict=True)])
            value = pair[1].mean.bind(totals[1])
            loop.repeat(*totals, until=pair[1].apply.bind(lambda n: n < 0, value))
        return value

    with compiled(on_a_stream) as one, compiled(in_a_loop) as other:
        refs = [(one.execute(range(n, n + 8)), other.execute(n)) for n in range(1, 4)]
        one.execute(range(100)).cancel()
        for n, (streamed, looped) in enumerate(refs, 1):
            assert streamed.get() == [2 * item for item in range(n, n + 8)]
            assert looped.get() == [n << turn for turn in range(1, 9)]
    reductions = ask(pair[0], lambda sim: sum("educe" in call.name for call in sim.nccl.calls))
    assert reductions >= 48


@pytest.mark.long
@pytest.mark.parametrize("share", [1, 0.5], ids=["nccl", "ipc"])
def test_a_death_in_mid_stream_closes_the_generator_and_the_graph_recovers(
    ray, tmp_path, stages, share
):
    journal = Journal(tmp_path / "journal")
    writer, victim = (
        ray.remote(GpuStage).options(num_gpus=share, max_restarts=1).remote() for _ in range(2)
    )
    pid = ray.get(victim.pid.remote())
    with streaming(writer, victim, {"stream_buffer_items": 4}) as graph:
        ref = graph.execute(0, None, journal)
        take(ref, 5)
        os.kill(pid, signal.SIGKILL)
        items = read_until(ray.exceptions.ActorDiedError, ref)
        assert items == list(range(5, 5 + len(items)))
        journal.wait_for("closed")
        graph.recover(MAX_WAIT)
        assert graph.execute(0, 5, None).get() == list(range(5))
    ray.kill(writer), ray.kill(victim)


def test_a_batchs_tensors_reach_the_next_batched_step_together(edge):
    writer, reader, options, count = edge

    def build(number):
        tensor = writer.increment_three.bind(writer.make.bind(number))
        return reader.means.bind(tensor.with_tensor_transport())

    with compiled(build, **options) as graph:
        assert [mean for mean, _ in graph.map(range(3))] == [1, 2, 3]
        before = count()
        assert list(graph.map(range(3, 6))) == [(4, 3), (5, 3), (6, 3)]
        assert count() == before + 3


def test_a_batched_tensor_parallel_loop_runs_one_collective_in_each_turn(stages, ask):
    shards = stages[:2]

    def build(inp):
        with Loop(*[shard.make.bind(inp[0], inp[1]) for shard in shards], max_turns=4) as loop:
            parts = [s.increment_three.bind(x) for s, x in zip(shards, loop.state, strict=True)]
            totals = allreduce.bind(parts)
            loop.repeat(*totals, until=False)
            means = [s.mean.bind(total) for s, total in zip(shards, totals, strict=True)]
        return means

    with compiled(build) as graph:
        before = ask(shards[0], lambda simulation: len(simulation.nccl.calls))
        submitted = [graph.execute(n, 2 + n) for n in range(3)]
        for n, refs in enumerate(submitted):
            expected = [(n + 2) * 2**turn - 2 for turn in range(1, 5)]
            assert [ref.get() for ref in refs] == [expected] * 2
        assert ask(shards[0], lambda simulation: len(simulation.nccl.calls)) == before + 4
