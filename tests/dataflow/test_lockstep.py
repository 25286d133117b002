"""Collectives on streams and in loops, and steps that call a group themselves."""

import asyncio
import os
import random

import numpy as np
import pytest

from tensorwire.channels import collective
from tensorwire.dag import CompileError, Loop, allgather, allreduce, cond, lockstep
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually, our_threads

from .stages import Journal, Stage, compiled, read_until, take


def summed(actors, item):
    """The members bring 1, 2 and so on times the item."""
    parts = [actor.apply.bind(np.multiply, item, [n + 1]) for n, actor in enumerate(actors)]
    return allreduce.bind(parts)


def flat(arrays):
    return [array.item() for array in arrays]


def test_a_collective_runs_for_each_item_of_many_streams_at_once(stages):
    with compiled(lambda x: summed(stages, stages[0].play.bind(x))) as graph:
        ranges = [range(100 * n, 100 * n + 6 * n) for n in range(5)]
        for items, refs in zip(ranges, [graph.execute(items) for items in ranges], strict=True):
            assert [flat(ref.get()) for ref in refs] == [[6 * n for n in items]] * 3


def test_a_collective_runs_in_each_turn_of_many_loops_at_once(stages):
    def build(start):
        with Loop(start, start) as loop:
            totals = allreduce.bind(
                [a.echo.bind(x) for a, x in zip(stages, loop.state, strict=False)]
            )
            loop.repeat(*totals, until=stages[2].apply.bind(lambda x: x[0] >= 1000, totals[1]))
        return totals[0]

    with compiled(build) as graph:
        refs = [graph.execute(np.array([n])) for n in (1, 500, 3, 100)]
        got = [flat(ref.get()) for ref in refs]
    assert got[:2] == [[2 << n for n in range(10)], [1000]]
    assert got[2:] == [[6 << n for n in range(9)], [200, 400, 800, 1600]]


def test_a_collective_in_a_branch_runs_on_all_members_or_none(stages):
    def build(inp):
        items = stages[2].play.bind(inp)
        return cond(items, lambda: summed(stages[:2], items)[1], lambda: np.array([-1]))

    with compiled(build) as graph:
        assert flat(graph.execute([1, 0, 0, 2] * 30).get()) == [3, -1, -1, 6] * 30


def test_nobody_enters_a_collective_until_all_have_their_inputs(stages, async_stages, gate):
    """So the first member is free for other executions."""
    a, b, _ = stages

    def build(inp):
        late = async_stages[0].obey.bind(inp[1])
        return allreduce.bind([a.echo.bind(inp[0]), b.apply.bind(lambda x, _: x, inp[0], late)])

    with compiled(build, ordered=False) as graph:
        held = graph.execute(np.array([100]), gate)
        gate.wait_until_reached()
        assert [graph.execute(np.array([n]), None)[0].get() for n in range(10)] == [
            *range(0, 20, 2)
        ]
        gate.open()
        assert flat(ref.get() for ref in held) == [200, 200]


def test_overlapping_groups_in_several_graphs_do_not_deadlock(stages):
    def ring(actors):
        def build(inp):
            streams = [actor.play.bind(inp) for actor in actors]
            pairs = zip(actors, actors[1:] + actors[:1], streams, strict=True)
            return [summed([one, other], items)[0].collect() for one, other, items in pairs]

        return compiled(build)

    with ring(stages) as one, ring(stages[::-1]) as other:
        submitted = [graph.execute(range(n, n + 10)) for n in range(2) for graph in (one, other)]
        for index, refs in enumerate(submitted):
            expected = [3 * (index // 2 + n) for n in range(10)]
            assert [flat(ref.get()) for ref in refs] == [expected] * 3


def test_one_members_error_takes_the_place_of_that_item_on_all(stages):
    a, b, c = stages

    def build(inp):
        items = c.play.bind(inp)
        parts = [a.apply.bind(lambda _: np.ones(1), items), b.obey.bind(items)]
        return allgather.bind(parts)

    good = np.zeros(1)
    with compiled(build) as graph:
        for bad, error in ((KeyError(), KeyError), (np.zeros(2), ValueError)):
            failed, fine = graph.execute([good, good, bad, good]), graph.execute([good] * 3)
            for ref in failed:
                assert [item.tolist() for item in read_until(error, ref)] == [[1, 0]] * 2
            assert [item.tolist() for item in fine[0].get()] == [[1, 0]] * 3


def test_cancels_never_put_the_members_of_a_collective_out_of_step(stages, new_feed):
    chance = random.Random(0)
    with compiled(lambda x: summed(stages, stages[1].play.bind(x))) as graph:
        kept, feed = graph.execute(range(1000, 1030))[2], new_feed()
        for number in range(1000, 1030):
            with graph.execute(feed)[chance.randrange(3)] as ref:
                count = chance.randrange(3)
                assert flat(take(ref, count)) == [0, 6][:count]
            assert kept.next(MAX_WAIT) == 6 * number


# Steps that call a group themselves


@pytest.fixture
def pair(ray, stages):
    """Two actors in the named group "pair"."""
    join = lambda rank: collective.init_collective_group(2, rank, "nccl", "pair")  # noqa: E731
    ray.get([actor.apply.remote(join, rank) for rank, actor in enumerate(stages[:2])])
    yield stages[:2]
    ray.get([a.apply.remote(collective.destroy_collective_group, "pair") for a in stages[:2]])
    for actor in stages[:2]:
        eventually(lambda a=actor: "tensorwire-group" not in ray.get(a.apply.remote(our_threads)))


def add_up(journal, item):
    journal.note(item)
    total = np.array([item])
    collective.allreduce(total, "pair")
    return total.item()


def in_lockstep(pair, journals, inputs):
    steps = [a.apply.bind(add_up, *args) for a, *args in zip(pair, journals, inputs, strict=True)]
    lockstep(steps)
    return steps


def test_steps_in_lockstep_run_the_same_calls_in_the_same_order_or_all_skip_them(
    pair, stages, async_stages, tmp_path
):
    """One member's inputs come late, in another order, or fail."""

    async def delay(item):
        await asyncio.sleep(item % 3 / 1000)
        if item % 100 == 13:
            raise KeyError(item)
        return item

    def build(inp):
        items = stages[2].play.bind(inp)
        return in_lockstep(pair, journals, [items, async_stages[0].run.bind(delay, items)])

    journals = [Journal(tmp_path / f"rank-{rank}") for rank in range(2)]
    with compiled(build) as graph:
        failing = graph.execute(range(10, 20))
        cancelled = [graph.execute(range(n, n + 10)) for n in range(100, 1100, 100)]
        whole = {n: graph.execute(range(n, n + 10)) for n in range(2000, 2500, 100)}
        for count, refs in enumerate(cancelled):
            take(refs[count % 2], count % 3)
            refs[0].cancel()
        assert [read_until(KeyError, ref) for ref in failing] == [[20, 22, 24]] * 2
        for n, refs in whole.items():
            assert [ref.get() for ref in refs] == [list(range(2 * n, 2 * n + 20, 2))] * 2
        graph.drain(MAX_WAIT)
    assert journals[0].lines() == journals[1].lines() and "13" not in journals[0].lines()


def test_steps_in_a_loop_run_in_lockstep(pair, tmp_path):
    def build(start):
        with Loop(start, start, max_active=3) as loop:
            totals = in_lockstep(pair, journals, loop.state)
            loop.repeat(*totals, until=pair[1].apply.bind(lambda n: n >= 1 << 20, totals[1]))
        return totals[0].last()

    journals = [Journal(tmp_path / f"rank-{rank}") for rank in range(2)]
    with compiled(build) as graph:
        assert list(graph.map([1, 3, 5, 7] * 3)) == [4 << 18, 6 << 18, 5 << 18, 7 << 18] * 3
    assert journals[0].lines() == journals[1].lines()


def check_that_lockstep_is_required(one, other, outsider):
    def build(inp, declared=False):
        if declared:
            lockstep([])
        return other.echo.bind(one.play.bind(inp))

    with pytest.raises(CompileError, match="lockstep"):
        compiled(build)
    with compiled(lambda inp: build(inp, True)) as graph:
        assert graph.execute([1]).get() == [1]
    with compiled(lambda inp: outsider.echo.bind(one.play.bind(inp))) as graph:
        assert graph.execute([1]).get() == [1]
    with compiled(lambda inp: other.echo.bind(one.echo.bind(inp))) as ordered:
        assert ordered.execute(1).get() == 1


def test_two_actors_of_a_named_group_need_a_call_of_lockstep(pair, stages):
    check_that_lockstep_is_required(*pair, stages[2])


@pytest.mark.long
def test_two_actors_of_a_torch_distributed_group_need_a_call_of_lockstep(
    ray, stages, spawn, tmp_path
):
    def join(rank):
        import torch.distributed

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=rank, world_size=2
        )

    members = spawn(Stage), spawn(Stage)
    ray.get([actor.apply.remote(join, rank) for rank, actor in enumerate(members)])
    check_that_lockstep_is_required(*members, stages[2])
