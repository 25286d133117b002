"""Which replica runs a call, and how values reach it and leave it."""

import asyncio
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ray.exceptions import TaskCancelledError

from tensorwire.dag import CompileError, InputNode, Loop, Replicas, allreduce, cond, lockstep, wait
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .replicas import pids_of
from .stages import Counted, compiled, output_of, read_until, take


@pytest.fixture(params=["driver", "actor", "replica"])
def chosen_by(request, stages, members):
    """Passes a node through the kind of process that is then to choose the replica."""
    return {
        "driver": lambda node: node,
        "actor": lambda node: stages[0].echo.bind(node),
        "replica": lambda node: Replicas(stages[:2]).echo.bind(node),
    }[request.param]


def test_calls_are_shared_and_each_gets_its_own_result(ray, members, chosen_by):
    with compiled(lambda inp: Replicas(members).where.bind(chosen_by(inp))) as graph:
        results = list(graph.map(range(300)))
    assert [value for _, value in results] == list(range(300))
    assert {pid for pid, _ in results} == set(pids_of(ray, members))


@pytest.mark.parametrize("chosen_by", ["driver", "actor"], indirect=True)
def test_a_busy_replica_gets_two_calls_and_the_rest_go_elsewhere(members, chosen_by, gate):
    with compiled(lambda inp: Replicas(members[:2]).where.bind(chosen_by(inp))) as graph:
        stuck = graph.execute(gate)
        gate.wait_until_reached()
        refs = [graph.execute(n) for n in range(40)]
        done, _ = wait(refs, num_returns=39, timeout=MAX_WAIT)
        assert len(done) == 39
        gate.open()
        busy = stuck.get()[0]
        assert sum(ref.get()[0] == busy for ref in refs) <= 1


def test_an_awaited_stream_is_looked_at_again_when_its_chooser_becomes_known(
    stages, members, new_gate
):
    """Credit goes to the replica that chooses. If the items come before its name, an `await` that
    has seen them can give the credit only then."""

    def source(start, item, end):
        start.pass_through()
        yield item
        end.pass_through()

    def build(inp):
        items = Replicas(stages[:1]).generate.bind(source, inp[0], inp[1], inp[2])
        return Replicas(members).where.bind(items)

    start, item, end = gates = [new_gate() for _ in range(3)]
    with compiled(build) as graph:
        ref, changed = graph.execute(*gates), []
        start.wait_until_reached()
        ref._activation.watch("waiter", changed)
        start.open()
        eventually(lambda: not ref.done() and changed)
        item.open(), end.open()
        assert len(ref.get(MAX_WAIT)) == 1


def test_calls_that_are_held_back_run_with_no_further_call(members, gate, journal):
    with compiled(lambda inp: Replicas(members[:1]).noting.bind(journal, inp)) as graph:
        for order in (gate, *range(20)):
            graph.execute(order)
        gate.wait_until_reached()
        gate.open()
        eventually(lambda: len(journal.lines()) == 21)


@pytest.mark.parametrize("chosen_by", ["driver", "actor"], indirect=True)
def test_calls_that_are_held_back_go_by_priority(members, chosen_by, gate, journal):
    def build(inp):
        return Replicas(members[:1]).noting.bind(journal, chosen_by(inp))

    with compiled(build) as graph:
        refs = [graph.execute(order) for order in (gate, 0, 1, 2)]
        gate.wait_until_reached()
        cancelled, urgent = graph.execute(3), graph.options(priority=5).execute(9)
        cancelled.cancel()
        eventually(lambda: sum(one.held_back for one in graph.stats().pools) == 3)
        gate.open()
        wait([*refs, urgent], num_returns=5)
    order = [line.split()[1] for line in journal.lines()]
    assert sorted(order) == ["0", "1", "2", "9", "order"]
    assert order.index("9") < order.index("1")


def test_a_large_input_that_is_held_back_is_a_snapshot(members, chosen_by, gate):
    with compiled(lambda inp: Replicas(members[:1]).obey.bind(chosen_by(inp))) as graph:
        graph.execute(gate), graph.execute(0)
        array, refs = np.zeros(100_000), []
        for n in range(6):
            array[:] = n
            refs.append(graph.execute(array))
        gate.open()
        assert [set(ref.get()) for ref in refs] == [{n} for n in range(6)]


def test_each_argument_is_sent_only_to_the_replica_that_uses_it(members, stages, journal):
    def build(inp):
        made = [stage.apply.bind(Counted, journal) for stage in stages[:2]]
        return Replicas(members).where.bind(inp, *made)

    with compiled(build) as graph:
        assert [value for _, value in graph.map(range(12))] == list(range(12))
    assert journal.lines() == ["sent"] * 24


def test_a_stream_is_shared_and_keeps_its_order(ray, members, stages, gate):
    def build(inp):
        return Replicas(members).where.bind(stages[0].play.bind(inp[0]), inp[1])

    with compiled(build) as graph:
        stream = graph.execute([gate, *range(200)], "held")
        gate.wait_until_reached()
        assert not stream.done()
        gate.open()
        items = stream.get()
        assert [value for _, value in items] == ["passed", *range(200)]
        assert {pid for pid, _ in items} == set(pids_of(ray, members))
        assert graph.execute([], "held").get() == []


def test_a_graph_of_replicas_alone_can_split_and_collect(members):
    with compiled(lambda inp: Replicas(members).double.bind(inp.each()).collect()) as graph:
        assert graph.execute(range(100)).get() == list(range(0, 200, 2))


def test_items_go_from_replica_to_replica(members, stages):
    def build(inp):
        first = Replicas(members[:2]).double.bind(stages[0].play.bind(inp))
        return stages[1].echo.bind(Replicas(members[1:]).double.bind(first))

    with compiled(build) as graph:
        first, second = graph.plan.dataflow.pools
        assert second.chooser == first.party
        refs = [graph.execute(range(n, n + 150)) for n in range(3)]
        assert [ref.get() for ref in refs] == [[4 * i for i in range(n, n + 150)] for n in range(3)]


@pytest.mark.parametrize("size", [None, 3 << 20])
def test_an_unread_stream_pauses_and_holds_up_no_other(members, stages, new_feed, size):
    def build(inp):
        return Replicas(members[:2]).echo.bind(stages[0].play.bind(inp))

    with compiled(build, stream_buffer_items=8 if size is None else 64) as graph:
        feed = new_feed(size=size)
        unread = graph.execute(feed)
        take(unread, 3)
        assert graph.execute(range(100)).get() == list(range(100))
        assert feed.made <= 3 + 8 + 8 + 1
        assert len(take(unread, 30)) == 30
        del unread
        eventually(lambda: feed.is_closed)


@pytest.mark.parametrize("wait_for_it", [take, lambda ref, _: ref.get()], ids=["next", "get"])
def test_a_stream_pauses_behind_an_item_that_is_slow(members, stages, gate, journal, wait_for_it):
    def build(inp):
        return Replicas(members[:2]).noting.bind(journal, stages[0].play.bind(inp))

    with compiled(build, stream_buffer_items=8) as graph, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(wait_for_it, graph.execute([gate, *range(500)]), 1)
        gate.wait_until_reached()
        eventually(lambda: len(journal.lines()) >= 3)
        for _ in range(100):  # time enough to run away
            graph.status()
        count = len(journal.lines())
        gate.open()
        assert waiting.result()[0] == "passed" and count <= 8


def test_an_error_on_a_replica_travels_in_its_items_place(members, stages, new_feed):
    with compiled(lambda inp: Replicas(members).obey.bind(stages[0].play.bind(inp))) as graph:
        stream = graph.execute([*range(10), ValueError("bad item"), *range(200)])
        assert read_until(ValueError, stream, "bad item") == list(range(10))
        assert graph.execute([1, 2]).get() == [1, 2]


def test_a_generator_runs_on_one_replica(members, chosen_by):
    with compiled(lambda inp: Replicas(members).spell.bind(chosen_by(inp))) as graph:
        streams = [graph.execute(200) for _ in range(12)]
        results = [stream.get() for stream in reversed(streams)]
    assert all([index for _, index in items] == list(range(200)) for items in results)
    assert all(len({pid for pid, _ in items}) == 1 for items in results)
    assert len({items[0][0] for items in results}) > 1


def test_cancelling_closes_a_generator_on_its_replica(members, chosen_by, new_feed):
    with compiled(lambda inp: Replicas(members).play.bind(chosen_by(inp))) as graph:
        feed = new_feed()
        with graph.execute(feed) as stream:
            assert take(stream, 100) == list(range(100))
        eventually(lambda: feed.is_closed)
        with pytest.raises(TaskCancelledError):
            stream.get()


def test_steps_that_are_joined_share_the_object_itself(members):
    def build(inp):
        replicas = Replicas(members)
        _, state, _ = replicas.count_on.options(num_returns=3).bind(None, inp)
        return replicas.count_on.options(num_returns=3).bind(state, inp)[0]

    with compiled(build) as graph:
        results = list(graph.map(range(30)))
    assert all(made == used and count == 2 for made, used, count in results)


@pytest.mark.parametrize("max_active", [None, 2])
def test_a_loops_state_stays_on_its_replicas(members, stages, max_active):
    def build(limit):
        with Loop(None, None, 0, max_active=max_active) as loop:
            near, far, last = loop.state
            firsts, seconds = Replicas(members[:2]), Replicas(members[1:])
            one, near, _ = firsts.count_on.options(num_returns=3).bind(near, limit)
            one = firsts.pair.bind(one, last)
            other, far, done = seconds.count_on.options(num_returns=3).bind(far, limit)
            both = seconds.pair.bind(one, other)
            loop.repeat(near, far, other, until=done)
        return both

    with compiled(build) as graph:
        streams = [graph.execute(20) for _ in range(6)]
        for turns in (stream.get() for stream in streams):
            assert [(one[2], other[2]) for (one, _), other in turns] == [
                (n, n) for n in range(1, 21)
            ]
            assert [last for (_, last), _ in turns] == [0, *(other for _, other in turns[:-1])]
            assert all(one[0] == one[1] and other[0] == other[1] for (one, _), other in turns)


def test_the_turns_of_a_loop_are_shared_if_no_state_stays(ray, members, stages):
    def build(inp):
        with Loop(inp, max_turns=30) as loop:
            placed = Replicas(members).where.bind(*loop.state)
            loop.repeat(stages[0].apply.bind(lambda pair: pair[1] + 1, placed))
        return placed

    with compiled(build) as graph:
        turns = graph.execute(5).get()
    assert [value for _, value in turns] == list(range(5, 35))
    assert {pid for pid, _ in turns} == set(pids_of(ray, members))


def test_only_the_replicas_of_the_chosen_branch_run(members, stages, journal):
    def build(inp):
        n = stages[0].play.bind(inp)
        is_odd = stages[0].apply.bind(lambda n: n % 2, n)
        odd, even = Replicas(members[:2]), Replicas(members[1:])
        return cond(is_odd, lambda: odd.noting.bind(journal, n), lambda: even.double.bind(n))

    with compiled(build) as graph:
        assert graph.execute(range(150)).get() == [n if n % 2 else 2 * n for n in range(150)]
    assert sorted(int(line.split()[1]) for line in journal.lines()) == list(range(1, 150, 2))


def test_a_replica_takes_batches(members, chosen_by, gate):
    with compiled(lambda inp: Replicas(members[:1]).together.bind(chosen_by(inp))) as graph:
        assert graph.plan.dataflow.pools[-1].limit == 8
        graph.execute(gate)
        gate.wait_until_reached()
        refs = [graph.execute(n) for n in range(20)]
        eventually(lambda: sum(one.held_back for one in graph.stats().pools) > 0)
        gate.open()
        results = [ref.get() for ref in refs]
    assert [value for *_, value in results] == list(range(20))
    assert max(size for _, size, _ in results) == 4


def test_equal_keys_go_to_one_replica_and_move_only_from_one_that_leaves(ray, members, chosen_by):
    with InputNode() as inp:
        replicas = Replicas(members, key=chosen_by(inp.user))
        output = replicas.where.bind(inp.value)
    keys = [*range(20), *map(str, range(20)), b"x", ("a", 1), ("a", (2, b""))]

    def places():
        return [ref.get()[0] for ref in [graph.execute(user=key, value=0) for key in keys]]

    with output.compile(get_timeout=MAX_WAIT) as graph:
        before, pids = places(), pids_of(ray, members)
        assert places() == before and set(before) == set(pids)
        assert graph.execute(user=np.int64(7), value=0).get()[0] == before[7]
        graph.set_replicas(replicas, members[1:])
        after = places()
        assert all(new == old or old == pids[0] for old, new in zip(before, after, strict=True))
        assert pids[0] not in after
        with pytest.raises(TypeError, match=r"key of Replicas must be .* not a float"):
            graph.execute(user=1.5, value=0).get()


def test_each_item_can_have_its_own_key(members, stages):
    def build(inp):
        n = stages[0].play.bind(inp)
        return Replicas(members, key=stages[0].apply.bind(lambda n: n % 5, n)).where.bind(n)

    with compiled(build) as graph:
        items = graph.execute(range(100)).get()
    assert [value for _, value in items] == list(range(100))
    assert len({(value % 5, pid) for pid, value in items}) == 5


def test_async_replicas_serve_asyncio_clients(async_stages, members):
    async def main():
        output = output_of(lambda inp: Replicas(async_stages).obey.bind(inp))
        async with await output.compile_async() as graph:

            async def client(first):
                return [await (await graph.execute_async(n)) for n in range(first, first + 20)]

            return await asyncio.gather(*map(client, range(0, 400, 20)))

    assert list(itertools.chain(*asyncio.run(main()))) == list(range(400))


def test_a_replica_can_read_a_whole_stream(async_stages, stages, new_feed):
    def build(inp):
        return Replicas(async_stages).read.bind(stages[0].play.bind(inp).iterator(), 100)

    with compiled(build) as graph:
        feeds = [new_feed() for _ in range(5)]
        assert list(graph.map(feeds)) == [list(range(100))] * 5
        eventually(lambda: all(feed.is_closed for feed in feeds))


def test_a_stream_closes_if_its_replicas_branch_is_not_chosen(async_stages, stages, new_feed):
    def build(inp):
        items = stages[0].play.bind(inp[1])
        return cond(
            inp[0], lambda: Replicas(async_stages).read.bind(items.iterator(), 2), lambda: 0
        )

    with compiled(build) as graph:
        assert graph.execute(True, new_feed()).get() == [0, 1]
        assert graph.execute(False, new_feed()).get() == 0
        graph.drain(MAX_WAIT)


def test_a_pause_midway_holds_the_replicas(members, stages, journal, new_feed):
    def build(inp):
        return Replicas(members).noting.bind(journal, stages[0].play.bind(inp))

    with compiled(build) as graph:
        stream = graph.execute(range(50))
        with graph.paused(midway=True):
            count = len(journal.lines())
            assert graph.status().submitted == 1
            assert len(journal.lines()) == count
        assert stream.get() == list(range(50))
    assert Counter(line.split()[1] for line in journal.lines()) == Counter(map(str, range(50)))


def test_mistakes_are_refused_by_name(ray, members, stages):
    with pytest.raises(TypeError, match="takes a list of actors"):
        Replicas(members[0])
    with pytest.raises(TypeError, match=r"the handles that .remote"):
        Replicas(["text"])
    with pytest.raises(ValueError, match="at least one"):
        Replicas([])
    with pytest.raises(ValueError, match="same actor twice"):
        Replicas([members[0], members[0]])
    with pytest.raises(TypeError, match="must be a node"):
        Replicas(members, key="user")
    with InputNode() as inp:
        with pytest.raises(AttributeError, match="Stage has no method 'where'"):
            Replicas([members[0], stages[0]]).where.bind(inp)
        step = Replicas(members).echo.bind(inp)
        with pytest.raises(CompileError, match="runs on Replicas"):
            lockstep([step, stages[0].echo.bind(inp)])
        with pytest.raises(CompileError, match="runs on Replicas"):
            allreduce.bind([step, stages[0].echo.bind(inp)])
    with pytest.raises(CompileError, match=r"since Replica.echo runs on Replicas"):
        compiled(lambda inp: Replicas(members).echo.bind(inp), ordered=True)
    with pytest.raises(NotImplementedError, match="only in a compiled graph"):
        output_of(lambda inp: Replicas(members).echo.bind(inp)).execute(1)
    with pytest.raises(CompileError, match=r"key of Replica.spell .* is a stream"):
        compiled(lambda inp: Replicas(members, key=(n := inp.each())).spell.bind(n))
