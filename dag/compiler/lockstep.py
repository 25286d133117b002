"""Finds and checks the groups of steps that were passed to `lockstep`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..errors import CompileError
from ..nodes import DAGNode, InputNode, StepNode
from ..nodes.steps import Lockstep
from .cycles import CycleError, Partition, order_jointly
from .order import actors_of, predecessors, steps_needed


class Group(NamedTuple):
    steps: list[StepNode]
    line: str


def has_lockstep(nodes: Sequence[DAGNode]) -> bool:
    steps = [node for node in nodes if isinstance(node, StepNode)]
    blocks = [*nodes, *(step._bound_in for step in steps)]
    return any(step._lockstep for step in steps) or any(
        isinstance(block, InputNode) and block._has_lockstep for block in blocks
    )


def find_groups(nodes: Sequence[DAGNode]) -> list[Group]:
    """Calls that share a step make one group. A group has at least two steps."""
    steps = [node for node in nodes if isinstance(node, StepNode) and node._lockstep]
    calls: dict[Lockstep, list[int]] = defaultdict(list)
    classes = Partition(len(steps))
    for index, step in enumerate(steps):
        for call in step._lockstep:
            calls[call].append(index)
            classes.merge(calls[call][0], index)
    for call, members in calls.items():
        if len(members) < len(call.labels):
            raise CompileError(
                f"lockstep ({call.line}) has {', '.join(call.labels)}, but only {len(members)} of "
                "them would run in this graph; make the others outputs, or pass them in also="
            )
    groups: dict[int, Group] = {}
    for index, step in enumerate(steps):
        groups.setdefault(classes.find(index), Group([], step._lockstep[0].line)).steps.append(step)
    for group in groups.values():
        by_actor: dict[Hashable, StepNode] = {}
        for step in group.steps:
            if (other := by_actor.setdefault(actors_of(step)[0], step)) is not step:
                raise CompileError(
                    f"lockstep ({group.line}) takes one step from each actor, but {other._label} "
                    f"and {step._label} are on the same one"
                )
    return [group for group in groups.values() if group.steps[1:]]


def order_in_lockstep(
    steps: Sequence[StepNode], groups: Sequence[Group]
) -> tuple[list[StepNode], dict[StepNode, list[StepNode]]]:
    """For an ordered graph: a new order, and for each member the steps that its peers need. It
    comes after those, so that if one of them fails, all members skip the execution."""
    index_of = {step: index for index, step in enumerate(steps)}
    try:
        order, _ = order_jointly(
            predecessors(steps), [[index_of[step] for step in group.steps] for group in groups]
        )
    except CycleError as cycle:
        path = " waits for ".join(f"{steps[i]._label} ({steps[i]._line})" for i in cycle.path)
        raise CompileError(
            f"lockstep makes a cycle: {path}. An actor runs its steps in the order they were "
            "bound, so bind them in the same order on each actor"
        ) from None
    awaited = {}
    for group in groups:
        needed = {step: dict.fromkeys(steps_needed(step)) for step in group.steps}
        by_any = dict.fromkeys(other for own in needed.values() for other in own)
        for step, own in needed.items():
            awaited[step] = [other for other in by_any if other not in own]
    return [steps[index] for index in order], awaited
