"""The loop of the chaos run."""

import random
import tempfile
from collections import Counter

import numpy as np
import ray

from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain

from . import dataflow_faults, replica_faults  # noqa: F401 (they add to FAULTS)
from .faults import FAULTS
from .trial import ACTORS, AsyncSubject, Trial, ask_all, new_actor


def run(seed, numbers, log=print, faults=None, only=""):
    """Trial `n` has the same graph and fault for the same seed. Returns what was done."""
    actors = [*(new_actor() for _ in range(ACTORS)), new_actor(AsyncSubject)]
    ray.get([actor.reset.remote() for actor in actors])
    folder = tempfile.TemporaryDirectory()
    fleet = replica_faults.RayFleet(folder.name)
    before, counts = leaks.snapshot(), Counter()
    weights = {fault: weight for fault, weight in FAULTS.items() if only in fault.__name__}
    try:
        for number in numbers:
            rng = random.Random(f"{seed}/{number}")
            (fault,) = rng.choices(list(weights), list(weights.values()))
            fault = faults[number] if faults else fault
            log(f"trial {number}: {fault.__name__}")
            counts[fault.__name__] += 1
            counts["results checked"] += _one_trial(actors, fleet, rng, fault, number % 2)
            counts["shared buffers made"] += sum(ask_all(actors, "take_lent"))
            leaked = leaks.wait_for_release(before)
            assert not leaked, f"leaked {leaked}"
    finally:
        for actor in (*actors, *fleet.actors):
            ray.kill(actor)
        folder.cleanup()
    return counts


def _one_trial(actors, fleet, rng, fault, holds_a_buffer):
    """A `shared_empty` buffer that is held must outlast whatever happens to its maker."""
    trial = Trial(actors, fleet, rng)
    held = sent = np.arange(100_000)
    if holds_a_buffer:
        with chain(trial.victim.share) as making:
            held = making.execute(sent).get(MAX_WAIT)
    trial.submit()
    fault(trial)
    trial.finish()
    assert (held == sent).all(), "a held buffer has changed"
    return trial.checked
