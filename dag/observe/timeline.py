"""Draws a trace that `graph.profile` wrote as an SVG picture. It needs nothing installed."""

import gzip
import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from .. import text

_COLOURS = {
    "computing": "#2563eb",
    "reading": "#10b981",
    "writing": "#f59e0b",
    "waiting": "#e5e7eb",
}
_INK, _GREY, _RULE = "#1f2937", "#6b7280", "#d1d5db"

# In pixels.
_WIDTH, _MARGIN, _LEFT, _PLOT = 900, 14, 166, 708
_TOP, _BAR, _PITCH = 42, 28, 48
_LETTER = 6.4
#: Narrower spans are summed by column. With the next two, this bounds the picture's size.
_NARROW = 3
_MOST_LANES = 32
_MOST_ARROWS = 150


class _Span(NamedTuple):
    """Times are in microseconds, as in the trace."""

    start: float
    end: float
    category: str
    name: str
    execution: int | None


class _Point(NamedTuple):
    lane: int
    time: float


@dataclass
class _Lane:
    name: str
    place: str
    #: Among the lanes of its process.
    rank: int
    spans: list[_Span] = field(default_factory=list)


class _Window(NamedTuple):
    start: float
    end: float

    def x(self, time: float) -> float:
        """From the left of the plot. What lies outside is at its edge."""
        return _PLOT * min(max((time - self.start) / (self.end - self.start), 0), 1)


def draw_timeline(
    trace: str | os.PathLike[str],
    to_file: str | os.PathLike[str],
    start: float | None = None,
    seconds: float | None = None,
) -> None:
    """Draw the file that `graph.profile` wrote as an SVG, with a lane for each actor.

    It shows `seconds` from `start`, which counts from the beginning of the profile. By default it
    shows all that was recorded.
    """
    for name, value in (("start", start), ("seconds", seconds)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real)):
            raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if start is not None and not 0 <= start < math.inf:
        raise ValueError(f"start must be a finite number of seconds, 0 or more, not {start!r}")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be finite and above 0, not {seconds!r}")
    target = Path(os.fsdecode(to_file))
    if target.suffix.lower() != ".svg":
        raise ValueError(f"a timeline is drawn as SVG, so to_file must end in .svg: {to_file!r}")
    lanes, arrows = _load(trace)
    picture = "\n".join(_picture(lanes, arrows, _window(lanes, start, seconds)))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(f"{picture}\n", encoding="utf-8")


def _load(trace: str | os.PathLike[str]) -> tuple[list[_Lane], list[tuple[_Point, _Point]]]:
    if not isinstance(trace, (str, bytes, os.PathLike)):
        kind = type(trace).__name__
        raise TypeError(f"trace must be the path that graph.profile() was given, not a {kind}")
    name = os.fsdecode(trace)
    content = Path(name).read_bytes()
    if not content:
        raise ValueError(f"{name} is empty; graph.profile() writes it when its block ends")
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        lanes, arrows = _parse(json.loads(content)["traceEvents"])
    except (ValueError, TypeError, KeyError, EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{name} is not a trace from graph.profile(): {error!r}") from None
    if not any(lane.spans for lane in lanes):
        raise ValueError(f"{name} has no spans; execute the graph inside its profile() block")
    return lanes, arrows


def _parse(events: Sequence[Any]) -> tuple[list[_Lane], list[tuple[_Point, _Point]]]:
    processes: dict[int, str] = {}
    threads: dict[int, dict[int, str]] = defaultdict(dict)
    for event in events:
        if event["ph"] == "M" and event["name"] == "process_name":
            processes[event["pid"]] = str(event["args"]["name"])
        elif event["ph"] == "M" and event["name"] == "thread_name":
            threads[event["pid"]][event["tid"]] = str(event["args"]["name"])
    lanes: list[_Lane] = []
    numbers = {}
    for pid, title in sorted(processes.items()):
        name, _, place = title.rpartition(" (pid ")
        for rank, (tid, thread) in enumerate(threads[pid].items()):
            numbers[pid, tid] = len(lanes)
            note = thread if len(threads[pid]) > 1 else f"pid {place.removesuffix(')')}"
            lanes.append(_Lane(name, note, rank) if name else _Lane(title, thread, rank))
    ends: dict[str, dict[int, _Point]] = {"s": {}, "f": {}}
    for event in events:
        if event["ph"] == "X" and event["cat"] in _COLOURS:
            begin, length = _finite(event["ts"]), _finite(event["dur"])
            execution = event.get("args", {}).get("execution")
            span = _Span(begin, begin + length, event["cat"], str(event["name"]), execution)
            lanes[numbers[event["pid"], event["tid"]]].spans.append(span)
        elif event["ph"] in ends:
            point = _Point(numbers[event["pid"], event["tid"]], _finite(event["ts"]))
            ends[event["ph"]][event["id"]] = point
    return lanes, [(tail, ends["f"][key]) for key, tail in ends["s"].items() if key in ends["f"]]


def _finite(time: float) -> float:
    if not math.isfinite(time):
        raise ValueError(f"it has the time {time}")
    return time


def _window(lanes: Sequence[_Lane], start: float | None, seconds: float | None) -> _Window:
    first = min(span.start for lane in lanes for span in lane.spans)
    last = max(span.end for lane in lanes for span in lane.spans)
    if first < last / 20:  # a short lead-in is worth an axis that starts at 0
        first = 0.0
    begin = first if start is None else float(start) * 1e6
    if begin >= last:
        raise ValueError(f"start is {begin / 1e6:g} s, but the trace ends at {last / 1e6:g} s")
    end = last if seconds is None else min(begin + float(seconds) * 1e6, last)
    return _Window(begin, max(end, begin + 0.01))


def _picture(
    lanes: Sequence[_Lane], arrows: Sequence[tuple[_Point, _Point]], window: _Window
) -> Iterator[str]:
    notes = []
    if hidden := len(lanes[_MOST_LANES:]):
        notes.append(f"lanes left out: {hidden:,}")
    # One actor's async steps must not crowd out the other actors.
    kept = sorted(sorted(range(len(lanes)), key=lambda lane: lanes[lane].rank)[:_MOST_LANES])
    lanes, row_of = [lanes[lane] for lane in kept], {lane: row for row, lane in enumerate(kept)}
    arrows = [
        (tail._replace(lane=row_of[tail.lane]), head._replace(lane=row_of[head.lane]))
        for tail, head in arrows
        if tail.lane in row_of and head.lane in row_of
        if all(window.start <= end.time <= window.end for end in (tail, head))
    ]
    if len(arrows) > _MOST_ARROWS:
        notes.append(f"{len(arrows):,} arrows are left out: draw fewer seconds to see them")
        arrows = []
    bottom = _TOP + _PITCH * len(lanes) - (_PITCH - _BAR) // 2
    height = bottom + 28 + 18 * len(notes)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica,Arial,sans-serif" '
        f'font-size="11" fill="{_INK}">'
    )
    yield (
        '<marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" '
        f'orient="auto"><path d="M0 0L6 3L0 6z" fill="{_INK}"/></marker>'
    )
    # Its own background, so that it reads on a dark page too.
    yield f'<rect width="{_WIDTH}" height="{height}" fill="white"/>'
    yield from _legend()
    yield from _axis(window, bottom)
    for number, lane in enumerate(lanes):
        yield from _lane(lane, _TOP + _PITCH * number, window)
    for tail, head in arrows:
        yield _arrow(tail, head, window)
    for number, note in enumerate(notes):
        yield _text(_LEFT, bottom + 36 + 18 * number, note, f'class="note" fill="{_GREY}"')
    yield "</svg>"


def _legend() -> Iterator[str]:
    yield '<g class="legend">'
    x = _LEFT
    for category, colour in _COLOURS.items():
        yield f'<rect x="{x}" y="12" width="12" height="12" fill="{colour}"/>'
        yield _text(x + 17, 22, category)
        x += 36 + 6 * len(category)
    yield f'<path d="M{x} 18h22" stroke="{_INK}" marker-end="url(#head)"/>'
    yield _text(x + 28, 22, "a value on an edge")
    yield _text(_LEFT + _PLOT, 22, "numbers are executions", f'text-anchor="end" fill="{_GREY}"')
    yield "</g>"


def _axis(window: _Window, bottom: int) -> Iterator[str]:
    rough = (window.end - window.start) / 8
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    units = ("s", 1e6), ("ms", 1e3), ("µs", 1.0)
    unit, size = next((one for one in units if window.end >= 2 * one[1]), units[-1])
    digits = max(math.ceil(-math.log10(step / size) - 1e-9), 0)
    yield '<g class="axis">'
    for count in range(math.ceil(window.start / step), math.floor(window.end / step) + 1):
        x = _LEFT + window.x(count * step)
        yield f'<path d="M{x:.1f} {_TOP - 6}V{bottom}" stroke="{_RULE}"/>'
        label = f"{count * step / size:,.{digits}f} {unit}"
        yield _text(x, bottom + 15, label, f'text-anchor="middle" fill="{_GREY}"')
    yield "</g>"


def _lane(lane: _Lane, top: int, window: _Window) -> Iterator[str]:
    yield '<g class="lane">'
    yield _text(_MARGIN, top + 12, _shortened(lane.name, 19), 'font-size="12" font-weight="bold"')
    yield _text(_MARGIN, top + 25, _shortened(lane.place, 28), f'font-size="10" fill="{_GREY}"')
    columns: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(_COLOURS, 0.0))
    for span in lane.spans:
        left, right = window.x(span.start), window.x(span.end)
        if right - left >= _NARROW:
            yield from _bar(span, _LEFT + left, right - left, top)
        elif right > left:
            for column in range(int(left), math.ceil(right)):
                columns[column][span.category] += min(right, column + 1) - max(left, column)
    yield from _columns(columns, top)
    yield "</g>"


def _bar(span: _Span, x: float, width: float, top: int) -> Iterator[str]:
    number = "" if span.execution is None else str(span.execution)
    about = f"{_shortened(span.name, 60)}, {text.duration((span.end - span.start) / 1e6)}"
    yield (
        f'<rect class="{span.category}" x="{x:.1f}" y="{top}" width="{width:.1f}" height="{_BAR}" '
        f'fill="{_COLOURS[span.category]}" stroke="white" stroke-width="0.5">'
        f"<title>{escape(about)}</title></rect>"
    )
    if span.category == "waiting":
        return
    labels = f"{span.name} {number}", f"{span.name.rpartition('.')[2]} {number}", number
    for label in map(text.printable, labels):
        if label and text.width(label) * _LETTER + 4 <= width:
            colour = "white" if span.category == "computing" else _INK
            style = f'text-anchor="middle" fill="{colour}"'
            yield _text(x + width / 2, top + _BAR / 2 + 4, label.strip(), style)
            return


def _columns(columns: dict[int, dict[str, float]], top: int) -> Iterator[str]:
    """Each pixel's height is divided among the narrow spans in it, as its time was."""
    strokes: dict[str, list[str]] = defaultdict(list)
    for column, shares in sorted(columns.items()):
        total, below, y = sum(shares.values()), 0.0, top + _BAR
        for category, share in shares.items():
            below += share
            if (next_y := top + _BAR - round(_BAR * below / total)) < y:
                strokes[category].append(f"M{_LEFT + column}.5 {y}V{next_y}")
                y = next_y
    for category, path in strokes.items():
        yield f'<path class="{category}" d="{"".join(path)}" stroke="{_COLOURS[category]}"/>'


def _arrow(tail: _Point, head: _Point, window: _Window) -> str:
    """From the side of each bar that faces the other."""
    is_down = tail.lane < head.lane
    x0, y0 = _LEFT + window.x(tail.time), _TOP + _PITCH * tail.lane + _BAR * is_down
    x1, y1 = _LEFT + window.x(head.time), _TOP + _PITCH * head.lane + _BAR * (not is_down)
    # One that passes other lanes is bent and faint, or it would hide their arrows and labels.
    bend, opacity = (22, 0.35) if abs(tail.lane - head.lane) > 1 else (0, 0.6)
    path = f"M{x0:.1f} {y0}Q{(x0 + x1) / 2 - bend:.1f} {(y0 + y1) // 2} {x1:.1f} {y1}"
    return (
        f'<path class="arrow" d="{path}" fill="none" stroke="{_INK}" stroke-opacity="{opacity}" '
        'marker-end="url(#head)"/>'
    )


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:g}" {style}>{escape(text.printable(words))}</text>'


def _shortened(words: str, columns: int) -> str:
    """In the middle, since an actor's number is at the end of its name."""
    words = text.printable(words)
    if text.width(words) <= columns:
        return words
    head, tail = words[: min(columns, len(words) - 6)], words[-6:]
    while text.width(head + tail) >= columns:
        head = head[:-1]
    return f"{head}…{tail}"
