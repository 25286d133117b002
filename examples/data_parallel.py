"""Data-parallel training: every actor has the whole model, and a part of each batch.

One execution of the graph is one training step: backward on every actor, one allreduce that
averages the loss and all gradients, and the optimizer's step.
"""

import argparse
from typing import Any

import common  # before ray
import ray
import torch

from tensorwire.channels import ReduceOp
from tensorwire.dag import CompiledDAG, InputNode, allreduce


class Replica:
    def __init__(self, model: torch.nn.Module, options: dict[str, float], device: str) -> None:
        self.device = device
        self.model = model.to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), **options)

    def backward(self, batch: tuple[torch.Tensor, torch.Tensor]) -> dict[str, Any]:
        inputs, targets = (tensor.to(self.device) for tensor in batch)
        self.optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(self.model(inputs), targets)
        loss.backward()  # type: ignore[no-untyped-call]
        gradients = {name: parameter.grad for name, parameter in self.model.named_parameters()}
        return {"loss": loss.detach(), "gradients": gradients}

    def step(self, mean: dict[str, Any]) -> float:
        for name, parameter in self.model.named_parameters():
            parameter.grad = mean["gradients"][name]
        self.optimizer.step()
        return float(mean["loss"].item())

    def weights(self) -> list[torch.Tensor]:
        return [parameter.detach().cpu() for parameter in self.model.parameters()]


def compile_step(replicas: list[Any]) -> CompiledDAG:
    with InputNode() as parts:
        # Each replica receives only its own part of the input.
        local = [replica.backward.bind(parts[rank]) for rank, replica in enumerate(replicas)]
        means = allreduce.bind(local, op=ReduceOp.AVG)
        loss, *others = (
            replica.step.bind(mean) for replica, mean in zip(replicas, means, strict=True)
        )
    return loss.experimental_compile(also=others)  # the others return the same loss


def train(
    model: torch.nn.Module, batches: list[common.Batch], actors: int, gpus: int
) -> list[common.Trained]:
    """What each replica ends with."""
    actor_class, device = common.place(Replica, actors, gpus)
    replicas = [actor_class.remote(model, common.SGD_OPTIONS, device) for _ in range(actors)]
    with compile_step(replicas) as graph:
        common.report_transport(graph)
        refs = [
            graph.execute(*zip(inputs.chunk(actors), targets.chunk(actors), strict=True))
            for inputs, targets in batches
        ]
        losses = ray.get(refs)
    return [common.Trained(losses, ray.get(replica.weights.remote())) for replica in replicas]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--actors", type=common.positive, default=2, help="replicas (default: %(default)s)")
    add("--batch-size", type=common.positive, default=96, help="in all (default: %(default)s)")
    add("--steps", type=common.positive, default=30, help="of SGD (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.batch_size % args.actors:  # the mean of unequal parts' means is not the batch's
        parser.error(f"--batch-size {args.batch_size} is not a multiple of --actors {args.actors}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    model, batches = common.make_model(3), common.make_batches(args.steps, args.batch_size)
    results = train(model, batches, args.actors, gpus=common.start_ray())
    common.compare(results, common.train_alone(model, batches))


if __name__ == "__main__":
    main()
