"""Times tensorwire beside Ray Compiled Graph and other peers, and prints Markdown tables."""

import argparse
import os
import platform
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import ray

from . import local_ray, rows
from .harness import Effort

#: The module of each workload. It is imported only when it runs, as some are slow to import.
WORKLOADS = {
    **dict.fromkeys(("small", "tails", "pipelined", "lifecycle", "crowds"), "messages"),
    **dict.fromkeys(("tensors", "shared"), "tensors"),
    **dict.fromkeys(("channels", "monarch"), "peers"),
    "scaling": "scaling",
    **dict.fromkeys(("idle", "requests", "compiling", "memory", "failures"), "workloads"),
    **dict.fromkeys(("unordered", "streams", "loops", "turns", "awaited"), "dataflow"),
    **dict.fromkeys(("replicas", "batches", "uneven"), "serving"),
    "environments": "environments",
    "collectives": "collectives",
    "gradients": "gradients",
    "tokens": "tokens",
    "demo": "language_model",
    **dict.fromkeys(("weights", "remote_weights"), "weights"),
    "hosts": "hosts",
    "remote_loop": "dataflow",
}
#: A run with shorter trials only shows that the workloads work, so it must not replace figures.
SHORTEST_SAVED_TRIAL = 0.25


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    add("--rounds", type=int, default=3, help="trials for each engine (3)")
    add("--seconds", type=float, default=1.0, help="length of a trial (1)")
    usual = f"build/{rows.RESULTS.name}, for trials of at least {SHORTEST_SAVED_TRIAL} s"
    add("--results", type=Path, help=f"a JSON file to merge the rows into ({usual})")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1 or not 0 < arguments.seconds < float("inf"):
        parser.error("--rounds and --seconds must be positive")
    if arguments.seconds >= SHORTEST_SAVED_TRIAL:
        arguments.results = arguments.results or rows.RESULTS
    try:
        if arguments.results:
            rows.load(arguments.results)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main() -> None:
    arguments = parse_arguments()
    effort = Effort(arguments.rounds, arguments.seconds)
    local_ray.start(log_to_driver=False)
    cores = len(os.sched_getaffinity(0))
    machine = f"Ray {ray.__version__}, Python {platform.python_version()}, {cores} cores"
    print(machine)
    columns, took = None, []
    for name in arguments.names or WORKLOADS:
        start = time.monotonic()
        for row in getattr(import_module(f".{WORKLOADS[name]}", __package__), name)(effort):
            if columns != row.COLUMNS:
                print(rows.heading(columns := row.COLUMNS))
            print(rows.line(row.cells), flush=True)
            if arguments.results:
                taken = time.strftime("%Y-%m-%d %H:%M")
                rows.save(arguments.results, row, machine=machine, taken=taken, **asdict(effort))
        took.append(f"{name} {time.monotonic() - start:.0f} s")
    print(f"\nTook: {', '.join(took)}")
    print(f"Saved in {arguments.results}" if arguments.results else "Too short a run to save.")


if __name__ == "__main__":
    main()
