"""The loop of the soak run."""

import asyncio
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import ray

from tensorwire.channels import WeightChannel
from tests.chaos.trial import ask, ask_all, new_actor
from tests.support import leaks
from tests.support.actors import MAX_WAIT

from . import growth
from .faults import FAULTS
from .load import PATIENCE, Load
from .readings import Probe, held_by, p99
from .service import Service, Trainer

#: A window goes on until each graph has answered this many requests between faults.
_FEWEST_LATENCIES = 10


class World(ExitStack):
    """Two graphs that share their weights. The lasting one runs from start to end."""

    def __init__(self, seed, rate):
        super().__init__()
        channel = WeightChannel()
        self.callback(channel.close)
        self.trainer, self.probe = new_actor(Trainer, channel), new_actor(Probe)
        ray.get(self.trainer.publish.remote(1))
        self.services = Service("lasting", channel), Service("mortal", channel)
        self.lasting, self.mortal = self.services
        self.callback(self._end)
        self.load = Load(seed, rate, self.services, self.trainer)
        thread = self.enter_context(ThreadPoolExecutor(1))
        self._serving = thread.submit(asyncio.run, self.load.run())
        self.callback(setattr, self.load, "is_stopping", True)

    def _end(self):
        for service in self.services:
            service.graph.teardown()
        for actor in (*self.actors().values(), self.probe):
            ray.kill(actor)

    def actors(self):
        return {"trainer": self.trainer} | {
            f"{service.name} {role}": actor
            for service in self.services
            for role, actor in service.actors.items()
        }

    def serve_for(self, seconds):
        """Raises what the clients have found."""
        if wait([self._serving], seconds).done:
            self._serving.result()

    def finish(self):
        self.load.is_stopping = True
        self._serving.result()
        for service in self.services:
            service.graph.drain(MAX_WAIT)

    def sample(self):
        actors = self.actors()
        pids = dict(zip(actors, ask_all(actors.values(), "pid"), strict=True), driver=os.getpid())
        held = {owner: held_by(pid) for owner, pid in pids.items()}
        return {(owner, kind): held[owner][kind] for owner in held for kind in held[owner]}


def run(seed, seconds, rate=30, gap=2, log=print, each_window=lambda world: None):
    """The same seed gives the same requests and faults, in order. Returns counts and windows."""
    rng, counts, windows = random.Random(f"{seed}/faults"), Counter(), []
    before = leaks.snapshot()
    with World(seed, rate) as world:
        start = time.monotonic()
        for number in range(1, growth.WINDOWS + 1):
            each_window(world)
            end = start + seconds * number / growth.WINDOWS
            windows.append(window := _one_window(world, rng, end, gap, counts))
            slowest = max(window[service.name, growth.LATENCY] for service in world.services)
            log(
                f"window {number} of {growth.WINDOWS}: {world.load.counts['requests']} requests, "
                f"{counts.total()} faults, 99th percentile {slowest:.1f} ms, "
                f"driver {window['driver', 'private MB']:.1f} MB"
            )
        world.finish()
    counts += world.load.counts
    del world
    leaked = leaks.wait_for_release(before)
    assert not leaked, f"leaked {leaked}"
    return counts, windows


def _one_window(world, rng, end, gap, counts):
    load, samples = world.load, []
    while not samples or time.monotonic() < end:
        world.serve_for(rng.uniform(0, 2 * gap))
        (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
        with load.faults.one():  # sampling holds up the clients too
            samples.append(world.sample())
            try:
                fault(world, rng)
            except Exception as error:
                world.serve_for(0)
                raise AssertionError(f"fault {counts.total()}: {fault.__name__}") from error
            world.serve_for(0.05)  # for the backlog
        counts[fault.__name__] += 1
    leaks.eventually(
        lambda: (
            world.serve_for(0)
            or min(map(load.latencies_so_far, world.services)) >= _FEWEST_LATENCIES
        ),
        2 * PATIENCE,
    )
    window = growth.typical(samples)
    for name, latencies in load.take_latencies().items():
        window[name, growth.LATENCY] = 1e3 * p99(latencies)
    return window | {growth.HOST: 1e3 * p99(ask(world.probe, "take"))}
