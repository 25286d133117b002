"""Serves requests under random faults. It fails on a wrong or lost result, and on any growth."""

import argparse
import faulthandler
import random
import sys

from tests.support.long_runs import own_ray

from . import growth
from .run import run

HANG_SECONDS = 300


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long it runs (30)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rate", type=float, default=30, help="requests a second (30)")
    parser.add_argument("--gap", type=float, default=2, help="mean seconds between faults (2)")
    arguments = parser.parse_args()
    if min(arguments.minutes, arguments.rate, arguments.gap) <= 0:
        parser.error("--minutes, --rate and --gap must be above 0")
    options = " ".join(f"--{name} {value}" for name, value in vars(arguments).items())
    print(f'To repeat this run: make soak ARGS="{options}"', flush=True)

    seconds = 60 * arguments.minutes
    faulthandler.enable()
    faulthandler.dump_traceback_later(1.5 * seconds + HANG_SECONDS, exit=True)
    with own_ray("tests.soak.run", node_count=1):
        counts, windows = run(arguments.seed, seconds, arguments.rate, arguments.gap)
    for name, count in counts.most_common():
        print(f"{count:9} {name.replace('_', ' ')}")
    print(growth.table(windows))
    if grown := growth.grown(windows):
        sys.exit("These grew: " + ", ".join(f"{kind} of {owner}" for owner, kind in grown))
    print(f"{counts['requests']} requests: none wrong or lost, and nothing grew")


if __name__ == "__main__":
    main()
