"""The shards of the chaos run, with trials that do nothing."""

import os
from collections import Counter

from tests.support import children

from .shards import run_shards


def _count(seed, numbers, only):
    return Counter(numbers)


def _crash_at_seven(seed, numbers, only):
    return Counter(os._exit(1) if number == 7 else number for number in numbers)


def test_each_trial_runs_once():
    found = run_shards(0, range(3, 10), "", 3, _count, children.CONTEXT)
    assert found == (Counter(range(3, 10)), [])


def test_a_crash_stops_the_other_shards_and_says_how_to_replay_it():
    _, (failure,) = run_shards(4, range(5, 10**12), "kill", 2, _crash_at_seven, children.CONTEXT)
    assert "--seed 4 --first 7 --faults 1 --jobs 1 --only kill" in failure
    assert "--seed 4 --first 5 --faults 3 --jobs 1 --only kill" in failure
