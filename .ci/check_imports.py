"""Checks that imports point one way and form no circle, and that Ray stays in its two folders.

Every import counts, those inside functions and under TYPE_CHECKING too. The exception is one under
TYPE_CHECKING that is marked `# public return type`, which users' editors and type checkers need.
"""

import ast
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import accumulate, pairwise
from pathlib import Path

#: Each may import only those before it.
LAYERS = ("channels", "dag", "arrays")
RAY_FOLDERS = ("channels/platform/", "dag/compat/")

#: The line and the dotted name of each import, by the file's path from the root.
Imports = dict[str, list[tuple[int, str]]]


def module_of(file: str) -> str:
    path = file.replace("dag/cli/", "cli/").removesuffix(".py").removesuffix("/__init__")
    return "tensorwire." + path.replace("/", ".")


def imports_of(file: str, root: Path) -> Iterator[tuple[int, str]]:
    package = module_of(Path(file).with_name("__init__.py").as_posix())
    source = (root / file).read_text()
    lines, nodes = source.splitlines(), list(ast.walk(ast.parse(source, file)))
    for node in nodes:
        is_typing = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for statement in node.body if is_typing else ():
            if lines[statement.lineno - 1].endswith("# public return type"):
                nodes.remove(statement)
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations(imports: Imports) -> Iterator[str]:
    for file, found in imports.items():
        layer = file.split("/")[0]
        for line, imported in found:
            top, second, *_ = (*imported.split("."), "")
            if top == "tensorwire" and second in LAYERS[LAYERS.index(layer) + 1 :]:
                yield f"{file}:{line}: {layer} must not import {second}"
            elif top == "ray" and not file.startswith(RAY_FOLDERS):
                yield f"{file}:{line}: Ray is imported only in {' and '.join(RAY_FOLDERS)}"


def dependencies(imports: Imports) -> dict[str, dict[str, int]]:
    """For each file, the files that it imports, with the line. Importing a module also runs the
    packages above it, except those that the importer is in: they have started already."""
    files = {module_of(file): file for file in imports}
    needs: dict[str, dict[str, int]] = {file: {} for file in imports}
    for file, found in imports.items():
        for line, imported in found:
            prefixes = accumulate(imported.split("."), "{}.{}".format)
            modules = [module for module in prefixes if module in files]
            for module in modules:
                if module == modules[-1] or not f"{module_of(file)}.".startswith(f"{module}."):
                    needs[file].setdefault(files[module], line)
        needs[file].pop(file, None)  # a package that imports its C module
    return needs


def circles(imports: Imports) -> Iterator[str]:
    needs = dependencies(imports)
    while True:
        try:
            TopologicalSorter(needs).prepare()
            return
        except CycleError as error:
            files = error.args[1][::-1]
        steps = [f"{a}:{needs[a][b]}" for a, b in pairwise(files)]
        yield f"import circle: {' -> '.join(steps)} -> {files[-1]}"
        del needs[files[-2]][files[-1]]


def problems(root: Path) -> list[str]:
    paths = (path for layer in LAYERS for path in sorted((root / layer).rglob("*.py")))
    files = (path.relative_to(root).as_posix() for path in paths)
    imports = {file: list(imports_of(file, root)) for file in files}
    return [*violations(imports), *circles(imports)]


if __name__ == "__main__":
    found = problems(Path(__file__).resolve().parent.parent)
    print("\n".join(found) or "Imports point one way, and form no circle.")
    sys.exit(bool(found))
