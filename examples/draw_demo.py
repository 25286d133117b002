"""Draws the README's two pictures: the demo's graph, and a timeline of it generating text.

The graph needs Graphviz.
"""

import argparse
import tempfile
from pathlib import Path

import pipeline_generate as demo  # before ray
import ray

from tensorwire.dag import draw_timeline

NEW_TOKENS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    images = Path(__file__).resolve().parents[1] / "docs" / "images"
    parser.add_argument("--to", type=Path, default=images, help="a folder (default: docs/images)")
    folder = parser.parse_args().to

    model = demo.parse_arguments([]).model
    _, prompts = demo.prepare(model, demo.PROMPTS, NEW_TOKENS)
    demo.Stage(model, 0, 1)  # first, so that only one process downloads
    job = demo.Job(prompts, NEW_TOKENS, stop_tokens=[])
    demo.local_ray.start(log_to_driver=False)
    first, second = (ray.remote(demo.Stage).remote(model, rank, 2) for rank in (0, 1))

    with demo.compile_loop(first, second, job) as graph, tempfile.TemporaryDirectory() as scratch:
        graph.visualize(folder / "demo_graph.svg")
        demo.generate(graph, job)  # warms up
        trace = Path(scratch, "trace.json")
        with graph.profile(trace):
            demo.generate(graph, job)
        draw_timeline(trace, folder / "demo_timeline.svg")
    print(f"Drew demo_graph.svg and demo_timeline.svg in {folder}")


if __name__ == "__main__":
    main()
