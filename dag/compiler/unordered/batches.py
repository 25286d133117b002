"""The rules for batched steps, and for the joints and collectives that they are in."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import CompileError
from ...nodes import StepNode
from ..mailbox import Batch
from .tasks import Output, Scope, Source, Task, Together


def batch_of(node: StepNode, name: str, takes_iterator: bool) -> Batch | None:
    if (batching := node._batching) is None:
        return None
    if node._is_generator or batching.is_generator:
        raise CompileError(
            f"{name} is a generator, which cannot be batched; write its turns as a Loop around a "
            "batched step"
        )
    if takes_iterator:
        raise CompileError(
            f"{name} is batched, so it cannot take an iterator; pass the stream itself, whose "
            "items are then batched, or use collect()"
        )
    if not node._args and not node._kwargs:
        raise CompileError(
            f"{name} is batched, so it needs an argument, whose list tells it how many calls "
            "there are"
        )
    return Batch(batching.max_size, batching.max_wait)


def batch_of_collective(inputs: Sequence[Source], scope: Scope) -> Batch | None:
    """A collective of batched steps' results takes all that wait, whatever their number."""
    batches = [
        one.task.batch if isinstance(one, Output) and one.scope is scope else None for one in inputs
    ]
    return Batch(max(batch.max_size for batch in batches if batch)) if all(batches) else None


def is_uniform(tasks: Sequence[Task]) -> bool:
    return len({task.batch is None for task in tasks}) == 1


def check_lockstep(line: str, tasks: Sequence[Task]) -> None:
    if not is_uniform(tasks):
        batched = next(task for task in tasks if task.batch)
        plain = next(task for task in tasks if not task.batch)
        raise CompileError(
            f"lockstep ({line}) needs steps that run the same batches, but {batched} is batched "
            f"and {plain} is not"
        )


def share_limits(joints: Sequence[Together]) -> None:
    """Any member may be the one that proposes the batches, so each gets the shortest wait."""
    for joint in joints:
        waits = [task.batch.max_wait for task in joint.tasks if task.batch]
        for task in joint.tasks:
            task.batch = task.batch and replace(task.batch, max_wait=min(waits))
