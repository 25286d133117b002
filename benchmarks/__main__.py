"""Times tensorwire beside Ray Compiled Graph and Gloo, and prints Markdown tables."""

import argparse
import os
import platform

import ray

from . import local_ray
from .collectives import collectives
from .harness import Effort
from .hosts import hosts
from .workloads import WORKLOADS as GRAPH_WORKLOADS

WORKLOADS = {**GRAPH_WORKLOADS, "hosts": hosts, "collectives": collectives}
#: What a workload is compared with, where that is not Ray. Each rival gets a table.
RIVALS = {"collectives": "Gloo"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine (3)")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a turn (1)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be positive")

    local_ray.start(log_to_driver=False)
    cores = len(os.sched_getaffinity(0))
    print(f"Ray {ray.__version__}, Python {platform.python_version()}, {cores} cores")
    rival = None
    for name in arguments.names or WORKLOADS:
        if rival != (rival := RIVALS.get(name, "Ray")):
            print(f"\n| {'workload':44} | {rival:>10} | {'tensorwire':>10} | ratio |")
            print(f"|{'-' * 46}|{'-' * 11}:|{'-' * 11}:|------:|")
        for row in WORKLOADS[name](Effort(arguments.rounds, arguments.seconds)):
            ratio = "" if row.ratio is None else f"{row.ratio:.{1 + (row.ratio < 1)}f}x"
            print(f"| {row.name:44} | {row.rays:>10} | {row.ours:>10} | {ratio:>5} |", flush=True)


if __name__ == "__main__":
    main()
