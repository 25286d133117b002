"""Every code block in the README and the docs is run, and the reference matches the code.

python  A page's blocks run in order, as one program in one process.
sh      `tensorwire` commands really run. `make` would install, or start this very suite, so it is
        only given -n: that checks the target, and that ARGS and PYTHON reach a command.
text    A sample of output. It is not compared, since times and pids vary.
"""

import inspect
import os
import re
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["dag", "channels", "channels.collective", "channels.testing", "arrays"]
MAIN_CLASSES = {
    "dag": ["DAGNode", "ClassMethodNode", "CompiledDAG", "CompiledDAGRef", "DAGContext"],
    "channels": ["Channel", "Communicator", "AcceleratorContext"],
    "arrays": ["DistributedArray", "CompiledFunction"],
}
#: The reader's own programs, which the docs start with `tensorwire run`.
READERS_FILES = ["train.py", "my_package/serve.py"]
READERS_PROGRAM = """
    from ray.dag import InputNode
    assert InputNode.__module__.startswith("tensorwire")
    print("ran")
"""


class Block(NamedTuple):
    kind: str
    #: Of the opening fence, from 1.
    line: int
    code: str


def blocks_in(markdown):
    blocks, is_open = [], False
    for number, line in enumerate(markdown.splitlines(), start=1):
        if is_open:
            is_open = line != "```"
            blocks[-1] = blocks[-1]._replace(code=blocks[-1].code + f"{line}\n" * is_open)
        elif re.match(r"[\s>]*(```|~~~)", line):
            if line not in ("```python", "```sh", "```text"):
                raise ValueError(f"line {number}: no test runs a block that starts with {line!r}")
            blocks.append(Block(line[3:], number, ""))
            is_open = True
    if is_open:
        raise ValueError(f"line {blocks[-1].line}: the block is not closed")
    return blocks


def blocks_of(page, kind):
    return [block for block in blocks_in(page.read_text()) if block.kind == kind]


def commands_of(page):
    lines = [line for block in blocks_of(page, "sh") for line in block.code.splitlines()]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def each_page(containing=""):
    pages = [page for page in PAGES if containing in page.read_text()]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page()
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert {words[0] for words in commands_of(page)} <= {"make", "tensorwire"}


@pytest.mark.parametrize("markdown", ["```py\n```", "```\n```", "  ```sh\n  ```", "~~~", "```sh"])
def test_an_unknown_or_open_block_is_refused(markdown):
    with pytest.raises(ValueError, match="line 2"):
        blocks_in(f"Words\n{markdown}")


@each_page("```python")
def test_the_pages_python_runs(page, tmp_path):
    program = ""
    for block in blocks_of(page, "python"):  # padded, so that a traceback has the page's lines
        program += "\n" * (block.line - program.count("\n")) + block.code
    if ".svg" in program and not shutil.which("dot") and not os.environ.get("CI"):
        pytest.skip("Graphviz is not installed")
    (tmp_path / "page.py").write_text(program)
    scripts.run("page.py", cwd=tmp_path)


@each_page("\ntensorwire ")
def test_the_pages_tensorwire_commands_run(page, tmp_path, local_cluster):
    for name in READERS_FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        scripts.write(tmp_path, READERS_PROGRAM, name=name)
    # So "auto" is the tests' own Ray, whatever else runs on this machine.
    ours = {**os.environ, "RAY_ADDRESS": local_cluster.get_runtime_context().gcs_address}
    program = Path(sys.executable).with_name("tensorwire")
    for name, *words in commands_of(page):
        if name == "tensorwire":
            assert scripts.run(*words, python=program, cwd=tmp_path, env=ours)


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
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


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
