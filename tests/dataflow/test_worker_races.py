"""Where an actor's scheduler, its event loop and the user's own code meet."""

import asyncio
import itertools
import logging
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.channels import CPUCommunicator
from tensorwire.dag import Loop, allreduce, lockstep
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

from .stages import AsyncStage, MainThreadStage, compiled, read_until, take


def test_a_generator_that_swallows_its_cancellation_is_still_closed(async_stages, journal):
    async def stubborn():
        try:
            yield "first"
            try:
                journal.note("waiting")
                await asyncio.Future()
            except asyncio.CancelledError:
                yield "partial"
        finally:
            journal.note("closed")

    with compiled(lambda x: async_stages[0].generate_async.bind(x)) as graph:
        with graph.execute(stubborn):
            journal.wait_for("waiting")
        graph.drain(5)
    journal.wait_for("closed")


class Timed(AsyncStage):
    async def count(self, journal):
        async with asyncio.timeout(None) as self.limit:
            for number in itertools.count():
                journal.note(number)
                yield number

    async def expire(self):
        self.limit.reschedule(0)
        await asyncio.sleep(0.01)

    async def slow_to_close(self, journal):
        try:
            while True:
                yield
        finally:
            await asyncio.sleep(0.002)
            journal.note("closed")

    async def bad_at_closing(self, _):
        try:
            while True:
                yield
        finally:
            await asyncio.sleep(0.05)
            raise KeyError("in finally")

    async def read_ahead(self, items, journal):
        async def read():
            async for item in items:
                journal.note(item)

        reader = asyncio.create_task(read())
        for number in itertools.count():
            yield number, reader.done()


@pytest.fixture(scope="module")
def timed(local_cluster):
    """It has one place."""
    actor = local_cluster.remote(Timed).options(max_concurrency=1).remote()
    yield actor
    local_cluster.kill(actor)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs asyncio.timeout")
def test_a_timeout_around_a_yield_fails_only_its_own_stream(ray, timed, journal):
    with compiled(timed.count.bind, stream_buffer_items=4) as graph:
        ref = graph.execute(journal)
        journal.wait_for("3")
        ray.get(timed.expire.remote())
        assert read_until(TimeoutError, ref) == [0, 1, 2, 3]
        assert take(graph.execute(journal), 2) == [0, 1]


def test_cancelling_never_interrupts_a_generators_clean_up(timed, journal):
    with compiled(timed.slow_to_close.bind, stream_buffer_items=10_000) as graph:
        for _ in range(30):
            with graph.execute(journal) as ref:
                take(ref, 2)
        graph.drain(MAX_WAIT)
    assert journal.lines() == ["closed"] * 30


def test_cancelling_never_interrupts_the_clean_up_of_an_iterators_reader(
    stages, async_stages, journal
):
    async def read(items):
        try:
            async for item in items:
                if not item:
                    journal.note("began")
        finally:
            await asyncio.sleep(0.002)
            journal.note("closed")

    def build(_):
        items = stages[0].generate.bind(itertools.count)
        return async_stages[0].run.bind(read, items.iterator())

    with compiled(build) as graph:
        for count in range(1, 21):
            with graph.execute(None):
                while journal.lines().count("began") < count:
                    time.sleep(0.001)
        graph.drain(MAX_WAIT)
    assert journal.lines().count("closed") == 20


def test_an_error_of_a_generator_that_teardown_closes_is_logged(timed, caplog):
    with compiled(timed.bad_at_closing.bind) as graph:
        ref = graph.execute(None)
        take(ref, 1)
    eventually(lambda: "in finally" in caplog.text, 5)


def test_a_paused_generator_holds_no_place_for_a_task_of_its_own(timed, stages, journal, gate):
    def build(x):
        items = stages[0].obey.bind(stages[0].play.bind(x))
        return timed.read_ahead.bind(items.iterator(), journal)

    with compiled(build, stream_buffer_items=2) as graph:
        paused = graph.execute([gate])
        gate.wait_until_reached()
        take(paused, 1)
        time.sleep(0.05)
        gate.open()
        journal.wait_for("passed")
        assert graph.execute([]).next(5)[0] == 0


def test_an_error_in_one_iterator_closes_the_source_of_the_other(stages, async_stages, new_feed):
    async def pair_up(one, other):
        async for _ in one:
            await anext(other)

    def build(x):
        streams = [stages[n].play.bind(x[n]).iterator() for n in range(2)]
        return async_stages[0].run.bind(pair_up, *streams)

    with compiled(build) as graph:
        ref = graph.execute(new_feed([1, KeyError()]), endless := new_feed())
        with pytest.raises(KeyError):
            ref.get()
        graph.drain(5)
        assert not endless.is_open


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_step_cannot_hide_an_item_that_could_not_be_loaded(stages, async_stages):
    async def read(items):
        try:
            return [item async for item in items]
        except ValueError:
            return "cut short"

    def build(_):
        items = stages[0].generate.bind(lambda: [1, Unloadable(), 3])
        return async_stages[0].run.bind(read, items.iterator())

    with compiled(build) as graph, pytest.raises(ValueError, match="no number"):
        graph.execute(None).get()


def test_an_async_step_in_lockstep_holds_up_no_other_step(async_stages, gate):
    def build(x):
        lockstep(steps := [actor.obey.bind(x) for actor in async_stages])
        return steps

    with (
        compiled(build, ordered=False) as graph,
        compiled(async_stages[0].echo.bind, ordered=False) as other,
    ):
        cancelled, later = graph.execute(gate), graph.execute(7)
        gate.wait_until_reached()
        try:
            assert other.execute(1).get(5) == 1
            cancelled[0].cancel()
            with pytest.raises(TimeoutError):  # the members have to finish the call
                later[0].get(0.05)
        finally:
            gate.open()
        assert [ref.get() for ref in later] == [7, 7]
        with pytest.raises(KeyError):
            graph.execute(KeyError())[0].get()
        assert graph.execute(8)[1].get() == 8


def test_a_collective_gets_its_input_as_it_was_when_the_step_returned(stages, async_stages, gate):
    def fill(number, buffer=np.zeros(1)):  # noqa: B008
        buffer[:] = number
        return buffer

    def build(x):
        late = stages[1].apply.bind(lambda _: np.zeros(1), async_stages[0].obey.bind(x[1]))
        return allreduce.bind([stages[0].apply.bind(Kept(fill), x[0]), late])[0]

    with compiled(build, ordered=False) as graph:
        first = graph.execute(1, gate)
        gate.wait_until_reached()
        assert graph.execute(2, None).get() == 2
        gate.open()
        assert first.get() == 1


@pytest.mark.long
def test_transfers_stay_in_step_through_cancels_errors_and_pauses(stages, async_stages):
    torch = pytest.importorskip("torch")
    a, b = stages[0], async_stages[0]

    def tensors(start):
        for number in itertools.count(start):
            if number == 503:
                raise KeyError(number)
            yield torch.full((1000,), number)

    def build(x):
        link = CPUCommunicator(2, [a, b])
        there = a.generate.bind(tensors, x).with_tensor_transport(link)
        return a.apply.bind(
            lambda one: int(one[-1]), b.echo.bind(there).with_tensor_transport(link)
        )

    with compiled(build, stream_buffer_items=4) as graph:
        kept = graph.execute(1000)
        for number in range(20):
            with graph.execute(number) as ref:
                assert take(ref, number % 3) == [number, number + 1][: number % 3]
                with graph.paused(MAX_WAIT, midway=True):
                    pass
            assert take(kept, 1) == [1000 + number]
        assert read_until(KeyError, graph.execute(500)) == [500, 501, 502]
        kept.cancel()
        graph.drain(MAX_WAIT)


class Kept:
    """A function that is the same in every call, although constants are copied."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return vars(sys).setdefault("kept_by_a_test", self.function)(*args)


@pytest.fixture(scope="module")
def main_thread_stage(local_cluster):
    actor = local_cluster.remote(MainThreadStage).remote()
    yield actor
    local_cluster.kill(actor)


@pytest.mark.parametrize("fails", [False, True])
def test_loop_state_is_freed_on_the_main_thread_if_the_steps_run_there(
    main_thread_stage, journal, fails
):
    def turn(state):
        if state is not None and fails:
            raise KeyError
        state = threading.Event()
        weakref.finalize(state, lambda: journal.note(threading.current_thread().name))
        return state

    def build(x):
        with Loop(x, max_turns=3) as loop:
            state = main_thread_stage.apply.bind(turn, *loop.state)
            flag = main_thread_stage.apply.bind(bool, state)
            loop.repeat(state)
        return flag

    with compiled(build) as graph:
        ref = graph.execute(None)
        assert read_until(KeyError, ref) if fails else ref.get()
        graph.drain(MAX_WAIT)
        assert journal.lines() == ["MainThread"] * (1 if fails else 3)


def test_a_step_on_the_main_thread_cannot_execute_its_own_graph(ray, main_thread_stage):
    def drive(handle):
        def step(_):
            return sys.graph.execute(None).get(2)

        with compiled(lambda x: handle.apply.bind(step, x), ordered=False) as sys.graph:
            try:
                return sys.graph.execute(None).get()
            except RuntimeError as error:
                return str(error)

    told = ray.get(main_thread_stage.apply.remote(drive, main_thread_stage), timeout=15)
    assert "cannot execute a graph that includes its actor" in told


def test_an_iterator_does_not_end_at_a_steps_stop_error(stages, async_stages, journal):
    async def read(items):
        journal.note([item async for item in items])

    def build(x):
        items = stages[1].obey.bind(stages[0].play.bind(x))
        return async_stages[0].run.bind(read, items.iterator())

    with compiled(build) as graph:
        with pytest.raises(Exception, match="StopAsyncIteration"):
            graph.execute([1, StopAsyncIteration()]).get()
        graph.drain(MAX_WAIT)
    assert journal.lines() == []


def in_a_thread(function):
    """Which takes its torch modes away with it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_generators_modes_and_its_threads_never_change_each_other():
    torch = pytest.importorskip("torch")
    from tensorwire.dag.runtime.worker.unordered.generators import EXHAUSTED, SyncGenerator

    def modes():
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def generate(mode):
        with mode():
            yield from (modes() for _ in range(3))

    def check():
        generator = SyncGenerator(lambda: generate(torch.inference_mode))
        assert generator.advance() == (True, False) and modes() == (False, True)
        with torch.inference_mode():
            assert len(list(iter(generator.advance, EXHAUSTED))) == 2
            del generator
            assert modes() == (True, False)
        with torch.no_grad():
            generator = SyncGenerator(lambda: generate(torch.no_grad))
            generator.advance()
        assert generator.advance() == (False, False) and modes() == (False, True)
        generator.close()
        assert modes() == (False, True)

    in_a_thread(check)


def test_a_generator_that_is_the_first_to_import_torch_keeps_its_modes(monkeypatch):
    torch = pytest.importorskip("torch")
    from tensorwire.dag.runtime.worker.unordered import generators, torch_modes

    loaded = {}
    monkeypatch.setattr(torch_modes, "imported", loaded.get)

    def generate():
        loaded["torch"] = torch
        with torch.no_grad(), torch.autocast("cpu"):
            while True:
                yield torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    def check():
        generator = generators.SyncGenerator(generate)
        for _ in range(2):
            assert generator.advance() == (False, True)
            assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        generator.close()

    in_a_thread(check)


@pytest.mark.long
def test_an_error_of_a_generator_that_a_peers_death_closes_is_logged(ray, timed, spawn, journal):
    def log_to(_, path):
        logging.getLogger("tensorwire").addHandler(logging.FileHandler(path))

    ray.get(timed.__ray_call__.remote(log_to, journal.path))
    peer = spawn()
    with compiled(lambda x: peer.echo.bind(timed.bad_at_closing.bind(x))) as graph:
        take(ref := graph.execute(None), 1)
        ray.kill(peer)
        eventually(lambda: "KeyError: 'in finally'" in journal.lines(), 10)
        read_until(ray.exceptions.ActorDiedError, ref)


@pytest.mark.long
def test_an_actor_closes_the_generators_of_its_own_graph_within_the_call_that_drives_it(
    ray, stages, spawn, new_feed, patch_in
):
    patch_in(stages[0], "tensorwire.dag.runtime.driver.supervisor.STOP_SECONDS", MAX_WAIT)

    def drive(handle, peer, feed):
        with compiled(lambda x: peer.echo.bind(handle.play.bind(x))) as graph:
            take(ref := graph.execute(feed), 1)
            ray.kill(peer)
            read_until(ray.exceptions.ActorDiedError, ref)
        return feed.is_open

    assert not ray.get(stages[0].apply.remote(drive, stages[0], spawn(), new_feed()))
