"""`graph.options`: deadlines, and the driver's part in priorities."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.dag import (
    DeadlineExceededError,
    InputNode,
    MultiOutputNode,
    ResultTimeoutError,
    SubmitTimeoutError,
    as_completed,
    wait,
)
from tests.dag.test_interrupts import interrupted
from tests.dataflow.stages import Stage
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

SOON = 0.05
either_order = pytest.mark.parametrize("ordered", [True, False])


def obeying(actor, **options):
    with InputNode() as order:
        return compile_plain(actor.bind("obey", order), get_timeout=MAX_WAIT, **options)


def timers_of(graph):
    deadlines = graph._session._deadlines
    return len(deadlines._new) + len(deadlines._heap)


def test_bad_options_are_refused(plain):
    with obeying(actor := plain(), ordered=False) as graph, obeying(actor) as ordered:
        for priority in (1.0, "high", True, None):
            with pytest.raises(TypeError, match="priority must be an integer"):
                graph.options(priority=priority)
        for priority in (2**15, -(2**15) - 1):
            with pytest.raises(ValueError, match="from -32,768 to 32,767"):
                graph.options(priority=priority)
        for deadline in (-0.5, float("nan"), "1"):
            with pytest.raises((TypeError, ValueError), match="deadline must be"):
                graph.options(deadline=deadline)
        with pytest.raises(ValueError, match="ordered=False"):
            ordered.options(priority=1)
        assert ordered.options(priority=0).execute(1).get() == 1


@pytest.mark.parametrize("priority", [-(2**15), np.int64(3), 2**15 - 1])
def test_each_way_of_executing_has_the_priority(plain, priority):
    with obeying(plain(), ordered=False) as graph:
        urgent = graph.options(priority=priority, deadline=MAX_WAIT)
        for value in (1, {1}):
            for ref in (urgent.execute(value), asyncio.run(urgent.execute_async(value))):
                assert (ref.get(), ref._entry.activation.priority) == (value, priority)
        assert [*urgent.map(range(20))] == [*range(20)]


@either_order
def test_every_kind_of_waiter_hears_of_the_deadline(plain, gate, ordered):
    async def by_awaiting(hurried):
        await (await hurried.execute_async(1))

    with obeying(plain(), ordered=ordered) as graph:
        stuck, hurried = graph.execute(gate), graph.options(deadline=SOON)
        gate.wait_until_reached()
        for waiter in (
            lambda: hurried.execute(1).get(),
            lambda: asyncio.run(by_awaiting(hurried)),
            lambda: wait([hurried.execute(1)], timeout=MAX_WAIT)[0][0].get(0),
            lambda: next(as_completed([hurried.execute(1), stuck], MAX_WAIT)).get(0),
            lambda: next(hurried.map([1, 2])),
        ):
            began = time.monotonic()
            with pytest.raises(DeadlineExceededError, match=f"deadline of {SOON} s") as raised:
                waiter()
            assert time.monotonic() - began >= SOON
        assert isinstance(raised.value, TimeoutError)
        assert not isinstance(raised.value, (ResultTimeoutError, SubmitTimeoutError))
        gate.open()
        assert stuck.get() == "passed"


@either_order
def test_an_execution_that_nobody_holds_is_cancelled_too(plain, gate, journal, ordered):
    first, second = plain(), plain(Stage)
    with InputNode() as order:
        noted = second.bind("note", journal, first.bind("obey", order))
    with compile_plain(noted, ordered=ordered) as graph:
        graph.options(deadline=SOON).execute(gate)
        later = graph.options(deadline=2 * SOON).execute("later")
        with pytest.raises(DeadlineExceededError):
            later.get(MAX_WAIT)
        graph.status()  # the actors have answered, so they have heard
        gate.open()
        assert graph.execute("in time").get(MAX_WAIT) == "in time"
        assert journal.lines() == ["in time"]


def test_a_deadline_ends_a_stream(plain, new_feed):
    async def read(hurried, feed):
        async for _ in await hurried.execute_async(feed):
            pass

    with InputNode() as feed:
        graph = compile_plain(plain(Stage).bind("echo", feed).each())
    with graph:
        hurried = graph.options(deadline=4 * SOON)
        unread = hurried.execute(feed := new_feed())
        with pytest.raises(DeadlineExceededError):
            list(hurried.execute(new_feed()))
        with pytest.raises(DeadlineExceededError):
            asyncio.run(read(hurried, new_feed()))
        graph.drain(MAX_WAIT)
        assert not feed.is_open
        with pytest.raises(DeadlineExceededError):
            unread.get()


@either_order
def test_a_result_that_came_in_time_can_be_read_later(plain, gate, ordered):
    actor = plain()
    with InputNode() as order:
        outputs = MultiOutputNode([actor.bind("obey", order), actor.bind("echo", 2)])
    with compile_plain(outputs, ordered=ordered) as graph:
        graph.execute(0)[0].get(MAX_WAIT)
        hurried = graph.options(deadline=10 * SOON)
        in_time = hurried.execute(1)
        graph.drain(MAX_WAIT)
        for ref in hurried.execute(gate):
            with pytest.raises(DeadlineExceededError):
                ref.get(MAX_WAIT)
        assert [ref.get() for ref in in_time] == [1, 2]
        gate.open()


@either_order
def test_waiting_for_room_counts(plain, ordered):
    async def behind_a_patient_task(graph):
        patient = asyncio.create_task(graph.execute_async(1))
        await asyncio.sleep(0)
        try:
            await graph.options(deadline=SOON).execute_async(2)
        finally:
            patient.cancel()

    with obeying(plain(), ordered=ordered) as graph, ThreadPoolExecutor(1) as pool:
        with graph.paused():
            for call in (
                lambda: graph.options(deadline=SOON).execute(1),
                lambda: asyncio.run(behind_a_patient_task(graph)),
            ):
                with pytest.raises(DeadlineExceededError, match="room, and it was not submitted"):
                    pool.submit(call).result(MAX_WAIT)
        assert graph._session.result_table.submitted == 0


@either_order
def test_the_earlier_of_the_deadline_and_submit_timeout_is_raised(plain, ordered):
    graph = obeying(plain(), ordered=ordered, submit_timeout=SOON)
    with graph, ThreadPoolExecutor(1) as pool, graph.paused(), pytest.raises(SubmitTimeoutError):
        pool.submit(graph.options(deadline=MAX_WAIT).execute, 1).result(MAX_WAIT)


@either_order
def test_finished_executions_leave_no_timers(plain, monkeypatch, ordered):
    monkeypatch.setattr("tensorwire.dag.runtime.driver.deadlines.TICK_SECONDS", SOON)
    with obeying(plain(), ordered=ordered) as graph:
        assert sum(graph.options(deadline=3600).map([1] * 5000)) == 5000
        deadlines = graph._session._deadlines
        eventually(lambda: not timers_of(graph) and deadlines._alarm == float("inf"))


@either_order
def test_an_interrupted_call_keeps_its_deadline(plain, gate, ordered):
    with obeying(plain(), ordered=ordered) as graph:
        stuck, table = graph.execute(gate), graph._session.result_table
        hurried = graph.options(deadline=3600)
        for at in itertools.count():
            before = table.submitted
            was_cut = interrupted(lambda: hurried.execute(1), at, anywhere=False)
            if table.submitted > before:
                deadlines = graph._session._deadlines
                eventually(lambda d=deadlines, n=before: n in [t[2] for t in (*d._new, *d._heap)])
            if not was_cut:
                break
        gate.open()
        assert stuck.get() == "passed" and at > 5


@pytest.fixture
def one_place(monkeypatch):
    monkeypatch.setattr("tensorwire.dag.runtime.driver.unordered.table.MAX_RUNNING", 1)


def test_tasks_get_room_by_priority(plain, gate, one_place):
    async def main(graph):
        calls = []
        for priority in (0, -1, 5, 0, 9, 5):
            calls.append(asyncio.create_task(graph.options(priority=priority).execute_async(1)))
            await asyncio.sleep(0.002)
        gate.open()
        return [ref._entry.number for ref in await asyncio.gather(*calls)]

    with obeying(plain(), ordered=False) as graph:
        graph.execute(gate)
        assert asyncio.run(main(graph)) == [4, 6, 2, 5, 1, 3]


def test_threads_get_room_by_priority(plain, gate, one_place):
    with obeying(plain(), ordered=False) as graph, ThreadPoolExecutor(5) as pool:
        graph.execute(gate)
        waiting = graph._session._table.waiting
        calls = [pool.submit(graph.options(priority=n).execute, 1) for n in (0, -1, 5, 9)]
        eventually(lambda: len(waiting) == 4)
        with pytest.raises(DeadlineExceededError):  # and it holds nobody up afterwards
            graph.options(priority=99, deadline=SOON).execute(1)
        calls.append(pool.submit(asyncio.run, graph.options(priority=-2).execute_async(1)))
        eventually(lambda: graph._session._waiting_tasks)
        gate.open()
        assert [call.result(MAX_WAIT)._entry.number for call in calls] == [3, 4, 2, 1, 5]
        assert not waiting
