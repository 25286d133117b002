"""Draws the README's two pictures: the demo's graph, and a timeline of it generating text.

The graph needs Graphviz.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import pipeline_generate as demo  # before ray
import ray
import traffic

from tensorwire.dag import draw_timeline

REQUESTS, NEW_TOKENS = 6, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    images = Path(__file__).resolve().parents[1] / "docs" / "images"
    parser.add_argument("--to", type=Path, default=images, help="a folder (default: docs/images)")
    folder = parser.parse_args().to

    tokenizer = demo.Tokenizer(demo.MODEL)
    prompts = [tokenizer.encode(prompt, NEW_TOKENS) for prompt in traffic.PROMPTS[:REQUESTS]]
    requests = traffic.at_random(prompts, NEW_TOKENS)
    demo.load(demo.MODEL)  # first, so that only one process downloads
    demo.local_ray.start(log_to_driver=False)
    first, second = (ray.remote(demo.Stage).remote(demo.MODEL, rank, 2) for rank in (0, 1))

    tokens = demo.bind_loop(first.forward, second.sample)
    with tokens.compile() as graph, tempfile.TemporaryDirectory() as scratch:
        graph.visualize(folder / "demo_graph.svg")
        traffic.replay(requests, partial(demo.generate, graph))  # warms up
        trace = Path(scratch, "trace.json")
        with graph.profile(trace):
            traffic.replay(requests, partial(demo.generate, graph))
        draw_timeline(trace, folder / "demo_timeline.svg")
    print(f"Drew demo_graph.svg and demo_timeline.svg in {folder}")


if __name__ == "__main__":
    main()
