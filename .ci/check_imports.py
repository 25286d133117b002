"""Checks that imports point one way, and that Ray stays in the two folders that own it."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

#: Each may import only those before it.
LAYERS = ("channels", "dag", "arrays")
RAY_FOLDERS = ("channels/platform/", "dag/compat/")


def imports_of(path: Path, root: Path) -> Iterator[tuple[int, str]]:
    package = ".".join(["tensorwire", *path.relative_to(root).parent.parts])
    for node in ast.walk(ast.parse(path.read_text(), str(path))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations(root: Path) -> Iterator[str]:
    for height, layer in enumerate(LAYERS):
        for path in sorted((root / layer).rglob("*.py")):
            name = path.relative_to(root).as_posix()
            for line, imported in imports_of(path, root):
                top, second, *_ = (*imported.split("."), "")
                if top == "tensorwire" and second in LAYERS[height + 1 :]:
                    yield f"{name}:{line}: {layer} must not import {second}"
                elif top == "ray" and not name.startswith(RAY_FOLDERS):
                    yield f"{name}:{line}: Ray is imported only in {' and '.join(RAY_FOLDERS)}"


if __name__ == "__main__":
    found = list(violations(Path(__file__).resolve().parent.parent))
    print("\n".join(found) or "Imports point one way.")
    sys.exit(bool(found))
