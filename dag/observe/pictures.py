"""Gets a sketch to its viewer: a file through Graphviz, the terminal, or a notebook."""

import importlib
import logging
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from ..nodes.base import as_node
from .dot import to_dot
from .node_sketch import sketch_nodes
from .sketch import Sketch
from .text_drawing import to_text

FileName: TypeAlias = str | os.PathLike[str]

_EXTENSIONS = ("png", "svg", "pdf", "jpg", "jpeg", "dot", "gv", "txt")
#: A notebook draws unasked, so it must not wait long for Graphviz, whose time grows steeply.
_NOTEBOOK_SECONDS = 5.0
_NOTEBOOK_BOXES_AND_ARROWS = 1000
_NOTEBOOK_LINES = 200

_logger = logging.getLogger(__name__)


def visualize(sketch: Sketch, filename: FileName, format: str, view: bool) -> str:
    if not isinstance(format, str) or not format.strip("."):
        raise ValueError(f"format must be a name such as 'svg', 'png' or 'ascii', not {format!r}")
    format = format.lower().removeprefix(".")
    if format in ("ascii", "text"):
        drawing = to_text(sketch)
        if view:
            print(drawing)
        return drawing
    path = _path_of(filename)
    if format == "png" and _extension(path) in _EXTENSIONS:  # the default gives way to the name
        format = _extension(path)
    if _extension(path) != format:
        path = path.with_name(f"{path.name}.{format}")
    _write(path, _render(sketch, format))
    if view:
        _open_viewer(path)
    return to_dot(sketch)


def plot(dag: Any, to_file: FileName | None = None) -> Any:
    """Draw the graph that ends at the node `dag`, without compiling it or starting anything.

    The extension of `to_file` is the format: png if it has none, and txt for the text drawing.
    With IPython installed, a PNG, JPEG or SVG is also returned for a notebook to show. With
    neither IPython nor a file, the text drawing is printed.
    """
    node = as_node(dag)
    if node is None:
        raise TypeError(
            f"plot takes a graph's output node, not {dag!r}; a compiled graph has .visualize()"
        )
    sketch = sketch_nodes(node)
    path = None if to_file is None else _path_of(to_file)
    format = (path and _extension(path)) or "png"
    display = None
    with suppress(ImportError):
        display = importlib.import_module("IPython.display")
    if path is None and display is None:
        print(to_text(sketch))
        return None
    picture = _render(sketch, format)
    if path is not None:
        _write(path, picture)
    if display is None or format not in ("png", "jpg", "jpeg", "svg"):
        return None
    return display.SVG(data=picture) if format == "svg" else display.Image(data=picture)


def mime_bundle(
    title: str,
    make_sketch: Callable[[], Sketch],
    include: Collection[str] | None,
    exclude: Collection[str] | None,
) -> dict[str, str]:
    """For `_repr_mimebundle_`. Whatever cannot be drawn is left out."""

    def is_wanted(kind: str) -> bool:
        return (not include or kind in include) and kind not in (exclude or ())

    bundle = {"text/plain": title}
    try:
        sketch = make_sketch()
        lines = to_text(sketch).split("\n")
        if hidden := len(lines[_NOTEBOOK_LINES:]):
            lines[_NOTEBOOK_LINES:] = [f"... and {hidden:,} more lines"]
        bundle["text/plain"] = "\n".join([title, *lines])
        is_small = len(sketch.boxes) + len(sketch.arrows) <= _NOTEBOOK_BOXES_AND_ARROWS
        if is_small and is_wanted("image/svg+xml"):
            bundle["image/svg+xml"] = _render(sketch, "svg", _NOTEBOOK_SECONDS).decode()
    except Exception:
        _logger.debug("could not draw %s", title, exc_info=True)
    return {kind: data for kind, data in bundle.items() if is_wanted(kind)}


def _path_of(filename: FileName) -> Path:
    name = os.fsdecode(filename)
    if os.path.basename(name) in ("", ".", ".."):
        raise ValueError(f"a drawing needs the name of a file, not {name!r}")
    return Path(name)


def _extension(path: Path) -> str:
    return path.suffix[1:].lower()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _render(sketch: Sketch, format: str, timeout: float | None = None) -> bytes:
    if format in ("txt", "text", "ascii"):
        return f"{to_text(sketch)}\n".encode()
    source = to_dot(sketch).encode()
    if format in ("dot", "gv"):
        return source
    program = shutil.which("dot")
    if program is None:
        raise ImportError(
            f"drawing {format} needs Graphviz's `dot` program, which is not on the PATH. Install "
            "it with `apt install graphviz` or `conda install graphviz`; pip's package lacks it. "
            "The text drawing needs nothing: graph.visualize(format='ascii'), or "
            "plot(node, 'graph.txt')"
        )
    done = subprocess.run(
        [program, f"-T{format}"], input=source, capture_output=True, timeout=timeout
    )
    complaint = done.stderr.decode(errors="replace").strip()
    if done.returncode and "not recognized" in complaint:
        raise ValueError(f"format must be 'txt' or one of Graphviz's, not {format!r}. {complaint}")
    if done.returncode or not done.stdout:
        raise RuntimeError(
            f"Graphviz's `dot` failed with status {done.returncode}: {complaint or 'no message'}. "
            "The text drawing does not need it: graph.visualize(format='ascii')"
        )
    return done.stdout


def _open_viewer(path: Path) -> None:
    import webbrowser  # it is slow to import, and hands a file to the desktop's own viewer

    if not webbrowser.open(path.resolve().as_uri()):
        warnings.warn(f"wrote {path}, but found no viewer to open it with", stacklevel=4)
