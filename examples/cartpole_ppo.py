"""Reinforcement learning with no barrier: PPO learns Gymnasium's CartPole.

Each worker has its own copy of the policy. One execution of the graph is an episode, which a free
worker plays and then hands to the learner. The learner publishes each update to a WeightChannel,
and a worker takes the newest weights before each episode. One worker's environment is slow, and
nobody waits for it. Its episodes come from older weights, which PPO's ratio allows for.
"""

import argparse
import statistics
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import common  # before ray
import gymnasium
import numpy as np
import ray
import torch

from tensorwire.channels import WeightChannel
from tensorwire.dag import CompiledDAG, InputNode, Replicas, wait

DISCOUNT, SMOOTHING, CLIP, LEARNING_RATE, EPOCHS = 0.98, 0.9, 0.2, 0.003, 10
STEPS_PER_UPDATE = 1000
#: Added to each step of the slow environment.
SLOW_SECONDS = 0.01
#: The goal is for the mean return of so many episodes in a row.
WINDOW = 20


class Episode(NamedTuple):
    worker: int
    version: int
    #: There is one more observation than there are actions.
    observations: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    has_fallen: bool


class Outcome(NamedTuple):
    worker: int
    score: int
    #: Of the weights that played it, and of the learner's when it had arrived.
    version: int
    newest: int


def network(outputs: int) -> torch.nn.Module:
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    return torch.nn.Sequential(linear(4, 64), tanh(), linear(64, outputs))


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, number: int, weights: WeightChannel, delay: float) -> None:
        self.number, self.weights, self.delay = number, weights, delay
        self.env, self.policy = gymnasium.make("CartPole-v1"), network(2)
        self.version = weights.load(self.policy.state_dict())

    @torch.no_grad()
    def play(self, seed: int) -> Episode:
        newer = self.weights.load(self.policy.state_dict(), newer_than=self.version, timeout=0)
        self.version = newer or self.version
        random, observations = np.random.default_rng(seed), [self.env.reset(seed=seed)[0]]
        actions, log_probs, has_fallen, is_out_of_time = [], [], False, False
        while not (has_fallen or is_out_of_time):
            choices = self.policy(torch.from_numpy(observations[-1])).log_softmax(0).numpy()
            actions.append(int(random.random() < np.exp(choices[1])))
            log_probs.append(choices[actions[-1]])
            observation, _, has_fallen, is_out_of_time, _ = self.env.step(actions[-1])
            observations.append(observation)
            if self.delay:
                time.sleep(self.delay)
        arrays = map(np.array, (observations, actions, log_probs))
        return Episode(self.number, self.version, *arrays, has_fallen)


@ray.remote(num_cpus=0)
class Learner:
    def __init__(self, weights: WeightChannel) -> None:
        torch.manual_seed(0)
        self.weights, self.policy, self.critic = weights, network(2), network(1)
        parameters = [*self.policy.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE)
        self.episodes: list[Episode] = []
        self.version = weights.publish(self.policy.state_dict())

    def learn(self, episode: Episode) -> Outcome:
        outcome = Outcome(episode.worker, len(episode.actions), episode.version, self.version)
        self.episodes.append(episode)
        if sum(len(one.actions) for one in self.episodes) >= STEPS_PER_UPDATE:
            self.update(*map(torch.cat, zip(*map(self.assess, self.episodes), strict=True)))
            self.episodes.clear()
            self.version = self.weights.publish(self.policy.state_dict())
        return outcome

    @torch.no_grad()
    def assess(self, episode: Episode) -> list[torch.Tensor]:
        """Each step with its advantage and its value. Rewards are scaled to keep values near 1."""
        observations = torch.tensor(episode.observations)
        values = self.critic(observations)[:, 0]
        values[-1] *= not episode.has_fallen
        advantages = ((1 - DISCOUNT) + DISCOUNT * values[1:] - values[:-1]).numpy()
        for step in reversed(range(len(advantages) - 1)):
            advantages[step] += DISCOUNT * SMOOTHING * advantages[step + 1]
        others = list(map(torch.tensor, (episode.actions, episode.log_probs, advantages)))
        return [observations[:-1], *others, others[-1] + values[:-1]]

    def update(self, observations: torch.Tensor, *others: torch.Tensor) -> None:
        actions, old_log_probs, advantages, targets = others
        advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(EPOCHS):
            choices = torch.distributions.Categorical(logits=self.policy(observations))
            ratios = (choices.log_prob(actions) - old_log_probs).exp()
            gains = torch.minimum(
                ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages
            )
            error = torch.nn.functional.mse_loss(self.critic(observations)[:, 0], targets)
            self.optimizer.zero_grad()
            (error - gains.mean()).backward()
            self.optimizer.step()


def outcomes(graph: CompiledDAG, episodes: int, in_flight: int) -> Iterator[Outcome]:
    """In the order in which they finish."""
    running = []
    for seed in range(episodes):
        running.append(graph.execute(seed))
        if len(running) == in_flight:
            (finished,), running = wait(running)
            yield finished.get()


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workers", type=common.positive, default=3, help="the first is slow (default: 3)")
    add("--goal", type=common.positive, default=400, help="a return, of 500 (default: 400)")
    add("--episodes", type=common.positive, default=3000, help="at most (default: 3000)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    common.start_ray()
    with WeightChannel() as weights:
        learner = Learner.remote(weights)
        workers = [Worker.remote(n, weights, SLOW_SECONDS * (n == 0)) for n in range(args.workers)]
        with InputNode() as seed:
            output = learner.learn.bind(Replicas(workers).play.bind(seed))
        scores, played, lags, shown = deque(maxlen=WINDOW), Counter(), Counter(), 0
        with output.compile() as graph:
            for worker, score, version, newest in outcomes(graph, args.episodes, 2 * args.workers):
                scores.append(score)
                played[worker] += 1
                lags[worker] = max(lags[worker], newest - version)
                mean = statistics.mean(scores)
                if newest >= shown + 5:
                    print(f"Version {(shown := newest):>3}: mean return {mean:5.1f}", flush=True)
                if len(scores) == WINDOW and mean >= args.goal:
                    break
            else:
                sys.exit(f"error: {args.episodes} episodes did not reach a return of {args.goal}")
    print(f"The mean return is {mean:.1f}, after {played.total()} episodes.")
    for n in range(args.workers):
        print(f"Worker {n} played {played[n]} episodes, at most {lags[n]} versions behind.")


if __name__ == "__main__":
    main()
