"""Times tensorwire beside Ray Compiled Graph, and prints a Markdown table."""

import argparse
import os
import platform

import ray

from . import local_ray
from .harness import Effort
from .workloads import WORKLOADS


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
    print(f"Ray {ray.__version__}, Python {platform.python_version()}, {cores} cores\n")
    print(f"| {'workload':44} | {'Ray':>10} | {'tensorwire':>10} | ratio |")
    print(f"|{'-' * 46}|{'-' * 11}:|{'-' * 11}:|------:|")
    for name in arguments.names or WORKLOADS:
        for row in WORKLOADS[name](Effort(arguments.rounds, arguments.seconds)):
            ratio = "" if row.ratio is None else f"{row.ratio:.1f}x"
            print(f"| {row.name:44} | {row.rays:>10} | {row.ours:>10} | {ratio:>5} |", flush=True)


if __name__ == "__main__":
    main()
