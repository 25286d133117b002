"""Draining, pausing, teardown, deaths and Ctrl-C, in mid-stream."""

import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels import ChannelClosedError
from tests.dag.test_interrupts import interrupted
from tests.support import leaks, scripts
from tests.support.actors import MAX_WAIT
from tests.support.faults import MB
from tests.support.leaks import eventually

from .stages import (
    OTHER_THREADS,
    SOURCES,
    Stage,
    compiled,
    looping,
    output_of,
    read_until,
    sources,
    take,
)

errors = pytest.importorskip("ray.exceptions")
pytestmark = pytest.mark.usefixtures("long_stop_timeout")
#: Teardown cancels an execution, and closes its graph.
STOPPED = (ChannelClosedError, errors.TaskCancelledError)


# Draining and pausing


def test_drain_and_paused_wait_for_streams(stages, new_feed, gate):
    with compiled(stages[0].play.bind) as graph, compiled(stages[0].echo.bind) as ordered:
        ref = graph.execute(feed := new_feed([0, gate, 2]))
        assert ref.next(MAX_WAIT) == 0
        with pytest.raises(TimeoutError):
            graph.drain(0.02)
        for either in (graph, ordered):
            with pytest.raises(TimeoutError), either.paused(0.02):
                pass
        gate.open()
        with ordered.paused(MAX_WAIT):
            assert feed.is_closed and ref.get(0) == ["passed", 2]


@sources("async generator", "loop")
def test_a_midway_pause_stops_executions_between_steps_until_its_end(
    ray, source, stages, async_stages, new_feed
):
    async def pause_async():
        async with graph.paused(MAX_WAIT, midway=True):
            check_that_nothing_moves()

    def check_that_nothing_moves():
        made = feed.made
        for _ in range(5):
            ray.get([actor.pid.remote() for actor in (*stages, *async_stages)], timeout=MAX_WAIT)
        assert feed.made == made and feed.is_open

    def wait_until_it_moves():
        made = feed.made
        eventually(lambda: feed.made > made)

    with compiled(lambda feed: stages[2].echo.bind(source(feed)).last()) as graph:
        with graph.execute(feed := new_feed()), ThreadPoolExecutor(1) as pool:
            wait_until_it_moves()
            with graph.paused(MAX_WAIT, midway=True):
                held = pool.submit(graph.execute, late := new_feed(["late"]))
                with graph.paused(MAX_WAIT, midway=True):
                    pass
                check_that_nothing_moves()
                assert late.lines() == []
            assert held.result(MAX_WAIT).get() == "late"
            wait_until_it_moves()
            asyncio.run(pause_async())
            wait_until_it_moves()
        graph.drain(MAX_WAIT)


@sources("generator", "async loop")
def test_a_midway_pause_waits_for_a_running_step_and_one_that_times_out_holds_nothing(
    source, new_feed, gate
):
    with compiled(source) as graph:
        ref = graph.execute(new_feed([0, gate, *range(200)]))
        gate.wait_until_reached()
        with pytest.raises(TimeoutError), graph.paused(0.05, midway=True):
            pass
        gate.open()
        assert ref.get() == [0, "passed", *range(200)]


def test_weights_can_change_in_mid_episode_and_a_paused_execution_keeps_its_place(
    ray, stages, new_feed
):
    def build(feed):
        items = looping(*stages[:2], feed, max_active=1)
        return stages[2].collect.bind(items, stages[2].apply.bind(version, items))

    def version(_):
        return os.environ.get("TESTS_WEIGHTS", "old")

    with compiled(build, stream_buffer_items=2) as graph:
        first, second = graph.execute(new_feed(range(50))), graph.execute(waiting := new_feed([0]))
        items = take(first, 5)
        with graph.paused(MAX_WAIT, midway=True):
            ray.get(stages[2].apply.remote(lambda: os.environ.update(TESTS_WEIGHTS="new")))
            assert waiting.lines() == []
        items += first.get()
        assert second.get() == [((0, "new"), {})]
    ray.get(stages[2].apply.remote(lambda: os.environ.pop("TESTS_WEIGHTS")))
    numbers, versions = zip(*(args for args, _ in items), strict=True)
    assert numbers == tuple(range(50))
    assert [name for name, _ in itertools.groupby(versions)] == ["old", "new"]


# Teardown


@sources("generator", "async generator", "loop", "main-thread loop", long=SOURCES + OTHER_THREADS)
def test_teardown_cancels_a_stream_and_the_items_that_arrived_stay_readable(source, new_feed):
    graph = compiled(source, stream_buffer_items=4, teardown_timeout=MAX_WAIT)
    finished = graph.execute(new_feed([1, 2]))
    graph.drain(MAX_WAIT)
    ref = graph.execute(feed := new_feed(size=MB))
    eventually(lambda: feed.made >= 4)
    assert graph.execute(new_feed([0])).get() == [0]  # which came after those items
    graph.teardown()
    assert feed.is_closed and finished.get() == [1, 2]
    assert [item[-1] for item in read_until(STOPPED, ref)][:3] == [0, 1, 2]


@pytest.mark.parametrize("how", ["with", "async with", "dropping"])
def test_leaving_a_graph_ends_its_endless_streams(stages, new_feed, how):
    async def use():
        async with await output.compile_async() as graph:
            ref = await graph.execute_async(feed)
            assert await anext(aiter(ref)) == 0
        return ref

    output, feed = output_of(lambda feed: looping(*stages[:2], feed)), new_feed()
    if how == "with":
        with output.compile() as graph:
            take(ref := graph.execute(feed), 1)
    elif how == "async with":
        ref = asyncio.run(use())
    else:
        assert take(output.compile().execute(feed), 200) == list(range(200))
        eventually(lambda: feed.is_closed)
        return
    assert feed.is_closed
    items = read_until(STOPPED, ref)
    assert items == list(range(1, len(items) + 1))


@sources("loop")
def test_teardown_finishes_the_executions_that_have_no_stream_output(source, new_feed, gate):
    graph = compiled(lambda feed: source(feed).collect())
    ref = graph.execute(new_feed([gate, *range(300)]))
    graph.execute(dropped := new_feed(range(300)))
    gate.wait_until_reached()
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(graph.teardown)
        with pytest.raises(TimeoutError):
            stopping.result(0.05)
        gate.open()
        stopping.result(MAX_WAIT)
    assert ref.get(0) == ["passed", *range(300)] and dropped.made == 300


@sources("loop")
def test_a_turn_is_not_progress_for_the_teardown_timeout(source, new_feed, caplog):
    graph = compiled(lambda feed: source(feed).last(), teardown_timeout=0.1)
    ref = graph.execute(feed := new_feed())
    eventually(lambda: feed.made)
    graph.teardown()
    with pytest.raises(STOPPED):
        ref.get(0)
    eventually(lambda: feed.is_closed)  # teardown waits for it only a second
    assert caplog.messages


EXITING = """
    import sys
    from tests.dataflow.stages import Feed, compiled, looping

    keeper, decider = map(ray.get_actor, ["Stage-0", "Stage-1"])
    streaming = compiled(keeper.play.bind)
    stream = streaming.execute(Feed(sys.argv[1]))
    stream.next()
    summing = compiled(lambda feed: looping(keeper, decider, feed).last())
    summing.execute(Feed(sys.argv[2], range(500)))
"""


def test_exit_cancels_streams_and_finishes_the_rest(ray, stages, new_feed, tmp_path):
    endless, finite = new_feed(), new_feed()
    program = scripts.write(tmp_path, scripts.joining(ray), EXITING)
    scripts.run_forked(program, endless.path, finite.path)
    eventually(lambda: endless.is_closed and finite.is_closed)
    assert finite.made == 500


# Deaths


@sources("generator", long=["async generator", "async loop"])
def test_a_readers_death_closes_the_source_and_the_graph_recovers(ray, source, spawn, new_feed):
    victim = spawn(Stage, max_restarts=1)
    pid = ray.get(victim.pid.remote())
    with compiled(lambda feed: victim.echo.bind(source(feed)), stream_buffer_items=4) as graph:
        ref = graph.execute(feed := new_feed(size=MB))
        eventually(lambda: feed.made >= 5)
        assert graph.execute(new_feed([0])).get() == [0]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: graph.is_teardown and feed.is_closed)
        graph.recover(MAX_WAIT)
        assert graph.execute(new_feed(range(200))).get() == list(range(200))
        items = [item[-1] for item in read_until(errors.ActorDiedError, ref, f"pid {pid}")]
        assert items and items == list(range(len(items)))
        ref.cancel()  # it is of the graph before the recovery
        assert graph.execute(new_feed([1])).get() == [1]


def test_a_death_in_a_loop_fails_every_waiter_and_frees_the_state_and_the_places(
    ray, stages, async_stages, spawn, new_feed, journal
):
    async def read(items):
        try:
            async for _ in items:
                pass
        finally:
            journal.note("left")

    def build(feed):
        items = looping(stages[0], victim, feed, max_active=1)
        return async_stages[0].run.bind(read, items.iterator())

    victim = spawn(Stage, max_restarts=1)
    pid = ray.get(victim.pid.remote())
    with compiled(build) as graph, ThreadPoolExecutor(3) as pool:
        refs = graph.execute(feed := new_feed()), graph.execute(waiting := new_feed())
        waiters = [*(pool.submit(ref.get) for ref in refs), pool.submit(graph.drain)]
        eventually(lambda: feed.made > 200)
        os.kill(pid, signal.SIGKILL)
        for waiter in waiters:
            with pytest.raises(errors.ActorDiedError):
                waiter.result(MAX_WAIT)
        graph.recover(MAX_WAIT)
        assert feed.is_closed and waiting.lines() == []
        journal.wait_for("left")
        assert graph.execute(new_feed(range(5))).get() is None


def test_the_drivers_death_leaves_nothing_open_in_its_actors(
    ray, stages, async_stages, spawn, new_feed
):
    def start(instance):
        builds = a.play.bind, async_stages[0].play.bind, lambda feed: looping(a, b, feed).last()
        instance.graphs = list(map(compiled, builds))
        instance.refs = [g.execute(feed) for g, feed in zip(instance.graphs, feeds, strict=True)]
        return os.getpid()

    a, b, _ = stages
    feeds = [new_feed(size=MB) for _ in range(3)]
    pid = ray.get(spawn().__ray_call__.remote(start))
    eventually(lambda: all(feed.made for feed in feeds))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(feed.is_closed for feed in feeds) and not leaks.shared_bytes())


def test_recover_leaves_the_streams_of_a_healthy_graph_alone(stages):
    with compiled(stages[0].play.bind) as graph:
        ref = graph.execute(range(200))
        graph.recover(MAX_WAIT)
        assert ref.get() == list(range(200))


# Ctrl-C


@sources("generator")
def test_ctrl_c_in_mid_stream_leaves_nothing_open(source, new_feed):
    def press():
        eventually(lambda: feed.made > 100)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    feed = new_feed(size=MB // 8)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt), compiled(source) as graph:
        ref = graph.execute(feed)
        pool.submit(press)
        for _ in ref:
            pass
    eventually(lambda: feed.is_closed)
    assert graph.is_teardown


@pytest.mark.parametrize("read", ["next", "get"])
def test_an_interrupted_read_loses_no_item(stages, read):
    with compiled(stages[0].play.bind, stream_buffer_items=2) as graph:
        for at in itertools.count():
            ref, items = graph.execute(range(3)), []
            keep = items.append if read == "next" else items.extend
            was_interrupted = interrupted(
                lambda keep=keep, ref=ref: keep(getattr(ref, read)(MAX_WAIT)), at, anywhere=False
            )
            assert items + ref.get() == [0, 1, 2], at
            if not was_interrupted:
                break
    assert at > 2


def test_an_interrupted_execute_or_cancel_leaves_no_stream_running(stages, new_feed):
    def start_and_cancel():
        refs.append(graph.execute(feed))
        refs[0].cancel()

    feed, refs = new_feed(), []
    with compiled(lambda feed: looping(*stages[:2], feed, max_active=1)) as graph:
        for at in itertools.count():
            was_interrupted = interrupted(start_and_cancel, at, anywhere=False)
            while refs:
                refs.pop().cancel()
            assert graph.execute(new_feed([at])).get() == [at]
            if not was_interrupted:
                break
        graph.drain(MAX_WAIT)
        assert at > 5 and not feed.is_open
