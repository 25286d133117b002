"""Runs random graphs under random faults. It stops at the first wrong result, hang or leak."""

import argparse
import os
import random
import sys
import time

from .shards import run_shards


def main():
    jobs = min(2 * len(os.sched_getaffinity(0)), 8)  # a shard often waits, for a pause or a restart
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="how many trials (500)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", type=int, default=0, help="the first trial's number, to replay")
    parser.add_argument("--only", default="", help="only the faults with this in their names")
    parser.add_argument("--jobs", type=int, default=jobs, help=f"shards side by side ({jobs})")
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.jobs) < 1:
        parser.error("--faults and --jobs must be at least 1")

    start, numbers = time.monotonic(), range(arguments.first, arguments.first + arguments.faults)
    counts, failures = run_shards(arguments.seed, numbers, arguments.only, arguments.jobs)
    if failures:
        sys.exit("\n".join(failures))
    for name, count in counts.most_common():
        print(f"{count:7} {name.replace('_', ' ')}")
    print(
        f"{arguments.faults} faults in {time.monotonic() - start:.0f} s: none wrong, hung or leaked"
    )


if __name__ == "__main__":
    main()
