"""The rows that workloads yield, their Markdown, and the file that keeps them between runs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

RESULTS = Path(__file__).resolve().parents[1] / "build" / "benchmarks.json"
_WIDTHS = (-52, 16, 10, 10, 6)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:.1f} µs"


@dataclass(frozen=True)
class Row:
    """`ratio` is above 1 when tensorwire is better than `rival`."""

    COLUMNS: ClassVar = ("workload", "beside", "theirs", "tensorwire", "ratio")

    name: str
    theirs: str
    ours: str
    ratio: float | None = None
    rival: str = "Ray"

    @classmethod
    def of_times(cls, name: str, theirs: float, ours: float, rival: str = "Ray") -> "Row":
        return cls(name, duration(theirs), duration(ours), theirs / ours, rival)

    @classmethod
    def of_rates(cls, name: str, theirs: float, ours: float, rival: str = "Ray") -> "Row":
        shown = (f"{rate:,.{int(rate < 100)}f}" for rate in (theirs, ours))
        return cls(name, *shown, ours / theirs, rival)

    @property
    def key(self) -> str:
        return f"{self.name} / {self.rival}"

    @property
    def cells(self) -> tuple[str, ...]:
        ratio = "" if self.ratio is None else f"{self.ratio:.{1 + (self.ratio < 2)}f}x"
        return self.name, self.rival, self.theirs, self.ours, ratio


@dataclass(frozen=True)
class Growth:
    """One cost at a size `n`, and at ten times that size."""

    COLUMNS: ClassVar = ("growth", "n", "at n", "at 10n", "factor")

    name: str
    n: int
    small: str
    large: str
    factor: float

    @property
    def key(self) -> str:
        return self.name

    @property
    def cells(self) -> tuple[str, ...]:
        return self.name, f"{self.n:,}", self.small, self.large, f"{self.factor:.1f}x"


def line(cells: tuple[str, ...]) -> str:
    padded = (c.rjust(w) if w > 0 else c.ljust(-w) for c, w in zip(cells, _WIDTHS, strict=True))
    return f"| {' | '.join(padded)} |"


def heading(columns: tuple[str, ...]) -> str:
    rules = ("-" * (abs(width) + 1) + (":" if width > 0 else "-") for width in _WIDTHS)
    return f"\n{line(columns)}\n|{'|'.join(rules)}|"


def load(path: Path) -> dict[str, dict[str, Any]]:
    """Rows by key. Raises ValueError for a file that `save` did not write."""
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(saved, dict) or not all(
        isinstance(row, dict) and "machine" in row for row in saved.values()
    ):
        raise ValueError(f"{path} does not hold benchmark results")
    return saved


def save(path: Path, row: Row | Growth, **circumstances: Any) -> None:
    """Replaces the row's earlier figures, and keeps all other rows."""
    saved = {**load(path), row.key: {**asdict(row), **circumstances}}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(saved, indent=1) + "\n")
    draft.replace(path)
