"""Draws the README's chart from the rows that `python -m benchmarks` saved."""

import argparse
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from . import rows

#: Each bar's row, the workload that measures it, and its label.
BARS = (
    ("echo, 1 actor", "small", "Echo, 1 actor"),
    ("chain of 4", "small", "Chain of 4 actors"),
    ("fan-out to 4", "small", "Fan-out to 4 actors"),
    ("8 in flight through 2 actors", "pipelined", "8 in flight through 2 actors"),
    ("tensor, actor to actor, 4 KB", "tensors", "Tensor between actors, 4 KB"),
    ("tensor, actor to actor, 1 MB", "tensors", "Tensor between actors, 1 MB"),
    ("tensor, actor to actor, 64 MB", "tensors", "Tensor between actors, 64 MB"),
    ("compile, first result, teardown", "lifecycle", "Compile, first result, teardown"),
    (
        "distilgpt2, time per token outside the model",
        "tokens",
        "distilgpt2 token, outside the model",
    ),
)
PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "speed.svg"
#: The page shows through, so both have a contrast of at least 4 to 1 with white and near-black.
INK, BAR = "#737b85", "#2f7de1"
_TIMES = "\N{MULTIPLICATION SIGN}"


def chosen_rows(path: Path) -> list[dict[str, Any]]:
    saved = rows.load(path)
    missing = dict.fromkeys(workload for name, workload, _ in BARS if f"{name} / Ray" not in saved)
    if missing:
        raise ValueError(f"{path} lacks rows; run python -m benchmarks {' '.join(missing)}")
    chosen = [saved[f"{name} / Ray"] for name, _, _ in BARS]
    if len(machines := sorted({row["machine"] for row in chosen})) > 1:
        raise ValueError(f"{path} mixes rows from {' and from '.join(machines)}")
    return chosen


def draw(chosen: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8.8, 4.2))
    axes = figure.add_axes((0.32, 0.08, 0.45, 0.76))
    axes.set_axis_off()
    ratios = [row["ratio"] for row in chosen]
    axes.barh(range(len(ratios)), ratios, height=0.64, color=BAR)
    axes.set(xlim=(0, 1.14 * max(1, *ratios)), ylim=(len(ratios) - 0.5, -0.5))

    def write(x: float, y: float, text: str, **style: Any) -> None:
        place = axes.get_yaxis_transform()
        axes.text(x, y, text, transform=place, color=INK, ha="right", va="center", **style)

    write(1.22, -1, "Ray", weight="bold")
    write(1.48, -1, "tensorwire", weight="bold")
    for y, ((_, _, label), row) in enumerate(zip(BARS, chosen, strict=True)):
        write(-0.02, y, label)
        write(1.22, y, row["theirs"])
        write(1.48, y, row["ours"])
        ratio = f" {row['ratio']:.{int(row['ratio'] < 9.95)}f}{_TIMES}"
        axes.text(row["ratio"], y, ratio, color=BAR, va="center", weight="bold")
    title = "Times as fast as Ray Compiled Graph"
    figure.text(0.32, 0.92, title, color=INK, size=13, weight="bold")
    figure.text(0.32, 0.025, f"Medians. {chosen[0]['machine']}.", color=INK, size=9)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=rows.RESULTS, help="(build/benchmarks.json)")
    add("--to", type=Path, default=PICTURE, help="an .svg or .png file (docs/images/speed.svg)")
    arguments = parser.parse_args(argv)
    if arguments.to.suffix not in (".svg", ".png"):
        parser.error("--to must end in .svg or .png")
    try:
        figure = draw(chosen_rows(arguments.results))
    except ValueError as error:
        sys.exit(f"error: {error}")
    arguments.to.parent.mkdir(parents=True, exist_ok=True)
    # With no date and no random names, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tensorwire"}):
        figure.savefig(arguments.to, transparent=True, dpi=120, metadata={"Date": None})
    print(f"Drew {arguments.to}")


if __name__ == "__main__":
    main()
