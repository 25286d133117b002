"""`explain`, `visualize` and `plot` of streams, loops and branches."""

import re
from contextlib import suppress

import pytest

from tensorwire.dag import InputNode, Loop, MultiOutputNode, allreduce, cond
from tensorwire.dag.errors import CompileError
from tensorwire.dag.observe.block_sketch import sketch_blocks
from tensorwire.dag.observe.dot import to_dot
from tensorwire.dag.observe.explain import explain
from tensorwire.dag.observe.node_sketch import sketch_nodes
from tensorwire.dag.observe.places import Place
from tensorwire.dag.observe.sketch import Kind
from tensorwire.dag.observe.text_drawing import to_text
from tests.dataflow.plans import Compiled, generator, step
from tests.dataflow.test_random_plans import INPUT, Program, Term
from tests.observe.flows import Stage, looping

PLACES = {party: Place("192.0.2.1", 100 + party) for party in range(9)}


def compiled_sketch(output, **options):
    compiled = Compiled(output, **options)
    return sketch_blocks(compiled.flow, compiled.plan, PLACES, True, 64)


def arrows(sketch):
    labels = [box.label for box in sketch.boxes]
    return {
        (labels[one.source] + one.part, labels[one.target], "after" if one.is_after else one.role)
        for one in sketch.arrows
    }


def decoding():
    with InputNode() as prompt, Loop(prompt, None, max_active=2) as loop:
        hidden, cache = step("A.forward", *loop.state, returns=2)
        token, done = step("B.sample", hidden, returns=2)
        fixed = cond(step("B.is_bad", token), lambda: step("C.fix", token), lambda: token)
        loop.repeat(fixed, cache, until=done)
    return generator("C.split", token.iterator())


def test_a_compiled_loop_with_a_branch():
    sketch = compiled_sketch(decoding())
    assert arrows(sketch) == {
        ("input", "A.forward", ""),
        ("A.forward[0]", "B.sample", ""),
        ("A.forward[1]", "A.forward", "next turn"),
        ("B.sample[0]", "B.is_bad", ""),
        ("B.sample[0]", "C.fix", ""),
        ("B.sample[0]", "cond", ""),
        ("B.sample[1]", "Loop.repeat", "until"),
        ("B.is_bad", "C.fix", "if true"),
        ("B.is_bad", "cond", "if false"),
        ("C.fix", "A.forward", "next turn"),
        ("cond", "A.forward", "next turn"),
        ("B.sample[0]", "C.split", "iterator"),
        ("C.split", "output", "stream"),
    }
    assert re.search(
        r"A.forward, each turn .*next turn: \d C.fix \(shared memory, depth 64",
        to_text(sketch),
        re.DOTALL,
    )
    assert to_dot(sketch).count("constraint=false") == 3


def test_the_same_before_compiling():
    assert arrows(sketch_nodes(decoding())) >= {
        ("input", "Loop", ""),
        ("Loop[1]", "A.forward", ""),
        ("test", "C.fix", "if true"),
        ("C.fix", "cond", ""),
        ("cond", "repeat", ""),
        ("B.sample[1]", "repeat", "until"),
        ("repeat", "Loop", "next turn"),
        ("B.sample[0]", "B.sample[0].iterator()", "stream"),
        ("C.split", "output", "stream"),
    }


@pytest.mark.parametrize("sketch_of", [compiled_sketch, sketch_nodes])
def test_streams_look_alike_compiled_or_not(sketch_of):
    with InputNode() as inp:
        items = step("A.f", inp.each())
        output = MultiOutputNode([step("B.g", items.collect()), step("C.h", inp).after(items), inp])
    sketch = sketch_of(output)
    assert [box.label for box in sketch.boxes if box.note == "each item"] == ["A.f"]
    assert arrows(sketch) == {
        ("input", "input.each()", ""),
        ("input.each()", "A.f", "stream"),
        ("A.f", "A.f.collect()", "stream"),
        ("A.f.collect()", "B.g", ""),
        ("input", "C.h", ""),
        ("A.f", "C.h", "after"),
        ("B.g", "output[0]", ""),
        ("C.h", "output[1]", ""),
        ("input", "output[2]", ""),
    }


@pytest.mark.parametrize("sketch_of", [compiled_sketch, sketch_nodes])
def test_a_collective_in_a_loop_whose_state_never_changes(sketch_of):
    with InputNode() as inp, Loop(inp, max_turns=3) as loop:
        total, other = allreduce.bind([step(f"{name}.f", *loop.state) for name in "AB"])
        loop.repeat(*loop.state)
    (box,) = (b for b in sketch_of(MultiOutputNode([total, other])).boxes if "allreduce" in b.label)
    assert box.note == "each turn"


def test_random_graphs_are_drawn_with_all_their_steps():
    def steps(sketch):
        own = (box for box in sketch.boxes if box.kind is Kind.STEP and "." in box.label)
        return sorted((box.label, box.note) for box in own)

    drawn = 0
    for seed in range(60):
        with InputNode() as inp:
            terms = Program(seed).grow([Term(inp, lambda _: INPUT)], None, 1 + seed % 7, 0)
        output = MultiOutputNode([term.node for term in terms])
        with suppress(CompileError):
            sketch = compiled_sketch(output, also=[], ordered=False)
            assert steps(sketch) == steps(sketch_nodes(output)), seed
            drawn += all(label in to_text(sketch) for label, _ in steps(sketch))
    assert drawn > 45


def test_a_loop_with_no_repeat_is_drawn_too():
    with InputNode() as inp, Loop(inp) as loop:
        output = step("A.f", *loop.state)
    assert ("A.f", "output", "stream") in arrows(sketch_nodes(output))


def test_explain_gives_the_order_and_when_each_step_runs():
    printed = explain(Compiled(decoding()).plan, PLACES, 7)
    assert printed.startswith("the graph is unordered, since it has a Loop")
    assert "\nloop: Loop on A#1, B#2, C#3, max_active=2\nstream: C.split\n" in printed
    assert "  C.fix, for each turn of Loop, if B.is_bad\n    READ " in printed
    assert re.search(r"\nC.split +C#3 +driver +shared memory +7 ", printed)
    with InputNode() as inp:
        output = step("A.f", inp)
    assert explain(Compiled(output).plan, PLACES).startswith("the graph is ordered, since")
    assert "with ordered=False" in explain(Compiled(output, ordered=False).plan, PLACES)


def test_a_running_graph_explains_and_draws_itself(plain, capsys):
    with looping(plain(Stage), plain(Stage)) as graph:
        graph.explain()
        assert "next turn: 3 Stage.echo" in graph.visualize(format="ascii")
    assert re.search(r"driver +shared memory +64 ", capsys.readouterr().out)
