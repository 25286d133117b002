"""Reinforcement learning: a torch policy learns to balance Gymnasium's CartPole.

Several simulator actors share one agent. One execution of the graph is a whole episode, which a
simulator and the agent play between themselves in a loop. The agent acts on all the observations
that are waiting for it as one batch, so no environment waits for a slower one. The driver sends a
seed, and gets a score. After each round of episodes the agent learns from them, by REINFORCE.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import common  # before ray
import gymnasium
import numpy as np
import ray
import torch

from tensorwire.dag import CompiledDAG, InputNode, Loop, Replicas, batched

DISCOUNT, LEARNING_RATE = 0.99, 0.02


class Simulator:
    def reset(self, seed: int) -> tuple[gymnasium.Env, np.ndarray]:
        env = gymnasium.make("CartPole-v1")
        return env, env.reset(seed=seed)[0]

    def step(self, env: gymnasium.Env, action: int) -> tuple[np.ndarray, float, bool]:
        observation, reward, has_fallen, is_out_of_time, _ = env.step(action)
        return observation, float(reward), has_fallen or is_out_of_time


class Agent:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)
        # Batches of different sizes round differently, and in float32 that could flip an action.
        self.policy = torch.nn.Sequential(*layers).double()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=LEARNING_RATE)
        #: By seed: the observations, the actions and the discounted returns.
        self.episodes: dict[int, tuple[torch.Tensor, ...]] = {}

    def seed(self, seed: int) -> np.random.Generator:
        """Each episode has its own, so its course does not depend on how episodes interleave."""
        return np.random.default_rng([seed, 1])

    @batched(max_size=64)
    @torch.no_grad()
    def act(self, observations: list[np.ndarray], randoms: list[np.random.Generator]) -> list[int]:
        logits = self.policy(torch.from_numpy(np.stack(observations)).double())
        push_right = logits.softmax(1)[:, 1].tolist()
        return [int(random.random() < p) for random, p in zip(randoms, push_right, strict=True)]

    def remember(
        self, seed: int, observations: list[np.ndarray], actions: list[int], rewards: list[float]
    ) -> float:
        """Returns the episode's score."""
        returns = list(rewards)
        for turn in reversed(range(len(returns) - 1)):
            returns[turn] += DISCOUNT * returns[turn + 1]
        self.episodes[seed] = tuple(map(torch.tensor, (np.stack(observations), actions, returns)))
        return sum(rewards)

    def learn(self) -> None:
        episodes = [self.episodes.pop(seed) for seed in sorted(self.episodes)]
        observations, actions, returns = map(torch.cat, zip(*episodes, strict=True))
        advantages = (returns - returns.mean()) / returns.std()
        choices = torch.distributions.Categorical(logits=self.policy(observations.double()))
        self.optimizer.zero_grad()
        (-choices.log_prob(actions) * advantages).mean().backward()
        self.optimizer.step()


def compile_episode(simulators: Replicas, agent: Any) -> CompiledDAG:
    with InputNode() as seed:
        # The environment and the generator stay on their actors, and last for one episode.
        env, start = simulators.reset.options(num_returns=2).bind(seed)
        random = agent.seed.bind(seed)
        with Loop(start) as loop:
            (observation,) = loop.state
            action = agent.act.bind(observation, random)
            following, reward, done = simulators.step.options(num_returns=3).bind(env, action)
            loop.repeat(following, until=done)
        score = agent.remember.bind(seed, observation.collect(), action.collect(), reward.collect())
    return score.compile()


def train(rounds: list[range], simulators: int) -> Iterator[list[float]]:
    """The scores of each round of seeds. All episodes of a round are in the loop at once."""
    replicas = Replicas([ray.remote(Simulator).remote() for _ in range(simulators)])
    agent = ray.remote(Agent).remote()
    with compile_episode(replicas, agent) as graph:
        for seeds in rounds:
            yield ray.get([graph.execute(seed) for seed in seeds])
            ray.get(agent.learn.remote())


def train_alone(rounds: list[range]) -> Iterator[list[float]]:
    """The same with no graph, in this process, one episode after another."""
    simulator, agent = Simulator(), Agent()

    def play(seed: int) -> float:
        (env, following), random = simulator.reset(seed), agent.seed(seed)
        turns, done = [], False
        while not done:
            observation, (action,) = following, agent.act([following], [random])
            following, reward, done = simulator.step(env, action)
            turns.append((observation, action, reward))
        return agent.remember(seed, *map(list, zip(*turns, strict=True)))

    for seeds in rounds:
        yield [play(seed) for seed in seeds]
        agent.learn()


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--updates", type=common.positive, default=20, help="of the policy (default: %(default)s)")
    add("--episodes", type=common.positive, default=12, help="per update (default: %(default)s)")
    add("--simulators", type=common.positive, default=3, help="actors (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    rounds = [range(n * args.episodes, (n + 1) * args.episodes) for n in range(args.updates)]
    common.start_ray()
    scores = []
    for number, played in enumerate(train(rounds, args.simulators), 1):
        print(f"Round {number:>2}: mean score {statistics.mean(played):5.1f} of 500", flush=True)
        scores.append(played)
    if scores != list(train_alone(rounds)):
        sys.exit("error: the scores differ from a single process's")
    print(f"All {args.updates * args.episodes} episodes have the same score in a single process.")


if __name__ == "__main__":
    main()
