"""`cond` runs one of its branches, and the other costs nothing."""

import operator

import numpy as np
import pytest

from tensorwire.dag import Loop, cond
from tests.support.actors import MAX_WAIT

from .stages import Counted, compiled, looping, read_until, take
from .test_loops import Verdict


@pytest.mark.parametrize("tester", ["driver", "actor"])
def test_only_the_chosen_branch_runs(stages, journal, tester):
    a, b, c = stages

    def build(inp):
        test = inp if tester == "driver" else a.apply.bind(Verdict, inp)
        chosen = cond(
            test, lambda: b.note.bind(journal, "true"), lambda: c.note.bind(journal, "false")
        )
        return [chosen, a.apply.bind(str.upper, chosen)]

    tests = [True, 0, "text", [], None, np.ones(1)]
    expected = [str(bool(test)).lower() for test in tests]
    with compiled(build) as graph:
        for test, word in zip(tests, expected, strict=True):
            assert [ref.get() for ref in graph.execute(test)] == [word, word.upper()]
        with pytest.raises(ValueError, match="ambiguous"):
            graph.execute(np.ones(2))[0].get()
    assert journal.lines() == expected


def test_a_branch_may_return_constants_outside_nodes_and_tuples(stages):
    a, b, _ = stages

    def build(inp):
        outside = a.add.bind(inp[1], 1)
        chosen = cond(
            inp[0],
            lambda: (b.add.bind(outside, 10), "constant", inp[1]),
            lambda: (outside, b.add.bind(inp[1], 100), None),
        )
        return [*chosen, b.collect.bind(*chosen)]

    with compiled(build) as graph:
        for test, expected in ((True, (12, "constant", 1)), (False, (2, 101, None))):
            assert [ref.get() for ref in graph.execute(test, 1)] == [*expected, (expected, {})]


def test_only_the_chosen_branch_is_sent_another_steps_value(stages, journal):
    a, b, c = stages

    def build(test):
        value = a.apply.bind(Counted, journal)
        return cond(c.echo.bind(test), lambda: b.apply.bind(type, value), lambda: None)

    with compiled(build) as graph:
        assert list(graph.map([False] * 3)) == [None] * 3
        graph.drain(MAX_WAIT)
        assert journal.lines() == []
        assert graph.execute(True).get() is Counted and journal.lines() == ["sent"]


def test_a_busy_actor_in_the_branch_that_is_not_chosen_holds_up_nothing(stages, gate):
    a, b, c = stages

    def build(inp):
        value = a.echo.bind(inp[1])
        return a.echo.bind(cond(inp[0], lambda: b.obey.bind(value), lambda: c.obey.bind(value)))

    with compiled(build, submit_timeout=MAX_WAIT) as graph:
        slow = graph.execute(True, gate)
        gate.wait_until_reached()
        refs = [graph.execute(False, n) for n in range(1500)]  # more than may run at once
        assert [ref.get() for ref in refs] == list(range(1500)) and not slow.done()
        gate.open()
        assert slow.get() == "passed"


def test_a_busy_actor_in_the_branch_that_is_not_chosen_holds_up_no_stream(stages, gate):
    a, b, c = stages

    def build(inp):
        items = a.play.bind(inp)
        return cond(items, lambda: c.echo.bind(items), lambda: b.echo.bind(items))

    with compiled(build) as graph:
        b.obey.remote(gate)
        gate.wait_until_reached()
        assert graph.execute(range(1, 300)).get() == list(range(1, 300))
        gate.open()


def test_branches_nest(stages, journal):
    a, b, c = stages

    def build(inp):
        def inner(actor, name):
            test = actor.echo.bind(inp[1])
            true, false = (lambda n=n: a.note.bind(journal, f"{name}{n}") for n in (1, 0))
            return cond(test, true, false)

        return cond(a.echo.bind(inp[0]), lambda: inner(b, "1"), lambda: inner(c, "0"))

    words = ["00", "01", "10", "11"]
    with compiled(build) as graph:
        assert [graph.execute(*map(int, word)).get() for word in words] == words
    assert journal.lines() == words


def test_on_a_stream_each_item_takes_its_own_branch_and_keeps_its_place(stages, gate):
    a, b, c = stages

    def build(inp):
        items = a.play.bind(inp)
        is_text = a.apply.bind(isinstance, items, str)
        return cond(is_text, lambda: b.apply.bind(len, items), lambda: c.obey.bind(items))

    with compiled(build) as graph:
        ref = graph.execute(["a", gate, *["bb", 7] * 100, KeyError(), "ccc"])
        assert ref.next(MAX_WAIT) == 1
        with pytest.raises(TimeoutError):
            ref.next(0.02)
        gate.open()
        assert read_until(KeyError, ref) == ["passed", *[2, 7] * 100]


def test_in_a_loop_each_turn_takes_its_own_branch(stages):
    a, b, c = stages

    def build(start):
        with Loop(start) as loop:
            (n,) = loop.state
            following = cond(
                a.apply.bind(operator.mod, n, 2),
                lambda: b.add.bind(n, n, n, 1),
                lambda: c.apply.bind(operator.floordiv, n, 2),
            )
            loop.repeat(following, until=a.apply.bind(operator.eq, following, 1))
        return following

    with compiled(build) as graph:
        long, short = graph.execute(27), graph.execute(6)
        assert short.get() == [3, 10, 5, 16, 8, 4, 2, 1]
        items = long.get()
        assert (len(items), max(items)) == (111, 9232)


def test_a_branch_may_hold_a_stream_or_a_loop(stages, new_feed):
    a, b, c = stages

    def build(inp):
        return cond(inp[0], lambda: c.play.bind(inp[1]), lambda: looping(a, b, inp[2]))

    with compiled(build) as graph:
        feeds = new_feed(range(100)), new_feed()
        assert graph.execute(True, *feeds).get() == list(range(100))
        assert feeds[1].lines() == []
        with graph.execute(False, *feeds) as ref:
            assert take(ref, 200) == list(range(200))
        graph.drain(MAX_WAIT)
        assert feeds[0].made == 100 and feeds[1].is_closed


def test_a_failure_of_the_test_runs_neither_branch(stages, journal):
    a, b, c = stages

    def build(inp):
        true, false = (lambda actor=actor: actor.note.bind(journal, "ran") for actor in (b, c))
        return cond(a.obey.bind(inp), true, false)

    with compiled(build) as graph:
        with pytest.raises(KeyError):
            graph.execute(KeyError()).get()
        graph.drain(MAX_WAIT)
    assert journal.lines() == []


def test_a_result_waits_for_a_side_effect_of_the_chosen_branch_and_raises_its_error(stages, gate):
    a, b, _ = stages

    def build(inp):
        def with_side_effect():
            also.append(b.obey.bind(inp[1]))
            return a.echo.bind("chosen")

        return cond(inp[0], with_side_effect, lambda: "other")

    also = []
    with compiled(build, also=also) as graph:
        assert graph.execute(False, KeyError()).get() == "other"
        with pytest.raises(KeyError):
            graph.execute(True, KeyError()).get()
        ref = graph.execute(True, gate)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            ref.get(0.02)
        gate.open()
        assert ref.get() == "chosen"
