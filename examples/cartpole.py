"""Reinforcement learning: a torch policy learns to balance Gymnasium's CartPole.

One execution of the graph is a whole episode, which the simulator and the agent play between
themselves in a loop. The driver sends a seed, and gets a score. After each batch of episodes the
agent learns from them, by REINFORCE.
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

from tensorwire.dag import CompiledDAG, InputNode, Loop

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
        self.policy = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=LEARNING_RATE)
        #: By seed: the observations, the actions and the discounted returns.
        self.episodes: dict[int, tuple[torch.Tensor, ...]] = {}

    def seed(self, seed: int) -> np.random.Generator:
        """Each episode has its own, so its course does not depend on how episodes interleave."""
        return np.random.default_rng([seed, 1])

    @torch.no_grad()
    def act(self, observation: np.ndarray, random: np.random.Generator) -> int:
        push_right = self.policy(torch.from_numpy(observation)).softmax(0)[1]
        return int(random.random() < push_right.item())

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
        choices = torch.distributions.Categorical(logits=self.policy(observations))
        self.optimizer.zero_grad()
        (-choices.log_prob(actions) * advantages).mean().backward()
        self.optimizer.step()


def compile_episode(simulator: Any, agent: Any) -> CompiledDAG:
    with InputNode() as seed:
        # The environment and the generator stay on their actors, and last for one episode.
        env, start = simulator.reset.options(num_returns=2).bind(seed)
        random = agent.seed.bind(seed)
        with Loop(start) as loop:
            (observation,) = loop.state
            action = agent.act.bind(observation, random)
            following, reward, done = simulator.step.options(num_returns=3).bind(env, action)
            loop.repeat(following, until=done)
        score = agent.remember.bind(seed, observation.collect(), action.collect(), reward.collect())
    return score.compile()


def train(batches: list[range]) -> Iterator[list[float]]:
    """The scores of each batch of seeds. All episodes of a batch are in the loop at once."""
    simulator, agent = ray.remote(Simulator).remote(), ray.remote(Agent).remote()
    with compile_episode(simulator, agent) as graph:
        for seeds in batches:
            yield ray.get([graph.execute(seed) for seed in seeds])
            ray.get(agent.learn.remote())


def train_alone(batches: list[range]) -> Iterator[list[float]]:
    """The same with no graph, in this process, one episode after another."""
    simulator, agent = Simulator(), Agent()

    def play(seed: int) -> float:
        (env, following), random = simulator.reset(seed), agent.seed(seed)
        turns, done = [], False
        while not done:
            observation, action = following, agent.act(following, random)
            following, reward, done = simulator.step(env, action)
            turns.append((observation, action, reward))
        return agent.remember(seed, *map(list, zip(*turns, strict=True)))

    for seeds in batches:
        yield [play(seed) for seed in seeds]
        agent.learn()


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--updates", type=common.positive, default=20, help="of the policy (default: %(default)s)")
    add("--episodes", type=common.positive, default=12, help="per update (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    batches = [range(n * args.episodes, (n + 1) * args.episodes) for n in range(args.updates)]
    common.start_ray()
    scores = []
    for number, batch in enumerate(train(batches), 1):
        print(f"Batch {number:>2}: mean score {statistics.mean(batch):5.1f} of 500", flush=True)
        scores.append(batch)
    if scores != list(train_alone(batches)):
        sys.exit("error: the scores differ from a single process's")
    print(f"All {args.updates * args.episodes} episodes have the same score in a single process.")


if __name__ == "__main__":
    main()
