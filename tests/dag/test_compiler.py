"""The compiler is pure, so these tests need no actors."""

import gc
import sys
from dataclasses import replace

import pytest

from tensorwire.channels import SharedMemoryType, TorchTensorType
from tensorwire.channels.platform import Placement
from tensorwire.dag import ClassMethodNode, CompileError, InputNode, MultiOutputNode
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tensorwire.dag.compiler.check import check
from tensorwire.dag.compiler.plan import Compute, Free, Read, Write

HERE = Placement("here", "127.0.0.1", 1)


def step(actor, method, *args, options=None, **kwargs):
    """Any hashable object will do for an actor."""
    other = {"parent_class_node": actor}
    return ClassMethodNode(method, args, kwargs, options or {}, other, actor)._returns()


def plan_of(output, also=None, placements=None, **sizing):
    flow, _ = trace(output, also)
    return make_plan(flow, placements or [HERE] * (len(flow.actors) + 1), Sizing(**sizing))


def computes(plan, party):
    return [op.label for op in plan.actors[party - 1].operations if isinstance(op, Compute)]


def there_and_back():
    with InputNode() as inp:
        hidden = step("A", "embed", inp["ids"], scale=2).with_tensor_transport()
        return step("A", "head", [step("B", "layers", hidden), hidden])


def test_a_plan_prints_its_channels_and_schedules():
    assert str(plan_of(there_and_back())).splitlines() == [
        "channels",
        "  0: clock: driver -> A#1, B#2 (shared memory, 64 deep)",
        "  1: input['ids']: driver -> A#1 (shared memory, 64 deep)",
        "  2: A.embed: A#1 -> B#2 (tensors in shared memory, 64 deep)",
        "  3: B.layers: B#2 -> A#1 (shared memory, 64 deep)",
        "  4: A.head: A#1 -> driver (shared memory, 64 deep)",
        "A#1",
        "  CONSTANT %1",
        "  READ     %0 <- channel 1",
        "  COMPUTE  %2 = A.embed(%0, scale=%1)",
        "  WRITE    %2 -> channel 2",
        "  FREE     %0",
        "  READ     %3 <- channel 3",
        "  COMPUTE  %4 = A.head([%3, %2])",
        "  WRITE    %4 -> channel 4",
        "B#2",
        "  READ     %0 <- channel 2",
        "  COMPUTE  %1 = B.layers(%0)",
        "  WRITE    %1 -> channel 3",
    ]


def test_a_label_cannot_add_lines_or_escapes_to_a_plan():
    with InputNode() as inp:
        text = str(plan_of(step("A", "f", inp, options={"name": "día\n\x1b[2J"})))
    assert "día\\n\\x1b[2J" in text and "\x1b" not in text


def test_an_actor_computes_in_bind_order_whatever_the_order_of_outputs():
    with InputNode() as inp:
        steps = [step("A", name, inp) for name in "xyz"]
    assert computes(plan_of(MultiOutputNode(steps[::-1])), 1) == ["A.x", "A.y", "A.z"]


def test_a_value_has_one_channel_however_many_steps_use_it():
    with InputNode() as inp:
        shared = step("A", "f", inp)
        plan = plan_of(MultiOutputNode([shared, *(step(a, "g", shared, shared) for a in "ABBC")]))
    (channel,) = [channel for channel in plan.channels if channel.label == "A.f"]
    assert sorted(channel.route.readers) == [0, 2, 3]


def test_a_part_of_the_input_has_the_hint_of_the_nearest_node_with_one():
    with InputNode() as inp:
        output = step("A", "f", inp.a.x, inp.b.c.x, inp.b.c.y)
    hints = [SharedMemoryType(num_shm_buffers=count) for count in (3, 5, 7)]
    for node, hint in zip((inp, inp.b, inp.b.c.y), hints, strict=True):
        node.with_type_hint(hint)
    flow, _ = trace(output, None)
    assert [flow.hints[value] for value in flow.steps[0].args] == hints


def test_a_step_that_no_output_needs_is_refused_with_both_fixes():
    with InputNode() as inp:
        loss = step("A", "loss", inp)
        step("B", "optimize", loss)  # not even kept
    gc.collect()
    with pytest.raises(CompileError, match=r"B\.optimize.*also=\[step\].*also=\[\]"):
        plan_of(loss)
    assert len(plan_of(loss, also=[]).actors) == 1


@pytest.mark.parametrize("hangs_off", ["input", "unused part", "unused return", "nothing"])
def test_a_left_out_step_is_noticed_wherever_it_hangs(hangs_off):
    with InputNode() as inp:
        first, second = step("A", "pair", inp[0], options={"num_returns": 2})
        args = {"input": [inp], "unused part": [inp[1]], "unused return": [second], "nothing": []}
        step("B", "stray", *args[hangs_off])
    with pytest.raises(CompileError, match=r"B\.stray"):
        plan_of(first)


def test_two_input_nodes_are_refused_with_the_steps_named():
    output = MultiOutputNode([step("A", "f", InputNode()), step("B", "g", InputNode())])
    with pytest.raises(CompileError, match=r"A\.f and B\.g use different InputNodes") as caught:
        plan_of(output)
    assert isinstance(caught.value, AssertionError)


def test_after_may_name_a_later_step_on_another_actor():
    with InputNode() as inp:
        early, next_one, late = step("A", "x", inp), step("A", "y", inp), step("B", "z", inp)
    flow, _ = trace(MultiOutputNode([early.after(late), next_one]), None)
    assert [s.label for s in flow.steps] == ["B.z", "A.x", "A.y"]


def test_after_that_contradicts_bind_order_is_refused():
    with InputNode() as inp:
        early, late = step("A", "x", inp), step("A", "y", inp)
    with pytest.raises(CompileError, match=r"A\.x waits for A\.y waits for A\.x"):
        plan_of(early.after(late))


def test_a_generator_is_refused_in_an_ordered_graph():
    with InputNode() as inp, pytest.raises(CompileError, match=r"A\.stream is a generator"):
        trace(step("A", "stream", inp, options={"num_returns": "streaming"}), None, ordered=True)


def test_a_plan_says_which_readers_are_reached_by_tcp():
    placements = [HERE, HERE, Placement("there", "far.example", 2)]
    lines = str(plan_of(there_and_back(), placements=placements)).splitlines()
    assert lines[1:3] == [
        "  0: clock: driver -> A#1, B#2 (shared memory, 64 deep; by TCP to B#2)",
        "  1: input['ids']: driver -> A#1 (shared memory, 64 deep)",
    ]


def test_hints_and_options_size_the_channels():
    with InputNode() as inp:
        narrow = step("A", "f", inp).with_type_hint(SharedMemoryType(num_shm_buffers=2))
        output = step("B", "g", narrow).with_type_hint(TorchTensorType())
    plan = plan_of(output, max_inflight_executions=500, buffer_size_bytes=1234)
    assert [c.route.capacity for c in plan.channels] == [500, 500, 2, 64]
    assert [c.route.keep_bytes for c in plan.channels] == [0, 1234, 1234, 1234]


def test_long_chains_need_no_recursion_and_little_memory():
    steps = 10 * sys.getrecursionlimit()
    with InputNode() as value:
        for index in range(steps):
            value = step("AB"[index % 2], "f", value)
    plan = plan_of(value)
    assert len(computes(plan, 1)) + len(computes(plan, 2)) == steps
    assert sum(channel.route.capacity for channel in plan.channels) < 5 * steps


def with_operations(plan, party, change):
    actor = plan.actors[party - 1]
    actor = replace(actor, operations=tuple(change(list(actor.operations))))
    return replace(plan, actors=(*plan.actors[: party - 1], actor, *plan.actors[party:]))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda ops: sorted(ops, key=lambda op: not isinstance(op, Read)), "would deadlock"),
        (lambda ops: ops[1:], "has no value for"),
        (lambda ops: [ops[0], Free((0,)), *ops[1:]], "has no value for"),
        (lambda ops: [op for op in ops if not isinstance(op, Write)], "too seldom"),
        (lambda ops: [*ops, ops[-1]], "too often"),
    ],
)
def test_the_check_rejects_a_broken_plan(change, complaint):
    with pytest.raises(CompileError, match=complaint):
        check(with_operations(plan_of(there_and_back()), 1, change))


def test_a_left_out_step_is_noticed_in_a_graph_that_takes_no_input():
    with InputNode():
        step("B", "stray")
        output = step("A", "f")
    with pytest.raises(CompileError, match=r"B\.stray"):
        plan_of(output)


def test_after_takes_any_collection_of_steps():
    with InputNode() as inp:
        w, x, y = (step("A", name, inp) for name in "wxy")
        pair = step("A", "z", inp, options={"num_returns": 2})
        last = step("B", "last").after({w}, (s for s in [[x]]), MultiOutputNode([y, w]), pair)
        for wrong in (inp, "x", None, [True]):
            with pytest.raises(TypeError, match=r"after\(\) takes what binding"):
                last.after(wrong)
    flow, _ = trace(last, None)
    assert sorted(value.step for value in flow.steps[-1].after) == [0, 1, 2, 3]


def test_shared_and_cyclic_constants_are_searched_once():
    doubled, everyone = [], [{} for _ in range(30)]
    for _ in range(100):
        doubled = [doubled, doubled]
    for one in everyone:
        one["knows"] = list(everyone)
    with InputNode() as inp:
        _, bindings = trace(step("A", "f", [inp, doubled], everyone), None)
    assert list(map(id, bindings.constants)) == [id(doubled), id(everyone)]


def test_nested_outputs_compile_up_to_a_depth_and_then_name_the_fix():
    with InputNode() as inp:
        output = step("A", "f", inp)
        for _ in range(100):
            output = MultiOutputNode([output, inp])
        assert computes(plan_of(step("B", "g", output)), 2) == ["B.g"]
        with pytest.raises(ValueError, match="in one list"):
            MultiOutputNode([output])
