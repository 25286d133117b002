"""The compiler is pure, so these tests of unordered graphs need no actors."""

import inspect
import pickle
import sys

import pytest

from tensorwire.dag import (
    ClassNode,
    CompileError,
    FunctionNode,
    InputNode,
    Loop,
    MultiOutputNode,
    allreduce,
    cond,
    lockstep,
)
from tensorwire.dag.compiler import trace
from tensorwire.dag.compiler.flow import DONE, DRIVER
from tensorwire.dag.compiler.mailbox import Kind, Lag, PortMode, Put
from tensorwire.dag.nodes.regions import current_region

from . import plans
from .plans import Compiled, generator, step

ITEMS, SINGLE, HELD = PortMode


def decode(prompt, **options):
    with Loop(prompt, None, None, **options) as loop:
        tokens, near, far = loop.state
        hidden, near = step("A.forward", tokens, near, returns=2)
        token, far, done = step("B.sample", hidden, far, returns=3)
        loop.repeat(token, near, far, until=done)
    return token


def looped(body, *initial, **options):
    with Loop(*initial, **options) as loop:
        result = body(*loop.state)
        loop.repeat(*loop.state)
    return result


def test_a_graph_is_unordered_only_for_a_reason():
    with InputNode() as inp:
        plain = step("A.f", inp)
    assert Compiled(plain).flow.is_ordered and Compiled(plain).plan.dataflow is None
    assert "ordered=False" in Compiled(plain, ordered=False).plan.dataflow.reason
    stream = generator("B.g", plain)
    assert Compiled(stream).plan.dataflow.reason == "B.g is a generator"
    with pytest.raises(CompileError, match=r"ordered=True, since B\.g is a generator"):
        Compiled(stream, ordered=True)


def test_a_plan_prints_its_blocks():
    with InputNode() as inp:
        output = step("B.f", generator("A.g", inp), inp, 3)
    text = str(Compiled(output).plan)
    assert text[text.index("\nB#2") + 1 :].splitlines() == [
        "B#2",
        "  block 0: B.f; for each item of A.g",
        "    port 0: A.g (items)",
        "    port 1: input (held)",
        "    CONSTANT %2",
        "    TAKE     %0 <- port 0",
        "    TAKE     %1 <- port 1",
        "    COMPUTE  %3 = B.f(%0, %1, %2)",
        "    WRITE    %3 -> channel 3",
    ]


def test_keywords_named_like_stream_operations_still_select():
    with InputNode() as inp:
        output = step("A.f", inp.last, inp.each.collect, inp.rows.each())
    assert set(Compiled(output).plan.driver.inputs) == {"last", ("each", "collect"), "rows"}
    with pytest.raises(TypeError, match="cannot be called"):
        inp.rows()


def test_a_node_is_neither_true_nor_false():
    with InputNode() as inp:
        for node in (inp, inp[0], step("A.f", inp), inp.each(), cond(inp, int, int)):
            with pytest.raises(TypeError, match=r"cond\(\)"):
                bool(node)


def test_state_stays_on_its_actor_and_no_turn_passes_through_the_driver():
    with InputNode() as prompt:
        compiled = Compiled(decode(prompt))
    assert compiled.sent() == {
        ("input", "driver", "A"),
        ("start", "driver", "A"),
        ("start", "driver", "B"),
        ("first turn", "B", "A"),
        ("next turn", "B", "A"),
        ("A.forward[0]", "A", "B"),
        ("B.sample[0]", "B", "A"),
        ("B.sample[0]", "B", "driver"),
    }
    assert compiled.ports("A.forward") == [
        ("state[0]", ITEMS),
        ("state[1]", ITEMS),
        ("turn", ITEMS),
    ]
    assert not [op for a in compiled.plan.actors for op in a.operations if "COPY" in str(op)]


def test_an_execution_takes_a_place_in_a_loop_only_once_its_inputs_are_made():
    with InputNode() as prompt:
        compiled = Compiled(decode(step("C.encode", prompt), max_active=2))
    assert compiled.ports("first turn") == [("end of C.encode", SINGLE)]
    assert compiled.ports("initial[1]") == [("first turn", SINGLE)]
    loop = compiled.plan.dataflow.scopes[1]
    assert [compiled.names[party] for party in (loop.leader, *loop.parties)] == ["B", "A", "B"]
    assert compiled.block("initial[1]").loop == 1 and compiled.block("C.encode").loop is None


def test_only_the_chosen_branch_is_sent_a_value():
    with InputNode() as inp:
        big = step("A.make", inp).with_tensor_transport(static_shape=True)
        output = cond(step("T.test", inp), lambda: step("B.f", big), lambda: step("C.f", big, big))
    compiled = Compiled(output)
    (actor,) = [actor for actor in compiled.plan.actors if actor.name == "A"]
    writers = [
        actor.mailbox.blocks[e.block] for e in actor.mailbox.edges if e.channel and not e.taps
    ]
    assert [(w.kind, actor.mailbox.ports[w.ports[0]].wanted) for w in writers] == [
        (Kind.FORWARD, True),
        (Kind.FORWARD, False),
    ]
    assert [op.copies for op in actor.operations if isinstance(op, Put)] == [True]
    assert [c.type.static_shape for c in compiled.plan.edges() if c.label == "A.make"] == [True] * 2
    assert {compiled.names[party] for party in compiled.plan.dataflow.awaited} == {"A", "T"}


def test_folds_run_where_their_stream_is_made_and_keep_its_hint():
    with InputNode() as inp:
        stream = generator("A.g", inp).with_tensor_transport(direct_return=True)
        compiled = Compiled(step("B.f", stream.collect(), stream.last()))
    promises = {c.label: c.type.direct_return for c in compiled.plan.edges() if "A.g" in c.label}
    assert promises == {"A.g.collect()": False, "A.g.last()": True}
    assert [op.copies for op in compiled.plan.actors[0].operations if isinstance(op, Put)] == [
        False,  # the generator
        True,
        False,
    ]


def test_each_of_an_input_runs_on_its_reader():
    with InputNode() as inp:
        compiled = Compiled(MultiOutputNode([step("A.f", inp), step("B.f", inp.each())]))
    assert compiled.names[compiled.find("input.each()", Kind.ADVANCE)[0]] == "B"


def test_the_drivers_ports_are_single_values_and_then_each_stream():
    with InputNode() as inp:
        stream = generator("A.g", inp)
        compiled = Compiled(MultiOutputNode([stream, [stream.last(), inp, 5], stream]))
    assert [port.mode for port in compiled.mailboxes[DRIVER].ports] == [SINGLE, ITEMS, ITEMS]
    assert compiled.run(2, lambda _, count: range(count)) == [[0, 1], [1, 2, 5], [0, 1]]


def test_steps_of_one_scope_keep_their_bind_order_across_branches_and_turns():
    with InputNode() as inp, Loop(inp) as loop:
        (x,) = loop.state
        first = cond(x, lambda: step("A.maybe", x), lambda: x)
        second = step("A.always", first)
        loop.repeat(cond(second, lambda: step("A.late", x), lambda: x))
    compiled = Compiled(step("A.post", second))
    same, previous = Lag.SAME_ITEM, Lag.PREVIOUS_ITEM
    assert compiled.follows("A.maybe") == {"A.late": previous, "A.always": previous}
    assert compiled.follows("A.always") == {"A.maybe": same, "A.late": previous}
    assert compiled.follows("A.late") == {"A.always": same}
    assert compiled.follows("A.post") == {"A.late": same, "A.always": same}


def test_steps_that_read_iterators_overlap():
    with InputNode() as inp:
        stream = generator("G.g", inp)
        steps = [step("A.before"), *(step(f"A.read{i}", stream.iterator()) for i in (1, 2))]
        compiled = Compiled(MultiOutputNode([*steps, step("A.later")]))
    assert list(compiled.follows("A.read2")) == ["A.before"]
    assert list(compiled.follows("A.later")) == ["A.read2", "A.read1", "A.before"]


def test_after_waits_for_the_same_item_or_for_the_end():
    with InputNode() as inp:
        stream, setup = generator("A.g", inp), step("S.setup")
        saved = step("B.save", stream)
        each = step("C.each", stream).after(saved, setup)
        compiled = Compiled(MultiOutputNode([each, step("D.once").after(saved)]))
    assert compiled.ports("C.each")[1:] == [("end of B.save", ITEMS), ("end of S.setup", HELD)]
    assert compiled.ports("D.once") == [("end of B.save", SINGLE)]
    assert compiled.follows("end of B.save") == {"B.save": Lag.END}


def test_joints_are_reserved_in_the_order_of_processes_and_have_their_links():
    with InputNode() as inp:
        items = inp.each()
        sums = allreduce.bind([step(f"{name}.f", items) for name in "ABC"])
        moved = step("D.f", sums[0].with_tensor_transport("accelerator"))
    compiled = Compiled(moved, pids={"A": 4, "B": 3, "C": 2, "D": 1})
    joints = compiled.plan.dataflow.joints
    assert [(j.label, j.parties, j.channel is None) for j in joints] == [
        ("allreduce.SUM", (3, 2, 1), True),
        ("A.f", (3, 2, 1), True),
        ("allreduce.SUM", (4, 1), False),
    ]
    links = {
        (c.route.writer, *c.route.readers) for c in compiled.plan.channels if "link" in c.label
    }
    assert {(3, 2), (2, 1), (2, 3), (1, 3), (1, 2), (1, 4), (4, 1)} <= links
    assert compiled.plan.channels[0].is_aside


def test_steps_that_feed_a_collective_are_not_joined_into_a_cycle():
    with InputNode() as inp:
        first = step("A.f", inp)
        chained = allreduce.bind([first, step("B.f", first)])
        free = allreduce.bind([step("A.g", chained[0]), step("B.g", chained[1])])
    joints = Compiled(MultiOutputNode(free), ordered=False).plan.dataflow.joints
    assert [joint.label for joint in joints] == ["allreduce.SUM", "allreduce.SUM", "A.g"]


def test_lockstep_in_an_ordered_graph_waits_for_the_arguments_of_peers():
    with InputNode() as inp:
        members = [step(f"{name}.tp", step(f"{name}.prepare", inp)) for name in "AB"]
        lockstep(members)
    flow = Compiled(MultiOutputNode(members)).flow
    assert flow.is_ordered and flow.has_lockstep
    awaited = {s.label: [(flow.steps[v.step].label, v.part) for v in s.after] for s in flow.steps}
    assert awaited["A.tp"] == [("B.prepare", DONE)] and awaited["B.tp"] == [("A.prepare", DONE)]
    unordered = Compiled(MultiOutputNode(members), ordered=False)
    assert unordered.block("A.tp").joint == unordered.block("B.tp").joint == 0


def test_an_empty_lockstep_marks_its_block():
    with InputNode():
        output = looped(lambda x: step("A.f", x), 0)
        assert not Compiled(output).flow.has_lockstep
        lockstep([])
    assert Compiled(output).flow.has_lockstep


def test_a_source_closes_when_its_last_reader_has_left():
    with InputNode() as inp:
        tokens = decode(inp)
        sentences = generator("C.split", tokens.iterator())
        compiled = Compiled(MultiOutputNode([step("D.speak", sentences.each()), tokens]))
    stops, left = compiled.plan.stops, set()
    closed = compiled.labels(stops.after_leaving(left, (DRIVER, 0)))
    assert closed == {"D.speak", "C.split.each()", "C.split", "B.sample[0].iterator()"}
    closed = compiled.labels(stops.after_leaving(left, (DRIVER, 1)))
    assert {"A.forward", "B.sample", "first turn", "next turn", "initial[1]"} <= closed
    assert stops.after_leaving(left, (DRIVER, 1)) == {}


def test_a_step_that_runs_for_its_side_effect_keeps_its_stream_open():
    with InputNode() as inp:
        stream = generator("A.g", inp)
        logged = step("B.log", stream)
    assert Compiled(stream, [logged]).plan.stops.after_leaving(set(), (DRIVER, 0)) == {}
    assert Compiled(stream, [stream]).plan.stops.after_leaving(set(), (DRIVER, 0)) == {1: (0, 1)}


def test_after_a_failure_only_what_finishes_the_earlier_items_goes_on():
    with InputNode() as inp:
        stream = step("B.f", generator("A.g", step("S.seed", inp)), step("S.held"))
        words, summary = generator("C.words", stream), step("D.read", stream.iterator())
        compiled = Compiled(MultiOutputNode([words, step("E.other", inp), step("E.end", summary)]))
    abort = compiled.plan.stops.after_failure(*compiled.find("B.f"))
    assert compiled.labels(abort.limited) == {"A.g", "B.f", "C.words", "B.f.iterator()"}
    assert compiled.labels(abort.survivors) - compiled.labels(abort.limited) == {
        "S.seed",  # since S.held follows it
        "S.held",
        "D.read",
    }
    party, opener = compiled.find("A.g", Kind.OPEN)
    assert opener not in abort.survivors[party] and abort.ports == {2}
    assert compiled.plan.stops.after_failure(*compiled.find("S.seed")) == ({}, {}, frozenset())


def twice(stream, use):
    return use(stream, stream)


def escaped(x):
    inner = []
    cond(x, lambda: inner.append(step("A.f", x)), lambda: None)
    return inner[0]


def without_repeat(x):
    with Loop(x) as loop:
        return step("A.f", *loop.state)


def repeated(x, *calls):
    with Loop(x) as loop:
        for args in calls:
            loop.repeat(*args)


def joined(*steps):
    lockstep(steps)
    return MultiOutputNode(steps)


def crossed(x):
    a1, a2, b2, b1 = (step(name, x) for name in ("A.one", "A.two", "B.two", "B.one"))
    lockstep([a1, b1])
    lockstep([a2, b2])
    return MultiOutputNode([a1, a2, b1, b2])


def two_sources_wait_for_each_other(x):
    one, two = x.each(), x.each()
    return MultiOutputNode([step("A.f", one, two.last()), step("B.f", two, one.last())])


def after_a_later_step(x):
    first = step("A.f", x.each().last())
    return first.after(step("A.g", x))


class Reader:
    def plain(self, items): ...
    async def awaiting(self, items): ...
    async def yielding(self, items):
        yield


MISTAKES = {
    "different streams": lambda x: step("A.f", x.each(), x.each()),
    "cannot pair": lambda x: twice(x.each(), lambda s, t: step("A.f", s, t.each())),
    "waits for the end": lambda x: twice(x.each(), lambda s, t: step("A.f", s, t.collect())),
    "and B.f .* waits for the end|and A.f .* waits": two_sources_wait_for_each_other,
    "end of input": lambda x: twice(x.each(), lambda s, t: step("A.f", s.iterator(), t.last())),
    "end of Loop": lambda x: looped(lambda s: step("A.f", s.last()), x, max_active=1),
    "two iterators": lambda x: twice(
        x.each(), lambda s, t: step("A.f", s.iterator(), t.each().iterator())
    ),
    "both have max_active": lambda x: step(
        "A.f", *(looped(lambda s: s, x, max_active=1).iterator() for _ in "ab")
    ),
    "read only once": lambda x: step("A.f", x.each(), x.each().iterator()),
    "only an `async def`": lambda x: x.each().iterator(),
    "must be an `async def`": lambda x: ClassNode(Reader, (), {}, {}).plain.bind(
        x.each().iterator()
    ),
    "or it would block": lambda x: FunctionNode(len, [x.each().iterator()], {}, {}),
    "a single value": lambda x: x.collect(),
    "stream inside a list": lambda x: MultiOutputNode([[x.each()]]),
    "generator .* inside Loop": lambda x: looped(lambda s: generator("A.g", s), x),
    "another loop": lambda x: looped(lambda s: looped(lambda t: t, s), x),
    "is in a loop": lambda x: twice(x.each(), lambda s, _: looped(lambda t: step("A.f", s), x)),
    "cannot start from": lambda x: looped(lambda s: s, x.each()),
    "never calls repeat": without_repeat,
    "was given 2": lambda x: repeated(x, (1, 2)),
    "called already": lambda x: repeated(x, (1,), (1,)),
    "in its loop's block": lambda x: Loop().repeat(),
    "outside the branch": lambda x: step("B.f", escaped(x)),
    "the output .* outside": escaped,
    "same shape": lambda x: cond(x, lambda: (1, 2), lambda: 1),
    "returns a stream where": lambda x: cond(x, lambda: x.each(), lambda: 1),
    "chosen for each item": lambda x: cond(x.each(), lambda: x.each(), int),
    "cannot contain a stream": lambda x: twice(x.each(), lambda s, t: cond(s, t.last, int)),
    "a constructor depends": lambda x: ClassNode(Reader, [cond(1, int, int)], {}, {}).plain.bind(x),
    "which is a generator": lambda x: lockstep([generator("A.g", x)]),
    "on the same one": lambda x: joined(step("A.f", x), step("A.g", x)),
    "equally often": lambda x: joined(step("A.f", x), step("B.f", x.each())),
    "takes an iterator": lambda x: joined(step("A.f", x), step("B.f", x.each().iterator())),
    "only 1 of them": lambda x: joined(step("A.f", x), step("B.f", x)).get_args()[0],
    "^lockstep makes a cycle": crossed,
    "or lockstep makes a cycle": lambda x: crossed(x.each()),
    r"after\(\) or": after_a_later_step,
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named_with_its_line(text):
    with InputNode() as x, pytest.raises(CompileError, match=text) as caught:
        Compiled(MISTAKES[text](x), [])
    assert f"{__file__}:" in str(caught.value) or f"{plans.__file__}:" in str(caught.value)
    assert current_region() is None


def test_the_line_is_that_of_the_users_call():
    with InputNode() as x:
        node, line = x.last(), inspect.currentframe().f_lineno
    with pytest.raises(CompileError, match=rf"input\.last\(\) \(.*test_compiling\.py:{line}\)"):
        Compiled(node)


@pytest.mark.parametrize("method", ["awaiting", "yielding"])
def test_an_async_step_takes_an_iterator(method):
    with InputNode() as x:
        compiled = Compiled(
            getattr(ClassNode(Reader, (), {}, {}), method).bind(x.each().iterator())
        )
    iterator = compiled.block("input.each().iterator()")
    owner = compiled.mailboxes[1].blocks[iterator.partner]
    assert iterator.is_exit and not iterator.operations
    assert owner.kind is (Kind.CALL if method == "awaiting" else Kind.ADVANCE)


def test_a_step_that_was_left_out_is_noticed_through_streams_and_branches():
    with InputNode() as x:
        stream = generator("A.g", x)
        step("B.f", stream.collect())
    with pytest.raises(CompileError, match=r"no output depends on A\.g\.collect\(\)"):
        Compiled(stream)
    with InputNode() as x:
        first, second = cond(x, lambda: (1, 2), lambda: (3, 4))
        step("B.f", second)
    with pytest.raises(CompileError, match=r"no output depends on B\.f"):
        Compiled(first)


def test_loops_and_branches_do_not_run_uncompiled():
    with InputNode() as x:
        for node in (x.each(), looped(lambda: step("A.f")), cond(x, int, int)):
            with pytest.raises(NotImplementedError, match=r"\.compile\(\)"):
                node.execute(1)


def test_a_loop_and_its_plan_can_be_pickled():
    with InputNode() as prompt:
        tokens = decode(prompt)
    plan = Compiled(tokens).plan
    assert Compiled(pickle.loads(pickle.dumps(tokens))).plan == pickle.loads(pickle.dumps(plan))


def test_a_graph_may_be_deeper_than_the_stack():
    depth = sys.getrecursionlimit() + 100
    with InputNode() as x:
        for _ in range(depth):
            x = cond(True, lambda x=x: x, int).each().collect()
        flow, _ = trace(step("A.f", x), None)
    assert len(flow.steps) > 5 * depth
