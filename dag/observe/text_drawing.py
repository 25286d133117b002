"""A sketch as text: a row for each box, and a lane down the margin for each value in flight."""

from collections import defaultdict
from collections.abc import Collection
from itertools import zip_longest

from .. import text
from .sketch import Arrow, Box, Kind, Sketch, shown

#: More could not be followed by eye, and would make the text grow as the square of the graph.
_MAX_LANES = 12
_MARKS = {
    Kind.INPUT: "o",
    Kind.STEP: "*",
    Kind.COLLECTIVE: "#",
    Kind.CONSTRUCT: "@",
    Kind.OUTPUT: "o",
}


def to_text(sketch: Sketch) -> str:
    arriving: dict[int, list[Arrow]] = defaultdict(list)
    last_reader: dict[int, int] = {}
    for arrow in sketch.arrows:
        arriving[arrow.target].append(arrow)
        last_reader[arrow.source] = max(arrow.target, last_reader.get(arrow.source, 0))
    lanes = _Lanes(last_reader)
    rows = [("", "", "step", "on", "takes")]
    for index, box in enumerate(sketch.boxes):
        arrows = arriving[index]
        margin = lanes.draw(index, _MARKS[box.kind], {arrow.source for arrow in arrows})
        first, *others = [_describe(sketch, arrow) for arrow in arrows] or [""]
        label = shown(box.label) + (box.note and f", {box.note}")
        rows.append((margin, str(index + 1), label, _place(sketch, box), first))
        rows += [(lanes.passing(), "", "", "", other) for other in others or [""]]
    lines = text.table(rows, numeric=(1,))
    if lanes.overflowed:
        lines.append(f"Only {_MAX_LANES} lines are drawn side by side; `takes` lists every edge.")
    return "\n".join(lines).rstrip()


def _place(sketch: Sketch, box: Box) -> str:
    if box.actor is None and box.kind in (Kind.COLLECTIVE, Kind.CONSTRUCT):
        return shown(box.communicator)
    name, host = (box.actor.name, box.actor.host) if box.actor else ("driver", sketch.driver_host)
    return shown(f"{name}, {host}" if host else name)


def _describe(sketch: Sketch, arrow: Arrow) -> str:
    source = f"{arrow.source + 1} {shown(sketch.boxes[arrow.source].label)}"
    words = [
        "after" if arrow.is_after else "",
        arrow.role and f"{arrow.role}:",
        source,
        shown(arrow.part),
    ]
    if arrow.transport:
        words.append(f"({', '.join(map(shown, (arrow.transport, *arrow.details)))})")
    return " ".join(filter(None, words))


class _Lanes:
    """A box's lane runs down from it to its last reader, and each reader taps it from the side."""

    def __init__(self, last_reader: dict[int, int]) -> None:
        self._last_reader = last_reader
        #: The box whose lane is in each column. The last is kept for boxes that get no lane.
        self._columns: list[int | None] = [None] * (_MAX_LANES + 1)
        self.overflowed = False

    def passing(self) -> str:
        return " ".join(" " if box is None else "|" for box in self._columns).rstrip()

    def draw(self, box: int, mark: str, sources: Collection[int]) -> str:
        columns = self._columns
        tapped = [column for column, source in enumerate(columns) if source in sources]
        finished = [c for c in tapped if self._last_reader.get(columns[c] or 0) == box]
        own = finished[0] if finished else columns.index(None)
        left, right = min([own, *tapped]), max([own, *tapped])
        across = " " * (2 * left) + "-" * (2 * (right - left) + 1)
        # A lane that is only crossed stays unbroken.
        cells = [
            down if down == "|" else side
            for down, side in zip_longest(self.passing(), across, fillvalue=" ")
        ]
        for column in tapped:
            cells[2 * column] = "+"
        for column in finished:
            cells[2 * column], columns[column] = "'", None
        cells[2 * own] = mark
        if self._last_reader.get(box, 0) > box:
            if own < _MAX_LANES:
                columns[own] = box
            else:
                self.overflowed = True
        return "".join(cells)
