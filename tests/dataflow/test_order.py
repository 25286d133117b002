"""What runs when, in an unordered graph and beside one."""

import asyncio
import itertools
import threading
import time

import pytest

from tensorwire.dag import as_completed, wait
from tests.dag.helpers import repeat
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually

from .stages import AsyncStage, MainThreadStage, Stage, compiled, looping, output_of, sources, take


def test_executions_overtake_and_each_ref_finishes_on_its_own(stages, async_stages, new_gate):
    async def first_to_finish():
        futures = [ref.as_future() for ref in refs[:2]]
        gates[1].open()
        done, _ = await asyncio.wait(futures, timeout=MAX_WAIT, return_when="FIRST_COMPLETED")
        return [future in done for future in futures]

    gates = [new_gate() for _ in range(3)]
    output = lambda x: stages[0].echo.bind(async_stages[0].obey.bind(x))  # noqa: E731
    with compiled(output, ordered=False) as graph:
        refs = [graph.execute(gate) for gate in gates]
        assert graph.execute("fast").get() == "fast"
        finishing = as_completed(refs, MAX_WAIT)
        gates[2].open()
        assert next(finishing) is refs[2]
        assert wait(refs, timeout=MAX_WAIT) == ([refs[2]], refs[:2])
        assert asyncio.run(first_to_finish()) == [False, True]
        gates[0].open()


def test_a_plain_ref_waits_for_the_whole_execution(stages, gate):
    a, b, _ = stages
    with compiled(lambda x: [a.echo.bind(x[0]), b.obey.bind(x[1])], ordered=False) as graph:
        fast, _slow = graph.execute(1, gate)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            fast.get(0.05)
        gate.open()
        assert fast.get() == 1


@pytest.mark.parametrize("slow_is_ordered", [False, True])
def test_a_slow_graph_does_not_hold_up_a_fast_one_on_an_actor_that_they_share(
    stages, gate, slow_is_ordered
):
    learner, one, other = stages
    with (
        chain(one.obey, learner.echo, **{} if slow_is_ordered else {"ordered": False}) as slow,
        chain(other.obey, learner.echo, ordered=False) as fast,
    ):
        held = slow.execute(gate)
        gate.wait_until_reached()
        assert [fast.execute(n).get(MAX_WAIT) for n in range(100)] == list(range(100))
        gate.open()
        assert held.get(MAX_WAIT) == "passed"


@pytest.mark.parametrize("putter", [{}, {"ordered": False}], ids=["ordered", "unordered"])
def test_a_step_that_awaits_can_be_woken_by_another_graph(async_stages, putter):
    async def swap(value):
        queue = vars(asyncio.get_running_loop()).setdefault("tests_queue", asyncio.Queue())
        return await (queue.get() if value is None else queue.put(value))

    def build(value):
        return async_stages[0].run.bind(swap, value)

    with compiled(build, ordered=False) as taking, compiled(build, **putter) as putting:
        taken = taking.execute(None)
        putting.execute(5)
        assert taken.get() == 5


def test_ready_steps_run_in_the_order_in_which_they_have_waited(stages, journal, gate):
    """So two long streams alternate, where a stack would finish one first."""
    a = stages[0]

    def build(inp):
        return a.note.bind(
            journal, inp[0], a.generate.bind(range, inp[1]).after(a.obey.bind(inp[2]))
        )

    with compiled(lambda inp: build(inp).last()) as graph:
        graph.execute("first", 1, gate)
        gate.wait_until_reached()
        for name in "abc":
            graph.execute(name, 300, None)
        gate.open()
    runs = [(name, len(list(run))) for name, run in itertools.groupby(journal.lines())]
    assert [*dict(runs)] == ["first", *"abc"]
    assert max(length for _, length in runs) <= 100


def test_a_streams_end_does_not_wait_behind_other_executions(stages, new_gate):
    earlier, first, second = new_gate(), new_gate(), new_gate()
    with compiled(lambda inp: stages[1].obey.bind(stages[0].play.bind(inp))) as graph:
        kept = graph.execute([earlier])
        earlier.wait_until_reached()
        ending, stuck = graph.execute([first]), graph.execute([second])
        eventually(lambda: graph.stats().steps[0].count >= 3)
        earlier.open()
        first.wait_until_reached()
        first.open()
        second.wait_until_reached()
        assert ending.get() == ["passed"]
        second.open()
        assert stuck.get() == kept.get() == ["passed"]


@sources("generator", "async generator", "loop", long=["async loop", "main-thread generator"])
def test_an_endless_source_starves_no_execution_graph_or_call(ray, source, new_feed):
    with compiled(lambda feed: source(feed).last()) as graph:
        with graph.execute(feed := new_feed()), graph.execute(new_feed()):
            eventually(lambda: feed.made)
            actor = source.actor
            assert graph.execute(new_feed(range(50))).get() == 49
            assert ray.get(actor.echo.remote("call"), timeout=MAX_WAIT) == "call"
            with chain(actor.echo) as ordered, chain(actor.echo, ordered=False) as unordered:
                for other in (ordered, unordered):
                    assert [other.execute(n).get(MAX_WAIT) for n in range(5)] == list(range(5))
        graph.drain(MAX_WAIT)


def test_a_flood_of_ordered_executions_starves_no_stream_and_keeps_its_order(ray, stages):
    a, b, _ = stages
    with (
        compiled(lambda x: b.echo.bind(a.play.bind(x)).last()) as streaming,
        chain(a.echo, b.record) as one,
        chain(b.record) as other,
    ):
        ray.get(b.__ray_call__.remote(lambda self: self.log.clear()))
        ref, count, deadline = streaming.execute(range(500)), 0, time.monotonic() + MAX_WAIT
        while (count < 100 or not ref.done()) and time.monotonic() < deadline:
            (one if count % 2 else other).execute(count)
            count += 1
        assert ref.get(0) == 499
    assert ray.get(b.history.remote()) == list(range(count))


class Exclusive(Stage):
    """Its methods fail if two of them overlap."""

    def __init__(self):
        self.lock = threading.Lock()

    def echo(self, value):
        assert self.lock.acquire(blocking=False)
        time.sleep(0.0005)
        self.lock.release()
        return value

    def play(self, items):
        yield from map(self.echo, items)


@pytest.mark.parametrize("max_concurrency", [1, 4])
def test_an_actor_runs_one_sync_step_at_a_time(ray, spawn, max_concurrency):
    """A threaded actor may overlap them with calls, and with the steps of ordered graphs."""
    actor = spawn(Exclusive, max_concurrency=max_concurrency)
    with (
        compiled(lambda x: actor.echo.bind(actor.play.bind(x))) as graph,
        chain(actor.echo, ordered=None if max_concurrency == 1 else False) as other,
    ):
        refs = [graph.execute(range(20)) for _ in range(4)]
        others = [other.execute(n) for n in range(20)]
        calls = [actor.echo.remote(n) for n in range(20) if max_concurrency == 1]
        assert [ref.get() for ref in refs] == [ray.get(others, timeout=MAX_WAIT)] * 4
        assert ray.get(calls, timeout=MAX_WAIT) == list(range(len(calls)))


def test_the_main_thread_runs_every_part_of_a_generator_if_the_actor_asks(spawn, journal):
    def generate():
        try:
            while True:
                yield threading.current_thread() is threading.main_thread()
        finally:
            journal.note(threading.current_thread() is threading.main_thread())

    actor = spawn(MainThreadStage)
    with compiled(lambda _: actor.generate.bind(generate), stream_buffer_items=2) as graph:
        with graph.execute(None) as ref:
            assert all(take(ref, 5))
        take(ref := graph.execute(None), 1)
    eventually(lambda: len(journal.lines()) == 2)
    assert journal.lines() == ["True", "True"]


def test_async_steps_overlap_up_to_max_concurrency(spawn, new_gate):
    actor, gates = spawn(AsyncStage, max_concurrency=2), [new_gate() for _ in range(2)]
    with compiled(actor.obey.bind, ordered=False) as graph:
        refs = [graph.execute(order) for order in (*gates, "third")]
        for gate in gates:
            gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            refs[2].get(0.05)
        gates[1].open()
        assert refs[2].get() == "third" and not refs[0].done()
        gates[0].open()


def test_async_steps_hold_no_place_while_they_wait_for_an_item_or_for_room(
    ray, spawn, stages, new_feed, gate
):
    actor = spawn(AsyncStage, max_concurrency=1)
    with (
        compiled(actor.play.bind) as making,
        compiled(lambda feed: actor.read.bind(stages[0].play.bind(feed).iterator())) as reading,
    ):
        full = making.execute(feed := new_feed())
        starved = [reading.execute(new_feed([gate, n])) for n in range(3)]
        gate.wait_until_reached()
        eventually(lambda: feed.made >= 64)
        assert making.execute(new_feed(range(100))).get() == list(range(100))
        assert ray.get(actor.obey.remote(1), timeout=MAX_WAIT) == 1
        gate.open()
        assert [ref.get() for ref in starved] == [["passed", n] for n in range(3)]
        assert take(full, 100) == list(range(100))


def test_the_steps_of_one_scope_run_in_bind_order_for_each_item(stages, journal, gate):
    """Although the second has its items long before the first."""
    a, b, c = stages

    def build(inp):
        items = a.play.bind(inp)
        late = b.apply.bind(lambda n: gate.pass_through() or f"first {n}", items)
        early = a.apply.bind("second {}".format, items)
        return [c.note.bind(journal, late).last(), c.note.bind(journal, early).last()]

    with compiled(build) as graph, compiled(lambda x: c.echo.bind(a.play.bind(x))) as other:
        refs = graph.execute(range(200))
        gate.wait_until_reached()
        assert other.execute(range(200)).get() == list(range(200)) and journal.lines() == []
        gate.open()
        assert refs[0].get() == "first 199"
    lines = journal.lines()
    assert all(lines.index(f"first {n}") < lines.index(f"second {n}") for n in range(200))
    for step in ("first", "second"):
        assert [line for line in lines if step in line] == [f"{step} {n}" for n in range(200)]


def test_an_async_step_takes_its_items_in_order(stages, async_stages, journal):
    async def work(item):
        journal.note(item)
        await asyncio.sleep(0.002 * (item % 3 == 0))
        return item

    with compiled(lambda x: async_stages[0].run.bind(work, stages[0].play.bind(x))) as graph:
        assert graph.execute(range(30)).get() == list(range(30))
    assert journal.lines() == list(map(str, range(30)))


@pytest.mark.parametrize("is_after", [False, True])
def test_between_scopes_only_data_and_after_give_order(stages, journal, new_feed, gate, is_after):
    a, b, _ = stages

    def build(feed):
        for_each = b.note.bind(journal, a.play.bind(feed))
        once = b.note.bind(journal, "once")
        return [for_each, once.after(for_each) if is_after else once]

    with compiled(build) as graph:
        stream, once = graph.execute(new_feed([gate, 1]))
        if not is_after:
            journal.wait_for("once")
        gate.open()
        assert (stream.get(), once.get()) == (["passed", 1], "once")
    assert journal.lines() == (["passed", "1", "once"] if is_after else ["once", "passed", "1"])


# An actor that drives a graph which includes it


def by_iterating(graph, feed):
    return list(graph.execute(feed))


def by_getting(graph, feed):
    return [graph.execute(feed) for _ in range(3)][-1].get()


def by_awaiting(graph, feed):
    async def read():
        return [item async for item in await graph.execute_async(feed)]

    return asyncio.run(read())


@pytest.mark.parametrize("kind", [Stage, repeat(MainThreadStage)])
def test_an_actor_can_read_the_streams_of_a_graph_that_includes_it(
    ray, stages, spawn, new_feed, kind
):
    a, b = stages[0] if kind is Stage else spawn(kind), stages[1]
    finite, endless = new_feed(range(10)), new_feed()

    def drive():
        results = []
        for build in (
            lambda x: a.echo.bind(b.echo.bind(a.play.bind(x))),
            lambda x: looping(a, b, x),
        ):
            with compiled(build, stream_buffer_items=4) as graph:
                results += [read(graph, finite) for read in (by_iterating, by_getting, by_awaiting)]
                results.append(take(_kept := graph.execute(endless), 10))
        return results

    assert ray.get(a.apply.remote(drive), timeout=MAX_WAIT) == [list(range(10))] * 8
    eventually(lambda: not endless.is_open and not finite.is_open)


def test_an_async_actor_can_read_the_streams_of_a_graph_that_includes_it(
    ray, stages, async_stages, new_feed
):
    async def drive():
        output = output_of(
            lambda x: me.read.bind(other.echo.bind(me.play.bind(x)).iterator()).each()
        )
        async with await output.compile_async() as graph:
            return [item async for item in await graph.execute_async(feed)]

    me, other, feed = async_stages[0], stages[0], new_feed(range(200))
    assert ray.get(me.run.remote(drive), timeout=MAX_WAIT) == list(range(200))
