"""Who a time-out, the stall log and `status` blame in an unordered graph."""

import logging
import re
import threading
import time
from functools import partial

import pytest

from tensorwire.dag import InputNode, MultiOutputNode, cond, lockstep
from tensorwire.dag.runtime.driver import observer
from tests.observe.flows import AsyncStage, Stage, looping, stream
from tests.observe.test_status import blamed, long_answer_timeout, timeout_of  # noqa: F401
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

pytestmark = pytest.mark.usefixtures("long_answer_timeout")


def says(words, wait, *args):
    """The message of a time-out, once the graph has come to rest in that state."""
    eventually(lambda: words in timeout_of(wait, *args, 0.001))
    return timeout_of(wait, *args, 0.001)


def test_each_execution_blames_its_own_step_and_item(plain, new_gate):
    source, odd, even, gates = plain(Stage), plain(Stage), plain(Stage), [new_gate(), new_gate()]
    with InputNode() as inp:
        items = source.bind("echo", inp[1]).each()
        test = source.bind("is_odd", inp[0])
        output = cond(test, lambda: odd.bind("obey", items), lambda: even.bind("obey", items))
    with compile_plain(output) as graph:
        first, second = graph.execute(1, [0, 0, gates[0]]), graph.execute(0, [gates[1]])
        for gate in gates:
            gate.wait_until_reached()
        behind = graph.execute(1, [0])
        message = says("Stage.obey for item 2 of execution 0", first.get)
        assert blamed(message) == ["Stage#2"] and "pass_through" in message
        message = timeout_of(second.next, 0.001)
        assert message.startswith("item 0 of execution 1 did not come")
        assert blamed(message) == ["Stage#3"] and "obey for item 0 of execution 1" in message
        message = says("attend to execution 2, as it is running Stage.obey", behind.get)
        assert "Stage#2" in blamed(message) and "Stage#1" not in blamed(message)
        status = graph.status()
        (culprit,) = status.culprits
        assert culprit.method == "obey" and culprit.execution == status.execution
        assert [(one.execution, one.item) for one in status.actors[1:]] == [(0, 2), (1, 0)]
        runs = "for each item of Stage.echo.each(), if "
        assert {f"{runs}Stage.is_odd", f"{runs}not Stage.is_odd"} & {s.runs for s in status.steps}
        for gate in gates:
            gate.open()
        assert [first.get(MAX_WAIT), behind.get(MAX_WAIT)] == [[0, 0, "passed"], [0]]


def test_a_busy_actor_is_blamed_only_if_it_has_the_executions_values(plain, new_gate):
    first, second, gates = plain(Stage), plain(Stage), [new_gate(), new_gate()]
    with InputNode() as inp:
        output = second.bind("obey", first.bind("echo", inp[1]))
        output.after(first.bind("obey", inp[0]))
    with compile_plain(output, ordered=False) as graph:
        graph.execute(0, gates[0])
        gates[0].wait_until_reached()
        behind, upstream = graph.execute(0, 1), graph.execute(gates[1], 2)
        gates[1].wait_until_reached()
        message = says("run Stage.obey for execution 1, as it is running Stage.obey", behind.get)
        assert blamed(message) == ["Stage#2"] and "for execution 0" in message
        assert blamed(timeout_of(upstream.get, 0.001)) == ["Stage#1"]
        for gate in gates:
            gate.open()


def test_an_unread_stream_a_full_loop_and_a_midway_pause(plain, gate):
    with looping(plain(Stage), plain(Stage), max_active=1) as graph:
        unread, waiting = graph.execute(None), graph.execute([0, gate])
        message = says("Unread streams have paused execution 0", waiting.get)
        assert "max_active is 1, and the places are held by execution 0" in message
        assert "stream Stage.echo, which has paused" in timeout_of(graph.drain, 0.001)
        status = graph.status()
        assert (status.execution, status.paused, status.culprits) == (1, (0,), ())
        assert (status.loops[0].active, status.loops[0].waiting) == ((0,), (1,))
        assert sum(edge.queued for edge in status.edges if edge.reader == "driver") >= 64
        unread.cancel()
        gate.wait_until_reached()
        last = graph.execute([0])
        message = says("Stage.turn for turn 1 of execution 1", last.get)
        assert blamed(message) == ["Stage#1"] and "Unread" not in message
        message = timeout_of(graph.paused(0.001, midway=True).__enter__)
        assert "Execution 1 is held up" in message and "pass_through" in message
        gate.open()
        graph.drain(MAX_WAIT)
        endless = graph.execute(None)
        with graph.paused(MAX_WAIT, midway=True):
            assert "paused(midway=True), which has stopped it" in timeout_of(endless.get, 0.001)
        endless.cancel()
        graph.drain(MAX_WAIT)
        del unread, endless
        eventually(lambda: not any(edge.queued for edge in graph.status().edges))
        assert {actor.state for actor in graph.status().actors} == {"idle"}


def test_a_step_that_waits_for_a_reservation(plain, new_gate):
    low, middle, high = sorted((plain(Stage) for _ in range(3)), key=lambda one: one.process.pid)
    late, stuck = new_gate(), new_gate()
    with InputNode() as inp:
        steps = [low.bind("echo", middle.bind("obey", inp[0])), high.bind("echo", inp[1])]
        lockstep(steps)
        outputs = MultiOutputNode([*steps, high.bind("obey", inp[1].each())])
    with InputNode() as inp:
        lockstep(others := [low.bind("echo", inp), middle.bind("echo", inp)])
    holder = compile_plain(outputs)
    with holder, compile_plain(MultiOutputNode(others), ordered=False) as graph:
        refs = holder.execute(late, [stuck])
        stuck.wait_until_reached()  # after its vote, so `high` will not take its reservation
        late.open()
        states = holder._session.observer.look_at
        eventually(lambda: any(one.mailbox.reserved for one in states([]).actor_states.values()))
        ref = graph.execute(1)[0]
        message = says("Stage#1 is reserved by another graph", ref.get)
        assert "waits to run Stage.echo for execution 0 until Stage#1, Stage#2 are" in message
        stuck.open()
        assert ref.get(MAX_WAIT) == 1 and refs[0].get(MAX_WAIT) == "passed"


def test_a_generator_that_is_stuck_as_it_closes(plain, gate):
    with InputNode() as inp:
        output = stream(plain(Stage), inp, "closing")
    with compile_plain(output) as graph:
        first, second = graph.execute(gate), graph.execute(0)
        eventually(lambda: graph.status().paused == (0, 1))
        first.cancel()
        gate.wait_until_reached()
        message = timeout_of(graph.drain, 0.001)
        assert "is running Stage.closing for item 64 of execution 0" in message
        gate.open()
        assert second.next(MAX_WAIT) == 0


def test_an_actor_that_is_paused(plain, monkeypatch):
    first, second = plain(Stage), plain(Stage)
    with InputNode() as inp:
        output = second.bind("echo", stream(first, inp))
    with compile_plain(output) as graph:
        with stopped(second.process.pid):
            monkeypatch.setattr(observer, "_HASTY_SECONDS", 0.05)
            ref = graph.execute([1])
            eventually(lambda: blamed(timeout_of(ref.get, 0.001)) == ["Stage#2"])
            assert "Its process is paused" in timeout_of(ref.get, 0.001)
        assert ref.get(MAX_WAIT) == [1]


def test_async_steps_are_told_apart(spawn, new_gate):
    actor, gates = spawn(AsyncStage, max_concurrency=2), [new_gate(), new_gate()]
    with InputNode() as inp:
        counted = actor.total.bind(actor.items.bind(inp[0]).iterator())
        output = MultiOutputNode([counted, actor.obey.bind(inp[1])])
    with output.compile() as graph:
        in_stream, in_call = graph.execute([0, gates[0]], 0)[0], graph.execute([], gates[1])[0]
        for gate in gates:
            gate.wait_until_reached()
        message = says("is running AsyncStage.items for item 1 of execution 0", in_stream.get)
        assert re.search(r"in items\n.*\n.*in obey\n +await asyncio.to_thread", message)
        message = says("is running AsyncStage.obey for execution 1", in_call.get)
        assert "in obey" in message and "in items" not in message
        third = graph.execute([], 0)[0]
        says(
            "has yet to run AsyncStage.items for item 0 of execution 2, as it is running", third.get
        )
        assert "with 1 more async steps" in graph.status().actors[0].activity
        for gate in gates:
            gate.open()
        assert [ref.get(MAX_WAIT) for ref in (in_stream, in_call, third)] == [2, 0, 0]


@pytest.mark.usefixtures("frequent_ticks")
def test_the_log_has_only_executions_that_are_stuck(plain, gate, caplog, monkeypatch):
    first, second, third = plain(Stage), plain(Stage), plain(Stage)
    with InputNode() as inp:
        ends = stream(first, inp[0]), stream(second, inp[1]).last(), third.bind("obey", inp[2])
        output = MultiOutputNode(ends)

    def logged():
        found = (re.match(r"Execution (\d+) of the compiled graph", one) for one in caplog.messages)
        return {int(one[1]) for one in found if one}

    with compile_plain(output) as graph, caplog.at_level(logging.WARNING):
        # One pauses unread, and one flows where the driver hears nothing of it.
        refs = [
            graph.execute(None, [0], 0),
            graph.execute([], [partial(time.sleep, 0.005)] * 100_000, 0),
        ]
        eventually(lambda: graph.status().paused == (0,))
        refs.append(graph.execute([], [0], gate))
        monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.5)
        eventually(logged)
        assert logged() == {2} and "like" not in caplog.text and "pass_through" in caplog.text
        gate.open()
        (drainer := threading.Thread(target=graph.drain)).start()
        try:
            eventually(lambda: 0 in logged())
            assert "which has paused because nobody reads it" in caplog.messages[-1]
        finally:
            for own in refs:
                own[0].cancel()
            drainer.join()
    assert logged() == {0, 2}
