"""Runs random graphs under random faults. It stops at the first wrong result, hang or leak."""

import argparse
import faulthandler
import os
import random
from pathlib import Path

from tests.support import nodes

from . import local_ray
from .run import run

HANG_SECONDS = 300


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="how many trials (500)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", type=int, default=0, help="the first trial's number, to replay")
    parser.add_argument("--only", default="", help="only the faults with this in their names")
    arguments = parser.parse_args()

    def log(line):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        print(f"seed {arguments.seed}, {line}", flush=True)

    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    if nodes.COUNT > 1:
        local_ray.start_nodes(nodes.COUNT, log_to_driver=False)
    else:
        local_ray.start(log_to_driver=False)
    numbers = range(arguments.first, arguments.first + arguments.faults)
    counts = run(arguments.seed, numbers, log, only=arguments.only)
    for name, count in counts.most_common():
        print(f"{count:7} {name.replace('_', ' ')}")
    print(f"{arguments.faults} faults: none wrong, hung or leaked")


if __name__ == "__main__":
    main()
