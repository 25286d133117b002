"""Replicas beside branches and limited loops, where a pool may have no call, and on the move."""

import pytest

from tensorwire.dag import CompiledDAG, Loop, Replicas, cond
from tests.hosts.rig import WatchedCluster
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

from .plans import Compiled, replicas, replicate, step
from .stages import Stage, output_of


@pytest.fixture
def actors(plain):
    return [plain(Stage) for _ in range(3)]


def compiled(build):
    return compile_plain(output_of(build), get_timeout=MAX_WAIT)


def test_a_conds_value_reaches_a_later_branch_when_the_replicas_branch_is_not_chosen(actors):
    def build(inp):
        value = cond(inp[0], lambda: Replicas(actors[:1]).echo.bind(inp[1]), lambda: "constant")
        return cond(inp[1], lambda: actors[1].bind("echo", value), lambda: None)

    with compiled(build) as graph:
        assert [graph.execute(flag, 1).get() for flag in (True, False)] == [1, "constant"]


def test_an_execution_keeps_its_place_while_a_replica_runs_its_last_turn(actors, gate):
    def build(inp):
        with Loop(0, max_active=1, max_turns=1) as loop:
            loop.repeat(*loop.state)
            return Replicas(actors[:2]).obey.bind(inp)

    with compiled(build) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        second = graph.execute(2)
        with pytest.raises(TimeoutError):
            second.get(0.2)
        gate.open()
        assert (first.get(), second.get()) == (["passed"], [2])


def keeping_state(actors, initial):
    with Loop(initial, max_active=1, max_turns=2) as loop:
        loop.repeat(turn := Replicas(actors).obey.bind(*loop.state))
    return turn


def test_a_step_runs_after_a_loop_that_was_left_before_it_had_a_replica(actors, gate):
    def build(inp):
        turns = keeping_state(actors[:1], inp)
        return [turns, actors[1].bind("echo", "after").after(turns)]

    with compiled(build) as graph:
        first = graph.execute(gate)
        gate.wait_until_reached()
        assert graph.execute(0)[1].get() == "after"
        gate.open()
        assert first[0].get() == ["passed"] * 2


def test_a_step_runs_after_a_loop_that_was_left_before_it_had_its_first_state(actors, gate):
    def build(inp):
        with Loop([actors[2].bind("obey", inp)], max_turns=2) as loop:
            loop.repeat(turn := Replicas(actors[:1]).echo.bind(*loop.state))
        return [turn, actors[1].bind("echo", "after").after(turn)]

    with compiled(build) as graph:
        turns, after = graph.execute(gate)
        gate.wait_until_reached()
        del turns
        with pytest.raises(TimeoutError):
            after.get(0.1)
        gate.open()
        assert after.get() == "after"


def test_a_loop_can_be_left_while_a_branch_that_would_collect_it_is_not_chosen(actors, gate):
    def build(inp):
        first, turns = actors[2].bind("echo", inp[0]), keeping_state(actors[:1], 7)
        value = cond(first, turns.collect, lambda: actors[1].bind("obey", inp[1]))
        return [turns, Replicas(actors[2:]).echo.bind(value)]

    with compiled(build) as graph:
        turns, value = graph.execute(False, gate)
        assert turns.next(MAX_WAIT) == 7
        del turns
        with pytest.raises(TimeoutError):
            value.get(0.1)
        gate.open()
        assert value.get() == "passed"
        assert graph.execute(True, None)[1].get() == [7, 7]
        graph.drain(MAX_WAIT)


def test_a_place_is_freed_without_the_replicas_of_a_branch_that_is_not_chosen(actors, gate):
    def build(inp):
        initial = cond(inp[0], lambda: Replicas(actors[:1]).echo.bind(inp[0]), lambda: 7)
        turns = keeping_state(actors[:1], initial)
        return [turns, actors[1].bind("obey", inp[1])]

    def on_third(inp):  # the built-in work goes to the first actor that is bound
        return [actors[2].bind("echo", inp[0]), *build(inp)]

    with compiled(on_third) as graph:
        unfinished = graph.execute(False, gate)
        gate.wait_until_reached()
        waiting = graph.execute(False, 0)
        assert [refs[1].next(MAX_WAIT) for refs in (unfinished, waiting)] == [7, 7]
        gate.open()


def test_a_call_that_waits_for_later_replicas_is_not_limited():
    def build(inp):
        first = replicate(step("A.f", inp), replicas("A"))
        return first.after(replicate(step("B.g", inp), replicas("B")))

    limits = {pool.label: pool.limit for pool in Compiled(output_of(build)).plan.dataflow.pools}
    assert limits == {"A.f": 0, "B.g": 2}


@pytest.mark.parametrize("is_replicated", [False, True])
def test_a_result_waits_for_a_step_that_only_a_further_branch_reads(actors, gate, is_replicated):
    """Or it would hide that step's error."""

    def branch(inp):
        bind = Replicas(actors[1:2]).obey.bind
        value = bind(inp[1]) if is_replicated else actors[1].bind("obey", inp[1])
        return cond(inp[2], lambda: actors[2].bind("echo", value), lambda: "unread")

    def build(inp):
        return cond(actors[0].bind("echo", inp[0]), lambda: branch(inp), lambda: None)

    with compiled(build) as graph:
        ref = graph.execute(True, gate, False)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            ref.get(0.2)
        gate.open()
        assert ref.get() == "unread"


def test_a_replica_that_restarts_as_it_joins_is_not_taken_for_its_old_process(actors):
    doomed, pool = [], Replicas(actors[:1])
    cluster = WatchedCluster(lambda call: call == "join" and doomed and doomed.pop().restart())
    with CompiledDAG._on_cluster(cluster, output_of(pool.echo.bind)) as graph:
        doomed.append(actors[1])
        with pytest.raises(ConnectionAbortedError, match="could not join"):
            graph.set_replicas(pool, actors[1:2])
        assert graph.execute(1).get(MAX_WAIT) == 1
        graph.set_replicas(pool, actors[1:2])
        assert graph.execute(2).get(MAX_WAIT) == 2
        assert f"pid {actors[1].process.pid} " in str(graph.status())
