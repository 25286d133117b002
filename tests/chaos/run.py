"""The loop of the chaos run."""

import random
from collections import Counter

import numpy as np
import ray

from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain

from . import dataflow_faults  # noqa: F401 (it adds to FAULTS)
from .faults import FAULTS
from .trial import ACTORS, AsyncSubject, Trial, ask, new_actor


def run(seed, numbers, log=print, faults=None):
    """Trial `n` has the same graph and fault for the same seed. Returns what was done."""
    actors = [*(new_actor() for _ in range(ACTORS)), new_actor(AsyncSubject)]
    ray.get([actor.reset.remote() for actor in actors])
    before, counts = leaks.snapshot(), Counter()
    try:
        for number in numbers:
            rng = random.Random(f"{seed}/{number}")
            (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
            fault = faults[number] if faults else fault
            log(f"trial {number}: {fault.__name__}")
            counts[fault.__name__] += 1
            counts["results checked"] += _one_trial(actors, rng, fault, number % 2)
            counts["shared buffers made"] += sum(ask(actor, "take_lent") for actor in actors)
            leaked = leaks.wait_for_release(before)
            assert not leaked, f"leaked {leaked}"
    finally:
        for actor in actors:
            ray.kill(actor)
    return counts


def _one_trial(actors, rng, fault, holds_a_buffer):
    """A `shared_empty` buffer that is held must outlast whatever happens to its maker."""
    trial = Trial(actors, rng)
    held = sent = np.arange(100_000)
    if holds_a_buffer:
        with chain(trial.victim.share) as making:
            held = making.execute(sent).get(MAX_WAIT)
    trial.submit()
    fault(trial)
    trial.finish()
    assert (held == sent).all(), "a held buffer has changed"
    return trial.checked
