"""Every code block in the README and the docs is run, and the reference matches the code.

python  A page's blocks run in order, as one program in one process.
sh      `tensorwire` commands really run. `make` would install, or start this very suite, so it is
        only given -n: that checks the target, and that ARGS and PYTHON reach a command.
        `pytest` only collects. tests/project/test_packaging.py covers `pip install`.
text    What the block before it prints, or the first command of that block. A Python block with
        no text after it must print nothing. Text before a page's first code is a diagram.

In text, `...` stands for anything, and pids and the amount of white space may differ. After the
line `<!-- figures vary -->`, so may times, rates, shares and other numbers that are measured.
"""

import ast
import inspect
import os
import re
import shlex
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *DOCS]
MODULES = ["dag", "channels", "channels.collective", "channels.testing", "arrays"]
MAIN_CLASSES = {
    "dag": [
        "DAGNode",
        "ClassMethodNode",
        "Loop",
        "CompiledDAG",
        "CompiledDAGRef",
        "StreamRef",
        "DAGContext",
    ],
    "channels": ["Channel", "WeightChannel", "Communicator", "AcceleratorContext"],
    "arrays": ["DistributedArray", "CompiledFunction"],
}
#: The reader's own programs, which the docs start with `tensorwire run`.
READERS_FILES = ["train.py", "my_package/serve.py"]
READERS_PROGRAM = """
    from ray.dag import InputNode
    assert InputNode.__module__.startswith("tensorwire")
    print("ran")
"""
#: A page calls `ray.init()`. This makes that call safe: see examples/local_ray.py.
RUNNER = """
    from examples import local_ray
    import multiprocessing, os, ray, runpy

    def init():
        ray.init = real_init
        {start}

    real_init, ray.init = ray.init, init
    multiprocessing.set_start_method(None, force=True)  # the default, and not the tests' server
    runpy.run_path(os.path.abspath("page.py"), run_name="__main__")
"""
PYTEST = [".venv/bin/python", "-m", "pytest"]
END_OF_BLOCK = "\f"
FIGURES_VARY = "<!-- figures vary -->"
FIGURE = re.compile(
    r"(?<![\w#.])\d[\d,.]*(%| (ns|us|µs|ms|s|[KMG]?B/s)\b)"  # a time, rate or share
    r"|(?<= )\d+(\.\d+)+( +\d+)?$",  # a version, or a queue's mean and peak
    re.M,
)


class Block(NamedTuple):
    kind: str
    #: Of the opening fence, from 1.
    line: int
    code: str
    figures_vary: bool = False


def blocks_in(markdown):
    blocks, is_open, lines = [], False, ["", *markdown.splitlines()]
    for number, line in enumerate(lines):
        if is_open:
            is_open = line != "```"
            blocks[-1] = blocks[-1]._replace(code=blocks[-1].code + f"{line}\n" * is_open)
        elif re.match(r"[\s>]*(```|~~~)", line):
            if line not in ("```python", "```sh", "```text"):
                raise ValueError(f"line {number}: no test runs a block that starts with {line!r}")
            blocks.append(Block(line[3:], number, "", lines[number - 1] == FIGURES_VARY))
            is_open = True
    if is_open:
        raise ValueError(f"line {blocks[-1].line}: the block is not closed")
    return blocks


def examples_of(page, kind):
    """Each block of that kind, with the text that follows it, or None."""
    blocks = blocks_in(page.read_text())
    return [
        (block, after if after and after.kind == "text" else None)
        for block, after in zip(blocks, [*blocks[1:], None], strict=False)
        if block.kind == kind
    ]


def commands_in(block):
    return [words for line in block.code.splitlines() if (words := shlex.split(line, True))]


def commands_of(page):
    return [words for block, _ in examples_of(page, "sh") for words in commands_in(block)]


#: Their programs start many actors, for features that have quicker tests of their own.
SLOW_PAGES = {"accelerators.md", "arrays.md", "collectives.md", "observing.md", "testing.md"}
SLOW_PAGES |= {"batches.md", "replicas.md", "training.md", "tutorial.md"}


def each_page(containing="", long=()):
    pages = [
        pytest.param(page, id=page.name, marks=[pytest.mark.long] * (page.name in long))
        for page in PAGES
        if re.search(containing, page.read_text(), re.M)
    ]
    return pytest.mark.parametrize("page", pages)


def matches(printed, shown, figures_vary):
    def normalized(text):
        text = re.sub(r"pid \d+", "pid", text)
        if figures_vary:  # stats() adds this advice if a share is low
            text = FIGURE.sub("#", re.sub("no actor is busy half.*", "", text))
        return " ".join(text.split())

    pattern = ".*".join(re.escape(part.strip()) for part in normalized(shown).split("..."))
    return re.fullmatch(pattern, normalized(printed)) is not None


def check_output(printed, block, text):
    shown, figures_vary = (text.code, text.figures_vary) if text else ("", False)
    assert matches(printed, shown, figures_vary), (
        f"the block at line {block.line} printed\n{printed}\nand the page shows\n{shown}"
    )


@pytest.mark.parametrize(
    ("printed", "shown", "figures_vary", "expected"),
    [
        ("a  (pid 1)\n", "a (pid 22)", False, True),
        ("a\nb\nc\n", "a\n...\nc", False, True),
        ("a\nb\nc\n", "a\nb", False, False),
        ("a\n", "", False, False),
        ("took 3 ms", "took 1.5 s", False, False),
        ("took 3 ms, 9% busy", "took 1.5 s, 100% busy", True, True),
        ("20 runs on A#1 in 3 ms", "21 runs on A#1 in 3 ms", True, False),
        ("20 runs on A#1 in 3 ms", "20 runs on A#2 in 3 ms", True, False),
    ],
)
def test_only_what_varies_may_differ(printed, shown, figures_vary, expected):
    assert matches(printed, shown, figures_vary) == expected


@each_page()
def test_every_block_is_of_a_kind_that_is_checked(page):
    for words in commands_of(page):
        assert (
            words[0] in ("make", "tensorwire")
            or words[:2] == ["pip", "install"]
            or (words[:3] == PYTEST)
        ), words


@pytest.mark.parametrize("markdown", ["```py\n```", "```\n```", "  ```sh\n  ```", "~~~", "```sh"])
def test_an_unknown_or_open_block_is_refused(markdown):
    with pytest.raises(ValueError, match="line 2"):
        blocks_in(f"Words\n{markdown}")


@each_page("```python")
def test_the_pages_python_needs_nothing_from_the_checkout(page):
    program = ast.parse("".join(block.code for block, _ in examples_of(page, "python")))
    imports = [node for node in ast.walk(program) if isinstance(node, (ast.Import, ast.ImportFrom))]
    modules = [getattr(node, "module", each.name) for node in imports for each in node.names]
    packages = {module.partition(".")[0] for module in modules}
    assert packages - sys.stdlib_module_names <= {"numpy", "ray", "tensorwire", "torch"}


def check_program(page, run, start):
    """Runs the page in the working folder. `start` is the code that its `ray.init()` becomes."""
    examples, program = examples_of(page, "python"), ""
    for block, _ in examples:  # padded, so that a traceback has the page's lines
        program += "\n" * (block.line - program.count("\n")) + block.code
        program += f"if __name__ == '__main__': print(end={END_OF_BLOCK!r}, flush=True)\n"
    if ".svg" in program and not shutil.which("dot") and not os.environ.get("CI"):
        pytest.skip("Graphviz is not installed")
    Path("page.py").write_text(program)
    *printed, at_exit = run(scripts.write(".", RUNNER.format(start=start))).split(END_OF_BLOCK)
    for output, (block, text) in zip(printed, examples, strict=True):
        check_output(output, block, text)
    assert at_exit == ""


@each_page("```python", long=SLOW_PAGES)
def test_the_pages_python_prints_what_it_shows(page, tmp_path, monkeypatch, local_cluster):
    monkeypatch.chdir(tmp_path)
    address = local_cluster.get_runtime_context().gcs_address
    join = f"local_ray.send_notices_to_stderr(); ray.init({address!r})"
    check_program(page, partial(scripts.run_forked, timeout=120), join)


@pytest.mark.long
def test_the_tutorial_runs_in_a_new_interpreter_with_a_ray_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_program(ROOT / "docs" / "tutorial.md", scripts.run, "local_ray.start(num_cpus=1)")


@each_page(
    r"^tensorwire (run|doctor)", long={"README.md", "observing.md"}
)  # the doctor has its own tests
def test_the_pages_tensorwire_commands_run(page, tmp_path, local_cluster):
    for name in READERS_FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        scripts.write(tmp_path, READERS_PROGRAM, name=name)
    # So "auto" is the tests' own Ray, whatever else runs on this machine.
    ours = {**os.environ, "RAY_ADDRESS": local_cluster.get_runtime_context().gcs_address}
    program = Path(sys.executable).with_name("tensorwire")
    for block, text in examples_of(page, "sh"):
        commands = [words for name, *words in commands_in(block) if name == "tensorwire"]
        printed = [scripts.run(*each, python=program, cwd=tmp_path, env=ours) for each in commands]
        assert all(printed)
        if text:
            check_output(printed[0], block, text)


@pytest.mark.long
@each_page(" ".join(PYTEST))
def test_the_pages_pytest_commands_select_tests(page):
    for words in commands_of(page):
        if words[:3] == PYTEST:
            assert "::test_" in scripts.run(*words[1:], "--collect-only", "-q", cwd=ROOT)


def check_make(words):
    # An outer `make test ARGS=...` would pass its own variables down.
    alone = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    printed = scripts.run("-n", *words, python="make", cwd=ROOT, env=alone)
    assert not re.search("Nothing to be done|is up to date", printed), f"{words} does nothing"
    for name, _, value in (word.partition("=") for word in words if "=" in word):
        assert f"$({name})" in (ROOT / "Makefile").read_text(), f"{name} is no variable"
        assert value in printed, f"{name} does not reach a command of {words}"


@each_page("make ")
def test_the_pages_make_commands_exist(page):
    in_sentences = map(shlex.split, re.findall(r"`(make\s[^`]+)`", page.read_text()))
    for name, *words in [*commands_of(page), *in_sentences]:
        if name == "make":
            check_make(words)


@pytest.mark.parametrize("words", ["absent", "docs", "lint ARGS=--fast", "demo FLAGS=python"])
def test_the_make_check_can_fail(words):
    with pytest.raises(AssertionError):
        check_make(words.split())


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)$", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page()
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in DOCS if f"](docs/{page.name}) |" not in readme] == []


def reference():
    """By (module, class or None), each name in a table's first column, with its parameters."""
    sections, module = {}, None
    for line in (ROOT / "docs" / "api.md").read_text().splitlines():
        if line.startswith("## "):
            module = line.removeprefix("## tensorwire.")
            names = sections[module, None] = {}
        elif line.startswith("### "):
            names = sections[module, line.removeprefix("### ")] = {}
        elif line.startswith("| `"):
            assert re.search(r"\]\(\w+\.md", line), f"no link to a page: {line}"
            for entry in re.findall(r"`([^`]+)`", line.split("|")[1]):
                name, _, parameters = entry.partition("(")
                names[name] = re.findall(r"(?:^|, )\**(\w+)", parameters)
    return sections


def check_parameters(owner, names):
    for name, listed in names.items():
        if listed:
            real = list(inspect.signature(getattr(owner, name)).parameters)
            assert [one for one in real if one in listed] == listed, f"{name} takes {real}"


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_lists_exactly_the_exports(name):
    module, names = import_module(f"tensorwire.{name}"), reference()[name, None]
    assert set(names) == set(module.__all__)
    assert [one for one in names if not hasattr(module, one)] == []
    check_parameters(module, names)


def test_the_reference_has_a_section_for_each_module_and_main_class():
    classes = {(module, name) for module, names in MAIN_CLASSES.items() for name in names}
    assert set(reference()) == classes | {(module, None) for module in MODULES}


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in MAIN_CLASSES for name in MAIN_CLASSES[module]]
)
def test_the_reference_lists_exactly_the_public_methods(module, name):
    owner, names = getattr(import_module(f"tensorwire.{module}"), name), reference()[module, name]
    listed = [getattr(import_module(f"tensorwire.{module}"), one) for one in MAIN_CLASSES[module]]
    bases = [base for base in owner.__mro__[1:] if base in listed]
    public = {one for one in dir(owner) if not one.startswith("_")}
    assert set(names) == public.difference(*map(dir, bases))
    check_parameters(owner, names)


@pytest.mark.long
def test_the_readmes_pictures_can_be_drawn_again(tmp_path):
    pytest.importorskip("transformers")
    if not shutil.which("dot") and not os.environ.get("CI"):
        pytest.skip("Graphviz is not installed")
    scripts.run(ROOT / "examples" / "draw_demo.py", "--to", tmp_path)
    shown = re.findall(r"!\[[^\]]+\]\(docs/images/(\S+)\)", PAGES[0].read_text())
    shown.remove("speed.svg")  # the benchmarks draw it
    assert sorted(shown) == sorted(path.name for path in tmp_path.iterdir())
    for name in shown:
        assert {"Stage#1", "Stage#2"} <= set(
            ElementTree.parse(tmp_path / name).getroot().itertext()
        )
