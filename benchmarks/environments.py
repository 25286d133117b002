"""Gymnasium environments that share one batched policy, beside Gymnasium's vector environments."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import ray
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tensorwire.dag import Loop, Replicas, batched

from .harness import OURS, Effort, check, compiled, interleave, workers
from .rows import Row

ENVIRONMENTS, EPISODE_STEPS = 8, 100
#: A linear policy that keeps the pole up, so every episode must reach its last step.
WEIGHTS = np.array([0.1, 0.5, 10, 2], np.float32)
#: How long a step sleeps, given a random generator.
DELAYS: dict[str, Callable[[random.Random], float]] = {
    "CartPole": lambda _: 0,
    "equal 2 ms steps": lambda _: 0.002,
    "uneven 2 ms steps": lambda generator: generator.expovariate(1 / 0.002),
}


class Delayed(gymnasium.Wrapper):
    def __init__(self, kind: str, seed: int) -> None:
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=EPISODE_STEPS))
        self._delay = partial(DELAYS[kind], random.Random(seed))

    def step(self, action: Any) -> Any:
        if seconds := self._delay():
            time.sleep(seconds)
        return self.env.step(action)


def policy(observations: np.ndarray) -> np.ndarray:
    return (observations @ WEIGHTS > 0).astype(np.int64)


@ray.remote(num_cpus=0)
class Player:
    def echo(self, value: Any) -> Any:
        return value

    def reset(self, seed: int, kind: str) -> tuple[Delayed, np.ndarray]:
        env = Delayed(kind, seed)
        return env, env.reset(seed=seed)[0]

    def step(self, env: Delayed, action: int) -> tuple[np.ndarray, bool, bool]:
        observation, _, has_fallen, is_out_of_time, _ = env.step(action)
        return observation, has_fallen, has_fallen or is_out_of_time

    @batched(max_size=ENVIRONMENTS)
    def act(self, observations: list[np.ndarray]) -> list[int]:
        return policy(np.stack(observations)).tolist()


def _rate(play: Callable[[int], None], seconds: float) -> list[float]:
    """Steps per second. `play` takes the number of episodes for each environment."""
    start = time.perf_counter()
    play(1)  # warms up, and shows how many fit in the trial
    episodes = max(1, round(seconds / (time.perf_counter() - start)))
    start = time.perf_counter()
    play(episodes)
    return [episodes * ENVIRONMENTS * EPISODE_STEPS / (time.perf_counter() - start)]


def _vector(vector: Any, kind: str, seconds: float) -> list[float]:
    """Observations are not copied, and a reset takes no step of its own."""
    makers = [partial(Delayed, kind, seed) for seed in range(ENVIRONMENTS)]
    envs = vector(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)

    def play(episodes: int) -> None:
        observations, _ = envs.reset(seed=0)
        for _ in range(episodes * EPISODE_STEPS):
            observations, _, have_fallen, _, _ = envs.step(policy(observations))
            check(have_fallen.any(), False)

    try:
        return _rate(play, seconds)
    finally:
        envs.close()


def _graph(agent: Any, actors: list[Any], kind: str, seconds: float) -> list[float]:
    def shape(_: ModuleType, seed: Any) -> Any:
        simulators = Replicas(actors)
        env, start = simulators.reset.options(num_returns=2).bind(seed, kind)
        with Loop(start) as loop:
            action = agent.act.bind(*loop.state)
            following, has_fallen, done = simulators.step.options(num_returns=3).bind(env, action)
            loop.repeat(following, until=done)
        return has_fallen.last()

    with compiled(OURS, shape) as graph:

        def play(episodes: int) -> None:
            seeds = range(episodes * ENVIRONMENTS)
            check(any([*graph.map(seeds, window=ENVIRONMENTS)]), False)

        return _rate(play, seconds)


def environments(effort: Effort) -> Iterator[Row]:
    with workers(ENVIRONMENTS + 1, Player) as (agent, *actors):
        for kind in DELAYS:
            ways = {"AsyncVectorEnv": partial(_vector, AsyncVectorEnv, kind)}
            if kind == "CartPole":  # so quick that one process is a serious rival
                ways["SyncVectorEnv"] = partial(_vector, SyncVectorEnv, kind)
            found = interleave({**ways, "tensorwire": partial(_graph, agent, actors, kind)}, effort)
            name = f"{ENVIRONMENTS} environments, {kind}, steps per second"
            for rival in ways:
                yield Row.of_rates(name, found[rival].median, found["tensorwire"].median, rival)
