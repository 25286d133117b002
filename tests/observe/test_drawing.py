"""`visualize`, `plot` and what notebooks show. Pictures are checked by parsing their SVG."""

import os
import random
import re
import shutil
import sys
import types
import webbrowser
from xml.etree import ElementTree

import pytest

from tensorwire.channels.platform.plain import Device, Placement
from tensorwire.dag import (
    ClassMethodNode,
    ClassNode,
    FunctionNode,
    InputNode,
    MultiOutputNode,
    allreduce,
    broadcast,
    plot,
    text,
)
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tensorwire.dag.observe import pictures
from tensorwire.dag.observe.dot import to_dot
from tensorwire.dag.observe.node_sketch import sketch_nodes
from tensorwire.dag.observe.places import Place
from tensorwire.dag.observe.sketch import sketch_plan
from tensorwire.dag.observe.text_drawing import to_text
from tests.support import scripts
from tests.support.actors import Worker

needs_dot = pytest.mark.skipif(
    not shutil.which("dot") and not os.environ.get("CI"), reason="Graphviz is not installed"
)
SVG = "{http://www.w3.org/2000/svg}"


def step(actor, method, *args, **options):
    """A name will do for an actor."""
    other = {"parent_class_node": actor}
    return ClassMethodNode(method, args, {}, options, other, actor)._returns()


def at(host=1, gpu=None):
    return Placement(f"m{host}", f"10.0.0.{host}", 1, gpu and Device("cuda", gpu, True))


def planned(output, places=None, also=(), details=False):
    flow, bindings = trace(output, list(also))
    placements = [at(), *((places or {}).get(actor, at()) for actor in bindings.actors)]
    plan = make_plan(flow, placements, Sizing())
    where = {party: Place(one.address, one.pid) for party, one in enumerate(placements)}
    return sketch_plan(flow, plan, where, details)


def arrows(sketch):
    def name(index):
        return sketch.boxes[index].label

    return [
        (name(a.source), name(a.target), "after" if a.is_after else a.part, a.transport)
        for a in sketch.arrows
    ]


def svg_of(sketch):
    return ElementTree.fromstring(pictures._render(sketch, "svg"))


def groups(svg, kind):
    return [group for group in svg.iter(f"{SVG}g") if group.get("class") == kind]


def texts(element):
    return [one.text.replace("\xa0", " ") for one in element.iter(f"{SVG}text")]


def every_transport(details=False):
    with InputNode() as inp:
        first, mask = step("A", "split", inp.ids, num_returns=2)
        hidden = step("A", "norm", first).with_tensor_transport()
        hidden = step("B", "layer", hidden, mask).with_tensor_transport()
        output = step("C", "head", hidden)
        log = step("D", "log").after(output)
    places = {"A": at(1, "x"), "B": at(2, "y"), "C": at(2, "y"), "D": at(2)}
    return planned(output, places, [log], details)


def fan(count):
    with InputNode() as inp:
        return step("Z", "join", [step(f"W{index}", "work", inp) for index in range(count)])


def chain(count):
    with InputNode() as node:
        for index in range(count):
            node = step(f"W{index % 3}", "work", node)
    return node


@pytest.fixture
def graph(workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with InputNode() as inp:
        output = workers[1].add.bind(workers[0].echo.bind(inp), 1)
    with output.experimental_compile() as compiled:
        yield compiled


@pytest.fixture
def no_dot(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def fake_dot(folder, monkeypatch, body):
    program = scripts.write(folder, f"#!{sys.executable}\n{body}\n", name="dot")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_each_arrow_has_its_transport():
    assert arrows(every_transport()) == [
        ("input['ids']", "A.split", "", "shared memory"),
        ("A.split", "A.norm", "[0]", "same actor"),
        ("A.norm", "B.layer", "", "NCCL"),
        ("A.split", "B.layer", "[1]", "TCP"),
        ("B.layer", "C.head", "", "CUDA IPC"),
        ("C.head", "D.log", "after", "shared memory"),
        ("C.head", "output", "", "TCP"),
        ("D.log", "also", "after", "TCP"),
    ]


def test_a_collective_is_one_box_and_says_whose_result_goes_elsewhere():
    with InputNode() as inp:
        sums = allreduce.bind([step("A", "f", inp), step("B", "f", inp)])
        copies = broadcast.bind([step("A", "g", sums[0]), step("B", "g", sums[0])], root=1)
        output = MultiOutputNode([copies[0], inp, 7])
    compiled = planned(output, {"A": at(1, "x"), "B": at(1, "y")})
    assert arrows(compiled)[2:] == [
        ("A.f", "allreduce.SUM", "", "NCCL"),
        ("B.f", "allreduce.SUM", "", "NCCL"),
        ("allreduce.SUM", "A.g", "", "NCCL"),
        ("allreduce.SUM", "B.g", "via A#1", "shared memory"),
        ("A.g", "broadcast from B#2", "", "NCCL"),
        ("B.g", "broadcast from B#2", "", "NCCL"),
        ("broadcast from B#2", "output[0]", "via A#1", "shared memory"),
        ("input", "output[1]", "", ""),
    ]
    assert [a[:3] for a in arrows(sketch_nodes(output))] == [a[:3] for a in arrows(compiled)]


def test_transports_differ_without_colour():
    edges = re.findall(
        r'-> n\d+ \[color="([^"]*)", (.*?)(?:, label=.*)?]', to_dot(every_transport())
    )
    looks = {(":" in colour, attributes) for colour, attributes in edges}
    assert len(looks) == 6  # four transports, one actor, and `after`


@needs_dot
def test_steps_lie_inside_their_actor_and_host():
    svg = svg_of(every_transport())

    def bounds(group):
        points = re.findall(r"(-?[\d.]+),(-?[\d.]+)", group.find(f"{SVG}path").get("d"))
        return [
            (min(map(float, axis)), max(map(float, axis))) for axis in zip(*points, strict=True)
        ]

    def around(node):
        return {
            texts(cluster)[0]
            for cluster in groups(svg, "cluster")
            if all(a < c and d < b for (a, b), (c, d) in zip(bounds(cluster), node, strict=True))
        }

    steps = [node for node in groups(svg, "node") if node.find(f"{SVG}path") is not None]
    local, remote = "host 0 (10.0.0.1)", "host 1 (10.0.0.2)"
    assert {texts(node)[0]: around(bounds(node)) for node in steps} == {
        "split": {"A#1", local},
        "norm": {"A#1", local},
        "layer": {"B#2", remote},
        "head": {"C#3", remote},
        "log": {"D#4", remote},
    }


@needs_dot
def test_details_add_the_depth_and_the_reason():
    labels = [texts(edge) for edge in groups(svg_of(every_transport(details=True)), "edge")]
    assert ["CUDA IPC", "depth 2", "the actors share one GPU"] in labels
    assert "depth" not in to_dot(every_transport())


@needs_dot
@pytest.mark.parametrize(
    "name",
    [
        'say "hi"]; x -> y; "',
        "ends in \\",
        r"\N \G \l \n \E \T \H \L \\N",
        "<b>bold</b><script>x</script>",
        "&amp; &lt; &#65; &nosuch; &",
        "{a|b} %s {0}",
        "two\nlines\r\t\x00\x1b[31m\x7f\u202e\uffff\ud800",
        "模型 Ωμέγα שלום e\u0301 🚀",
    ],
    ids=ascii,
)
def test_names_stay_text(name):
    with InputNode() as inp:
        output = step(name, "method", inp[name], name=f"={name}")
    expected = [text.printable(one) for one in (f"input[{name!r}]", f"={name}", f"{name}#1")]
    for sketch in planned(output), sketch_nodes(output):
        svg, drawing = svg_of(sketch), to_text(sketch)
        assert set(expected) <= set(texts(svg))
        assert (len(groups(svg, "node")), len(groups(svg, "edge"))) == (3, 2)
        assert all(one in drawing for one in expected)
        assert [line.isprintable() for line in drawing.split("\n")] == [True] * 6


@needs_dot
def test_a_very_long_name_is_cut():
    shown = texts(svg_of(sketch_nodes(step("A", "a" * 50_000 + "z"))))
    assert "a" * 60 + "..." + "a" * 59 + "z" in shown


def random_sketch(rng):
    actors = [f"W{index}" for index in range(rng.randint(2, 6))]
    with InputNode() as inp:
        values, steps = [inp[0], inp[1]], []
        for _ in range(rng.randint(1, 20)):
            if rng.random() < 0.15:
                members = [step(one, "f", rng.choice(values)) for one in rng.sample(actors, 2)]
                values += allreduce.bind(members)
            steps.append(step(rng.choice(actors), "g", *rng.sample(values, rng.randint(0, 2))))
            if rng.random() < 0.2 and steps[1:]:
                steps[-1].after(rng.choice(steps[:-1]))
            values.append(steps[-1].with_tensor_transport())
    places = {one: at(rng.randint(1, 3), rng.choice([None, "x", "y"])) for one in actors}
    return planned(MultiOutputNode(values[-3:]), places, steps, rng.random() < 0.5)


@needs_dot
@pytest.mark.parametrize("seed", range(12))
def test_graphviz_draws_every_box_and_arrow_of_a_random_graph(seed):
    sketch = random_sketch(random.Random(seed))
    svg = svg_of(sketch)
    assert len(groups(svg, "node")) == len(sketch.boxes)
    assert len(groups(svg, "edge")) == len(sketch.arrows)


def test_the_text_drawing_of_a_fan_out():
    assert to_text(planned(fan(3))).split("\n") == [
        "          step     on      takes",
        "o      1  input    driver",
        "|",
        "+-*    2  W0.work  W0#1    1 input (shared memory)",
        "| |",
        "+-|-*  3  W1.work  W1#2    1 input (shared memory)",
        "| | |",
        "* | |  4  W2.work  W2#3    1 input (shared memory)",
        "| | |",
        "*-'-'  5  Z.join   Z#4     2 W0.work (shared memory)",
        "|                          3 W1.work (shared memory)",
        "|                          4 W2.work (shared memory)",
        "o      6  output   driver  5 Z.join (shared memory)",
    ]


def test_wide_characters_keep_the_columns():
    with InputNode() as inp:
        output = step("B", "e\u0301", step("模型", "前向", inp))
    lines = [line for line in to_text(planned(output)).split("\n") if "(shared" in line]
    starts = [text.width(re.sub(r"\d+ \S+ \(shared memory\)$", "", line)) for line in lines]
    assert starts == [starts[0]] * 3


def test_a_wide_graph_gives_narrow_text_that_lists_every_edge():
    drawing = to_text(planned(fan(500)))
    assert max(map(len, drawing.split("\n"))) < 100
    assert drawing.count("(shared memory)") == 1001
    assert "lists every edge" in drawing


def test_a_deep_graph_needs_no_recursion_and_a_notebook_gets_only_its_start():
    output = chain(3000)
    for sketch in planned(output), sketch_nodes(output):
        assert to_text(sketch).count("\n*") == to_dot(sketch).count('label="work"') == 3000
    bundle = output._repr_mimebundle_()
    assert list(bundle) == ["text/plain"]
    assert bundle["text/plain"].endswith("... and 5,804 more lines")


@needs_dot
def test_visualize_writes_one_file_and_returns_dot(graph, tmp_path):
    cases = [
        ({}, "compiled_graph.png", b"\x89PNG"),
        ({"filename": tmp_path / "a", "format": "SVG"}, "a.svg", b"<?xml"),
        ({"filename": "b.pdf", "format": "pdf"}, "b.pdf", b"%PDF"),
        ({"filename": "new/c.svg"}, "new/c.svg", b"<?xml"),
        ({"filename": "-v1.2", "format": "dot"}, "-v1.2.dot", b"digraph"),
    ]
    for options, name, start in cases:
        source = graph.visualize(**options)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert source == (tmp_path / "-v1.2.dot").read_text()
    with pytest.raises(ValueError, match="not 'pong'"):
        graph.visualize(format="pong")
    with pytest.raises(ValueError, match="name of a file"):
        graph.visualize("new/")
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")}
    assert written == {name for _, name, _ in cases}
    assert graph.execute(1).get() == 2


def test_text_and_dot_need_no_graphviz(graph, no_dot, tmp_path, capsys):
    with pytest.raises(ImportError, match=r"apt install graphviz.*format='ascii'"):
        graph.visualize()
    drawing = graph.visualize(format="ascii")
    assert re.search(r"3  Worker.add +Worker#2.* 2 Worker.echo \(", drawing)
    assert capsys.readouterr().out == ""
    assert graph.visualize(format="text", view=True) + "\n" == capsys.readouterr().out
    assert "depth 64" in graph.visualize(format="ascii", channel_details=True)
    assert graph._repr_mimebundle_() == {"text/plain": f"{graph!r}\n{drawing}"}
    assert not list(tmp_path.iterdir())
    graph.teardown()
    assert graph.visualize("g.dot") == (tmp_path / "g.dot").read_text()


def test_view_opens_the_file_or_says_that_it_cannot(graph, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    with pytest.warns(UserWarning, match="no viewer") as caught:
        graph.visualize("g.dot", view=True)
    assert opened == [(tmp_path / "g.dot").as_uri()]
    assert caught[0].filename == __file__


def test_a_failing_graphviz_leaves_the_old_picture(tmp_path, monkeypatch):
    fake_dot(tmp_path, monkeypatch, "raise SystemExit('out of ink')")
    (tmp_path / "g.png").write_text("old")
    with pytest.raises(RuntimeError, match="out of ink"):
        plot(chain(2), tmp_path / "g.png")
    assert (tmp_path / "g.png").read_text() == "old"


def test_a_notebook_does_not_wait_for_a_stuck_graphviz(tmp_path, monkeypatch):
    fake_dot(tmp_path, monkeypatch, "import signal; signal.pause()")
    monkeypatch.setattr(pictures, "_NOTEBOOK_SECONDS", 0.2)
    assert list(chain(2)._repr_mimebundle_()) == ["text/plain"]


@needs_dot
def test_notebooks_get_a_picture_of_a_graph_and_of_any_node(graph):
    inp = InputNode()
    for shown, label in (
        (graph, "echo"),
        (inp, "input"),
        (ClassNode(Worker, (), {}, {}), "__init__"),
    ):
        bundle = shown._repr_mimebundle_(include=None, exclude=None)
        assert label in texts(ElementTree.fromstring(bundle["image/svg+xml"]))
        assert list(shown._repr_mimebundle_(include={"text/plain"})) == ["text/plain"]
        assert list(shown._repr_mimebundle_(exclude={"text/plain"})) == ["image/svg+xml"]
    assert not inp._parts


def test_plot_draws_what_the_compiler_refuses():
    class Model:
        def __init__(self, weights): ...
        def load(self): ...
        def run(self, value): ...

    with InputNode() as inp:
        model = ClassNode(Model, [FunctionNode(abs, [inp], {}, {})], {}, {})
        model.load.bind()
        first = model.run.bind(inp)
        last = step("B", "last", MultiOutputNode([first]))
        first.after(last)
    sketch = sketch_nodes(last)
    assert "Model.load" in to_text(sketch)
    assert {arrow[:3] for arrow in arrows(sketch)} == {
        ("input", "abs", ""),
        ("abs", "Model.__init__", ""),
        ("input", "Model.run", ""),
        ("Model.run", "B.last", ""),
        ("B.last", "Model.run", "after"),
        ("B.last", "output", ""),
    }


@needs_dot
def test_plot_takes_its_format_from_the_name(tmp_path, monkeypatch, capsys):
    node = chain(2)
    monkeypatch.setitem(sys.modules, "IPython.display", None)
    for name, start in ("bare", b"\x89PNG"), ("g.SVG", b"<?xml"), ("g.dot", b"digraph"):
        assert plot(node, tmp_path / name) is None
        assert (tmp_path / name).read_bytes().startswith(start)
    for name in "g.txt", "g.text", "g.ascii":
        plot(node, to_file=str(tmp_path / name))
        plot(node)
        assert capsys.readouterr().out == (tmp_path / name).read_text() != ""
    with pytest.raises(ValueError, match="must be 'txt' or one of Graphviz's, not 'v1'"):
        plot(node, tmp_path / "model.v1")
    display = types.SimpleNamespace(Image=lambda data: data[:4], SVG=lambda data: data[:5])
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    assert (plot(node), plot(node, tmp_path / "g.svg")) == (b"\x89PNG", b"<?xml")
    with pytest.raises(TypeError, match="output node, not 3"):
        plot(3)


def test_rays_plot_is_ours_after_install_and_starts_no_ray(tmp_path):
    program = """
        from examples import local_ray
        import sys, ray, tensorwire.dag
        tensorwire.dag.install()
        from ray.dag import InputNode, plot, vis_utils

        @ray.remote
        class Model:
            def run(self, value): ...

        @ray.remote
        def prepare(value): ...

        with InputNode() as inp:
            plot(Model.bind().run.bind(prepare.bind(inp)), sys.argv[1])
        print(plot is vis_utils.plot is tensorwire.dag.plot, ray.is_initialized())
    """
    assert scripts.run(scripts.write(tmp_path, program), tmp_path / "g.txt") == "True False\n"
    assert re.search(r"Model.run +Model#2 +2 prepare", (tmp_path / "g.txt").read_text())
