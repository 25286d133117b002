"""Numbers and tables for people."""

import unicodedata
from collections.abc import Collection, Sequence


def printable(line: str) -> str:
    """A user's label must not add lines or steer a terminal."""
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def width(text: str) -> int:
    """In a terminal's columns."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in spacing)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{_three_digits(seconds * 1e6)} µs"


def size(count: int) -> str:
    for unit, scale in (("TB", 2**40), ("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if count >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count} B"


def executions(numbers: Sequence[int], most: int = 8) -> str:
    more = f" and {len(numbers) - most:,} more" if len(numbers) > most else ""
    return f"execution{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers[:most]))}{more}"


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def table(rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> list[str]:
    """The first row is the heading. `numeric` columns are aligned on the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - width(cell))
        return padding + cell if column in numeric else cell + padding

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]


class Report:
    """Shows as its text at a prompt and in a notebook too."""

    def __repr__(self) -> str:
        return str(self)
