"""What the accelerator examples share: placing actors, and a task to train and to check."""

import argparse
import copy
import math
import sys
from typing import Any, NamedTuple

import local_ray  # before ray
import ray
import torch

from tensorwire.dag import CompiledDAG

WIDTH = 64
SGD_OPTIONS = {"lr": 0.5, "momentum": 0.9}
#: Sums in another order round differently.
TOLERANCE = 1e-4

#: Inputs and targets.
Batch = tuple[torch.Tensor, torch.Tensor]


class Trained(NamedTuple):
    losses: list[float]
    #: On the CPU, in the order of `parameters()`.
    weights: list[torch.Tensor]


def start_ray() -> int:
    """Returns the number of GPUs. In your own program, ray.init() is enough."""
    local_ray.start()
    return int(ray.cluster_resources().get("GPU", 0))


def place(actor_class: type, actors: int, gpus: int) -> tuple[Any, str]:
    """The Ray class for that many actors, and their device. Says what it chose."""
    if not gpus:
        print(f"Running {actors} actor(s) on the CPU, as there is no GPU", flush=True)
        return ray.remote(num_cpus=0)(actor_class), "cpu"
    sharing = math.ceil(actors / gpus)
    share = "one GPU" if sharing == 1 else f"1/{sharing} of a GPU"
    print(f"Running {actors} actor(s) on {share} each", flush=True)
    return ray.remote(num_cpus=0, num_gpus=1 / sharing)(actor_class), "cuda"


def report_transport(graph: CompiledDAG) -> None:
    names = {group.name for group in graph.plan.groups}
    if any("CUDA IPC" in str(channel.type) for channel in graph.plan.channels):
        names.add("CUDA IPC")
    print(f"Tensors travel by {' and '.join(sorted(names)) or 'shared memory'}", flush=True)


def positive(text: str) -> int:
    """An argparse type."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def make_model(blocks: int) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(blocks)]
    for layer in layers:
        torch.nn.init.orthogonal_(layer.weight)  # so that gradients reach the first block
    return torch.nn.Sequential(*(torch.nn.Sequential(layer, torch.nn.Tanh()) for layer in layers))


def make_batches(steps: int, size: int) -> list[Batch]:
    generator = torch.Generator().manual_seed(1)
    truth = torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5
    batches = torch.randn(steps, size, WIDTH, generator=generator)
    return [(inputs, torch.tanh(inputs @ truth)) for inputs in batches]


def train_alone(model: torch.nn.Module, batches: list[Batch]) -> Trained:
    """Plain torch, in this process, on whole batches."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), **SGD_OPTIONS)
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return Trained(losses, [weight.detach() for weight in model.parameters()])


def compare(results: list[Trained], expected: Trained) -> None:
    """Prints the outcome, and exits with an error unless every result is as expected."""

    def gap(result: Trained) -> torch.Tensor:
        pairs = zip(result.weights, expected.weights, strict=True)
        gaps = [ours - theirs for ours, theirs in pairs]
        gaps.append(torch.tensor(result.losses) - torch.tensor(expected.losses))
        return torch.cat([each.flatten() for each in gaps]).abs().max()

    losses, largest = results[0].losses, torch.stack([gap(each) for each in results]).max()
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {len(losses)} step(s)")
    if not largest <= TOLERANCE:  # NaN fails too
        sys.exit(f"error: losses or weights differ from a single process's by {largest:.1e}")
    print(f"Losses and weights equal a single process's, to within {largest:.1e}.")
