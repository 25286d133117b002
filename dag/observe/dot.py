"""A sketch in Graphviz's DOT language."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .sketch import LOCAL, NEXT_TURN, Actor, Arrow, Box, Kind, Sketch, shown

_INK = "#1f2937"
_GREY = "#6b7280"
_FONT = 'fontname="Helvetica,Arial,sans-serif"'
_SHAPES = {
    Kind.INPUT: 'shape=oval, style=filled, fillcolor="#dcfce7", color="#15803d", margin=0.02',
    Kind.STEP: 'shape=box, style="rounded,filled", fillcolor=white, color="#475569"',
    Kind.COLLECTIVE: 'shape=octagon, style=filled, fillcolor="#f3e8ff", color="#7e22ce", margin=0',
    Kind.CONSTRUCT: 'shape=hexagon, style=filled, fillcolor="#e0f2fe", color="#0369a1", margin=0',
    Kind.OUTPUT: 'peripheries=2, style=filled, fillcolor="#fef3c7", color="#b45309", margin=0.02',
}


class _Pen(NamedTuple):
    colour: str
    attributes: str
    is_double: bool = False
    #: The commonest are explained once, under the picture, and the others on each arrow.
    legend: str = ""


_PENS = {
    "": _Pen(_INK, "penwidth=1.2"),
    LOCAL: _Pen(_GREY, "penwidth=0.8, arrowhead=vee", legend="thin: same actor"),
    "shared memory": _Pen("#1d4ed8", "penwidth=1.8", legend="bold: shared memory"),
    "TCP": _Pen("#c2410c", "penwidth=1.8, style=dashed"),
    "CUDA IPC": _Pen("#0f766e", "penwidth=2.6, arrowhead=diamond"),
    "NCCL": _Pen("#15803d", "penwidth=1.1", is_double=True),
    "Gloo": _Pen("#be185d", "penwidth=1.1, style=dashed", is_double=True),
}
_OTHER_COMMUNICATOR = _Pen("#7e22ce", "penwidth=1.1, arrowhead=empty", is_double=True)
_AFTER = _Pen(_GREY, "penwidth=1.4, style=dotted, arrowhead=empty")


def to_dot(sketch: Sketch) -> str:
    lines = [
        "digraph tensorwire {",
        f'graph [{_FONT}, fontsize=11, fontcolor="{_INK}", bgcolor=white, pad=0.2, nodesep=0.25, '
        "ranksep=0.4, newrank=true, rankdir=LR]",  # from above, arrows would cross the titles
        f'node [{_FONT}, fontsize=12, fontcolor="{_INK}", height=0.36, margin="0.14,0.04"]',
        f"edge [{_FONT}, fontsize=9, arrowsize=0.7]",
    ]
    steps: dict[Actor, list[int]] = defaultdict(list)
    for index, box in enumerate(sketch.boxes):
        if box.actor is None:
            lines.append(_node(index, box))
        else:
            steps[box.actor].append(index)
    lines += _clusters(sketch, steps)
    lines += [_edge(sketch, arrow) for arrow in sketch.arrows]
    # These keep an actor's steps in a row, in the order in which it runs them.
    joined = {(arrow.source, arrow.target) for arrow in sketch.arrows}
    lines += [
        f"n{first} -> n{second} [style=invis, weight=20]"
        for indexes in steps.values()
        for first, second in pairwise(indexes)
        if (first, second) not in joined
    ]
    lines.append(f"label={_quoted('', _legend(sketch))}")  # last, or the clusters would inherit it
    return "\n  ".join(lines) + "\n}\n"


def _clusters(sketch: Sketch, steps: dict[Actor, list[int]]) -> Iterator[str]:
    hosts: dict[str, list[Actor]] = defaultdict(list)
    for actor in steps:
        hosts[actor.host].append(actor)
    for number, (host, actors) in enumerate(hosts.items()):
        if host:
            yield f"subgraph cluster_host{number} {{"
            yield f'graph [label={_quoted(host)}, labeljust=l, style=rounded, color="#94a3b8"]'
        for actor in actors:
            yield f"subgraph cluster_actor{actor.number} {{"
            yield (
                f'  graph [label={_quoted(actor.name)}, labeljust=l, style="rounded,filled", '
                'fillcolor="#f1f5f9", color="#cbd5e1"]'
            )
            yield from (f"  {_node(index, sketch.boxes[index])}" for index in steps[actor])
            yield "}"
        if host:
            yield "}"


def _node(index: int, box: Box) -> str:
    label, group = box.label, ""
    if box.actor is not None:
        label = label.removeprefix(f"{box.actor.class_name}.")
        group = f", group=actor{box.actor.number}"
    lines = [label, *filter(None, (box.communicator, box.note))]
    return f"n{index} [label={_quoted(*lines)}, {_SHAPES[box.kind]}{group}]"


def _pen(arrow: Arrow) -> _Pen:
    return _AFTER if arrow.is_after else _PENS.get(arrow.transport, _OTHER_COMMUNICATOR)


def _edge(sketch: Sketch, arrow: Arrow) -> str:
    pen, ends = _pen(arrow), (sketch.boxes[arrow.source], sketch.boxes[arrow.target])
    is_on_a_box = arrow.transport in (end.communicator for end in ends)
    is_named = arrow.details or not (is_on_a_box or _PENS.get(arrow.transport, pen).legend)
    words = ["after" if arrow.is_after else arrow.part, arrow.role]
    words += [arrow.transport] if is_named else []
    lines = [line for line in (*words, *arrow.details) if line]
    colour = f"{pen.colour}:invis:{pen.colour}" if pen.is_double else pen.colour
    label = f', label={_quoted(*lines)}, fontcolor="{pen.colour}"' if lines else ""
    label += ", constraint=false" * (arrow.role == NEXT_TURN)  # it does not order the boxes
    return f'n{arrow.source} -> n{arrow.target} [color="{colour}", {pen.attributes}{label}]'


def _legend(sketch: Sketch) -> str:
    notes = sorted({_pen(arrow).legend for arrow in sketch.arrows} - {""})
    if sketch.driver_host:
        notes.append(f"driver on {sketch.driver_host}")
    return "  |  ".join(notes)


def _quoted(*lines: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in a plain string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(shown(line).translate(escapes) for line in lines) + '"'
