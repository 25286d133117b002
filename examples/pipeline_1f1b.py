"""Pipeline-parallel training, on the one-forward-one-backward (1F1B) schedule.

Every actor has one stage of the model. One execution of the graph is one training step: each
microbatch goes forward and backward through the stages on "nccl" edges, and then each stage's
optimizer steps. Of N stages, the first holds activations for at most N microbatches.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from typing import Any

import common  # before ray
import ray
import torch

from tensorwire.dag import CompiledDAG, InputNode

FORWARD, BACKWARD = "forward", "backward"
BLOCKS_PER_STAGE = 2


class Stage:
    def __init__(self, model: torch.nn.Module, options: dict[str, float], device: str) -> None:
        self.device = device
        self.model = model.to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), **options)
        #: The inputs and outputs of each microbatch that awaits its backward pass.
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.most_saved = 0

    def forward(
        self, microbatch: int, inputs: torch.Tensor, targets: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The activations. The last stage is given targets, and returns the loss."""
        if microbatch == 0:
            self.optimizer.zero_grad()  # here, so that a failed execution leaves nothing behind
        inputs = inputs.to(self.device).requires_grad_()
        outputs = self.model(inputs)
        if targets is not None:
            outputs = torch.nn.functional.mse_loss(outputs, targets.to(self.device))
        self.saved[microbatch] = inputs, outputs
        self.most_saved = max(self.most_saved, len(self.saved))
        return outputs.detach()

    def backward(self, microbatch: int, gradient: torch.Tensor | float) -> torch.Tensor:
        """From the gradient of the outputs, that of the inputs."""
        inputs, outputs = self.saved.pop(microbatch)
        outputs.backward(torch.as_tensor(gradient, device=self.device))
        return inputs.grad

    def step(self, losses: list[torch.Tensor]) -> float | None:
        self.optimizer.step()
        return torch.stack(losses).mean().item() if losses else None

    def report(self) -> tuple[list[torch.Tensor], int]:
        return [weight.detach().cpu() for weight in self.model.parameters()], self.most_saved


def schedule(stages: int, microbatches: int) -> Iterator[tuple[str, int, int]]:
    """Yield (direction, stage, microbatch) in 1F1B order, each after the pass that it needs."""
    queues = []
    for stage in range(stages):
        ahead = stages - 1 - stage  # forward passes that fill the pipeline
        pairs = [((FORWARD, n), (BACKWARD, n - ahead)) for n in range(microbatches + ahead)]
        queues.append(deque(each for pair in pairs for each in pair if 0 <= each[1] < microbatches))
    done: set[tuple[str, int, int]] = set()
    while any(queues):
        ready = []  # the passes that run side by side in this time slot
        for stage, queue in enumerate(queues):
            if queue:
                direction, microbatch = queue[0]
                source = stage - 1 if direction == FORWARD else stage + 1
                if source in (-1, stages) or (direction, source, microbatch) in done:
                    ready.append((direction, stage, microbatch))
                    queue.popleft()
        done.update(ready)
        yield from ready


def compile_step(stages: list[Any], microbatches: int) -> CompiledDAG:
    """`execute` takes the inputs of every microbatch, and then the targets of every one."""
    last = len(stages) - 1
    with InputNode() as batch:
        # For each microbatch, what its next pass takes. The step's loss is the mean of theirs.
        activations = [batch[number] for number in range(microbatches)]
        gradients: list[Any] = [1 / microbatches] * microbatches
        # An actor runs its steps in bind order, so this loop sets the schedule.
        for direction, stage, number in schedule(len(stages), microbatches):
            if direction == FORWARD:
                targets = batch[microbatches + number] if stage == last else None
                node = stages[stage].forward.bind(number, activations[number], targets)
                activations[number], is_sent = node, stage < last
            else:
                node = stages[stage].backward.bind(number, gradients[number])
                node.after(activations[number])  # skipped if the forward pass failed
                gradients[number], is_sent = node, stage > 0
            if is_sent:
                node.with_tensor_transport("nccl", static_shape=True, direct_return=True)
        # No stage steps unless every microbatch has come all the way back.
        *others, loss = (
            actor.step.bind(activations if stage == last else []).after(*gradients)
            for stage, actor in enumerate(stages)
        )
    return loss.experimental_compile(also=others, overlap_gpu_communication=True)


def train(
    parts: list[torch.nn.Module], batches: list[common.Batch], microbatches: int, gpus: int
) -> common.Trained:
    actor_class, device = common.place(Stage, len(parts), gpus)
    stages = [actor_class.remote(part, common.SGD_OPTIONS, device) for part in parts]
    with compile_step(stages, microbatches) as graph:
        common.report_transport(graph)
        refs = [
            graph.execute(*inputs.chunk(microbatches), *targets.chunk(microbatches))
            for inputs, targets in batches
        ]
        losses = ray.get(refs)
    weights, held = zip(*ray.get([stage.report.remote() for stage in stages]), strict=True)
    print(f"Of {microbatches} microbatch(es), the stages held at most {list(held)} at once")
    return common.Trained(losses, [weight for part in weights for weight in part])


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stages", type=common.positive, default=3, help="one actor each (default: %(default)s)")
    add("--microbatches", type=common.positive, default=6, help="a step (default: %(default)s)")
    add("--batch-size", type=common.positive, default=96, help="in all (default: %(default)s)")
    add("--steps", type=common.positive, default=30, help="of SGD (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.batch_size % args.microbatches:
        parser.error(
            f"--batch-size {args.batch_size} is not a multiple of "
            f"--microbatches {args.microbatches}"
        )
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    model = common.make_model(args.stages * BLOCKS_PER_STAGE)
    parts = [model[n : n + BLOCKS_PER_STAGE] for n in range(0, len(model), BLOCKS_PER_STAGE)]
    batches = common.make_batches(args.steps, args.batch_size)
    result = train(parts, batches, args.microbatches, gpus=common.start_ray())
    common.compare([result], common.train_alone(model, batches))


if __name__ == "__main__":
    main()
