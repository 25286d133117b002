"""The driver of an unordered graph under threads, asyncio and Ctrl-C."""

import asyncio
import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from traceback import walk_stack

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.channels.platform.error_types import TaskCancelledError
from tensorwire.dag import InputNode, MultiOutputNode, ResultTimeoutError, wait
from tests.channels.test_channel_ray import is_counted
from tests.dag.test_interrupts import interrupted
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain


@pytest.fixture
def actor(plain):
    return plain()


def counting(actor, **options):
    with InputNode() as stop:
        return compile_plain(actor.bind("echo", stop).each(), **options)


def echoing(actor, **options):
    with InputNode() as order:
        return compile_plain(actor.bind("obey", order), ordered=False, **options)


def meanwhile(action, other, at):
    """Run `action`, and `other` at its `at`th call or return, as another thread could."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter) == at and other())
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(counter) > at


def test_an_interrupted_execute_leaves_nothing_to_wait_for(actor):
    with counting(actor) as graph, ThreadPoolExecutor(1) as elsewhere:
        for at in itertools.count():
            was_cut = interrupted(lambda: graph.execute(range(10**9)), at, anywhere=False)
            elsewhere.submit(graph.drain, 5).result()
            if not was_cut:
                break
        assert at > 10 and not graph._session._table.calls


@pytest.mark.parametrize("value", [[1, "plain"], {"not plain"}])
def test_an_interrupted_call_or_get_loses_no_result(actor, value):
    with echoing(actor) as graph:
        for at in itertools.count():
            ref = graph.execute(value)
            was_cut = interrupted(lambda: (graph.execute(value), ref.get()), at, anywhere=False)  # noqa: B023
            assert ref.get(MAX_WAIT) == value and ref.get() is ref.get()
            if not was_cut:
                break
        graph.drain(MAX_WAIT)
        assert at > 5 and not graph._session._table.calls


def test_two_readers_of_a_plain_result_get_the_same_object(actor):
    with echoing(actor) as graph:
        for at in itertools.count():
            ref, values = graph.execute([at]), []

            def read(ref=ref, values=values):
                values.append(ref.get(MAX_WAIT))

            if not meanwhile(read, read, at):
                break
            assert values[0] == [at] and values[0] is values[1]
        assert at > 3


def test_a_plain_call_that_races_with_teardown_is_finished_or_refused(actor):
    outcomes = set()
    for at in itertools.count():
        graph, refs, submitted = echoing(actor), [], []

        def call(graph=graph, refs=refs):
            with suppress(ChannelClosedError):
                refs.append(graph.execute(1))

        def refuse(session=graph._session, submitted=submitted):
            session.supervisor.refuse("torn down")
            submitted.append(session.result_table.submitted)

        has_raced = meanwhile(call, refuse, at)
        graph.teardown()
        if not has_raced or not submitted:
            break
        assert [ref.get(0) for ref in refs] == [1] * submitted[0]
        outcomes.add(submitted[0])
    assert outcomes == {0, 1}


def test_a_loop_that_is_interrupted_as_it_wakes_its_tasks_can_go_on(actor):
    async def ask(graph, value):
        return await (await graph.execute_async(value))

    def interrupt_looking(frame, event, _):
        is_inside = any(one.f_code.co_name == "_look" for one, _ in walk_stack(frame.f_back))
        is_ours = event == "call" and "asyncio" not in frame.f_code.co_filename
        if is_inside and is_ours and next(counter) == at:
            raise KeyboardInterrupt

    with echoing(actor) as graph, closing(asyncio.new_event_loop()) as loop:
        cuts = 0
        for at in range(12):  # noqa: B007
            counter = itertools.count()
            answers = asyncio.gather(*(loop.create_task(ask(graph, n)) for n in range(3)))
            sys.setprofile(interrupt_looking)
            try:
                loop.run_until_complete(answers)
            except KeyboardInterrupt:
                cuts += 1
            finally:
                sys.setprofile(None)
            assert loop.run_until_complete(asyncio.wait_for(answers, MAX_WAIT)) == [0, 1, 2]
        assert cuts > 2


def test_waiting_tasks_leave_nothing_with_the_graph_or_the_loop(actor, gate):
    async def main(graph):
        ref = await graph.execute_async(gate)
        cancelled, late = ref.as_future(), ref.as_future()
        await asyncio.sleep(0.01)
        cancelled.cancel()
        with pytest.raises(ResultTimeoutError):
            await late
        gate.open()
        await asyncio.to_thread(graph.drain, MAX_WAIT)
        assert await ref == "passed"
        return weakref.ref(asyncio.get_running_loop())

    with echoing(actor, get_timeout=0.05) as graph:
        loop = asyncio.run(main(graph))
        gc.collect()
        assert loop() is None and not graph._session.waits._by_loop


def test_an_interrupted_read_neither_loses_nor_repeats_an_item(actor):
    with counting(actor, stream_buffer_items=2) as graph:
        stream, items = graph.execute(range(10**9)), []

        def read():
            for _ in range(3):
                items.append(stream.next(MAX_WAIT))

        for at in range(100):
            interrupted(read, at, anywhere=False)
        assert items == [*range(len(items))] and len(items) > 30


def test_an_interrupted_wait_does_not_keep_a_dropped_stream_running(actor, gate):
    with InputNode() as order, compile_plain(actor.bind("obey", order).each()) as graph:
        for at in itertools.count():
            refs = [graph.execute(gate)]
            execution = weakref.ref(refs[0]._execution)
            was_cut = interrupted(partial(wait, refs, timeout=0), at, anywhere=False)
            refs.clear()
            gc.collect(0)
            assert execution() is None
            if not was_cut:
                break
        gate.open()


def test_a_cancel_that_races_with_the_end_does_not_undo_a_success(actor, new_gate):
    def outcome(ref):
        try:
            return ref.get(MAX_WAIT)
        except TaskCancelledError:
            return "cancelled"

    with InputNode() as order:
        graph = compile_plain(actor.bind("obey", order).each())
    with graph:
        seen = set()
        for at in itertools.count():
            gate, outcomes = new_gate(), []
            stream = graph.execute(gate)

            def finish(gate=gate, stream=stream, outcomes=outcomes):
                gate.open()
                outcomes.append(outcome(stream))

            if not meanwhile(stream.cancel, finish, at):
                break
            assert [*outcomes, outcome(stream)] in ([[*"passed"], []], ["cancelled"] * 2)
            seen.add(type(outcomes[0]))
        gate.open()
        assert seen == {list, str}


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration])
def test_a_step_that_raises_the_end_of_iteration_does_not_pass_for_the_end(workers, kind):
    async def read(stream):
        return [item async for item in stream]

    def step(item):
        if item == 2:
            raise kind
        return item

    with InputNode() as items:
        graph = workers[0].apply.bind(step, workers[0].echo.bind(items).each()).compile()
    with graph:
        with pytest.raises(Exception, match=kind.__name__):
            list(graph.execute(range(5)))
        with pytest.raises(Exception, match=kind.__name__):
            asyncio.run(read(graph.execute(range(5))))


def test_threads_and_tasks_share_streams_and_each_item_goes_to_one(actor):
    async def read_together(streams):
        async def read(stream):
            return [item async for item in stream]

        return await asyncio.gather(*map(read, streams * 2))

    def read_in_turn(streams):
        return [list(stream) for stream in streams]

    with counting(actor, stream_buffer_items=3) as graph, ThreadPoolExecutor(3) as pool:
        streams = [graph.execute(range(n * 1000, n * 1000 + 500)) for n in range(4)]
        readers = [pool.submit(read_in_turn, order) for order in (streams, streams[::-1])]
        readers.append(pool.submit(asyncio.run, read_together(streams)))
        parts = [part for reader in readers for part in reader.result(MAX_WAIT)]
    assert all(part == sorted(part) for part in parts)
    expected = [item for n in range(4) for item in range(n * 1000, n * 1000 + 500)]
    assert sorted(itertools.chain(*parts)) == expected


@pytest.mark.parametrize("tasks", [1, 3])
def test_another_threads_cancel_wakes_the_tasks_that_wait(actor, gate, tasks):
    async def main(graph):
        refs = [await graph.execute_async(gate) for _ in range(tasks)]
        waiting = [ref.as_future() for ref in refs]
        await asyncio.to_thread(gate.wait_until_reached)
        for ref, future in zip(refs, waiting, strict=True):
            threading.Timer(0.01, ref.cancel).start()
            with pytest.raises(TaskCancelledError):
                await asyncio.wait_for(future, MAX_WAIT)
        gate.open()

    with InputNode() as order, compile_plain(actor.bind("obey", order), ordered=False) as graph:
        asyncio.run(main(graph))


def test_a_second_midway_pause_stops_what_was_submitted_during_the_first(actor):
    with InputNode() as value:
        trained = compile_plain(actor.bind("echo", value), ordered=False)
    with trained, counting(actor) as other, trained.paused(midway=True):
        stream = other.execute(range(10**9))
        assert stream.next(MAX_WAIT) == 0
        with other.paused(midway=True), pytest.raises(TimeoutError):
            for _ in range(1000):
                stream.next(0.05)
        assert stream.next(MAX_WAIT)


def test_a_dropped_stream_lets_go_of_its_items_although_another_ref_is_kept(actor):
    with InputNode() as values:
        items = actor.bind("echo", values).each()
        graph = compile_plain(MultiOutputNode([items, items.last()]))
    with graph:
        stream, last = graph.execute(range(200))
        assert last.get(MAX_WAIT) == 199
        graph.drain(MAX_WAIT)
        peek = partial(stream._activation.peek, stream._port)
        assert peek() is not None
        del stream
        eventually(lambda: peek() is None)


@pytest.mark.parametrize("read", ["get", "cancel"])
def test_an_interrupted_get_or_cancel_can_be_repeated(actor, read):
    with InputNode() as values:
        items = actor.bind("echo", values).each()
        graph = compile_plain(MultiOutputNode([items, items.last()]), stream_buffer_items=2)
    with graph:
        for at in itertools.count():
            stream, last = graph.execute(range(5))
            if read == "get":
                last.get(MAX_WAIT)
            was_cut = interrupted(getattr(stream, read), at, anywhere=False)
            if read == "get":
                assert stream.get(MAX_WAIT) == ([*range(5)] if was_cut else [])
            else:  # it has happened wholly or not at all
                with suppress(TaskCancelledError):
                    assert (last.get(MAX_WAIT), stream.get(MAX_WAIT)) == (4, [*range(5)])
            graph.drain(MAX_WAIT)
            if not was_cut:
                break
        assert at > 5


@pytest.mark.long
def test_the_references_in_items_that_nobody_reads_are_freed(ray, workers):
    owned = [ray.put(n) for n in range(40)]
    ids = [one.hex() for one in owned]
    with InputNode() as values:
        items = workers[0].echo.bind(values).each()
        graph = MultiOutputNode([items, workers[1].echo.bind(items)]).compile(stream_buffer_items=4)
    with graph:
        streams = [graph.execute([[one] for one in owned[n::4]]) for n in range(4)]
        assert ray.get(streams[0][1].next(MAX_WAIT)) == [0]
        streams[0][0].cancel()
        streams[1][0].cancel()
        streams[2][1].get(MAX_WAIT)
        graph.execute([[owned[0]]])[0].cancel()
        del owned, streams
        eventually(lambda: not any(is_counted(ray, one) for one in ids))


def test_a_pause_whose_end_is_interrupted_holds_nothing(actor):
    with counting(actor, submit_timeout=5) as graph:
        for at in itertools.count(1):  # nothing can guard a function's very first instruction
            stream, pause = graph.execute(range(200)), graph.paused(midway=True)
            pause.__enter__()
            was_cut = interrupted(pause.__exit__, at, anywhere=False)
            assert stream.get(5) == [*range(200)]
            if not was_cut:
                break
        assert at > 5
