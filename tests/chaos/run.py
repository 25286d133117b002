"""The loop of the chaos run."""

import random
from collections import Counter

import ray

from tests.support import leaks

from .faults import FAULTS
from .trial import ACTORS, Trial, new_actor


def run(seed, numbers, log=print, faults=None):
    """Trial `n` has the same graph and fault for the same seed. Returns what was done."""
    actors = [new_actor() for _ in range(ACTORS)]
    ray.get([actor.reset.remote() for actor in actors])
    before, tally = leaks.snapshot(), Counter()
    try:
        for number in numbers:
            rng = random.Random(f"{seed}/{number}")
            (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
            fault = faults[number] if faults else fault
            log(f"trial {number}: {fault.__name__}")
            tally[fault.__name__] += 1
            tally["results checked"] += _one_trial(actors, rng, fault)
            leaked = leaks.wait_for_release(before)
            assert not leaked, f"leaked {leaked}"
    finally:
        for actor in actors:
            ray.kill(actor)
    return tally


def _one_trial(actors, rng, fault):
    trial = Trial(actors, rng)
    trial.submit()
    fault(trial)
    trial.finish()
    return trial.checked
