"""Marks steps of different actors that must run together."""

from collections.abc import Iterable
from typing import Any

from ..errors import CompileError
from .inputs import current_input
from .regions import users_line
from .steps import ClassMethodNode, FunctionNode, Lockstep, calls_of


def lockstep(nodes: Iterable[Any]) -> None:
    """These steps, on different actors, run the same calls in the same order, or all skip them.

    It is for methods that call NCCL or `torch.distributed` themselves. `lockstep([])`, in the
    graph's `with InputNode()` block, says that no step does.
    """
    steps, block, line = calls_of(nodes, "lockstep()"), current_input(), users_line()
    if block is None and not steps:
        raise CompileError(
            f"lockstep([]) ({line}) must be called in the `with InputNode()` block of its graph"
        )
    members = []
    for step in steps:
        if not isinstance(step, (ClassMethodNode, FunctionNode)):
            raise CompileError(
                f"lockstep ({line}) takes bound methods and functions, and {step._label} is neither"
            )
        if step._replicas is not None:
            raise CompileError(
                f"lockstep ({line}) cannot take {step._label}, which runs on Replicas; each call "
                "goes to one of those, so it has no fixed peers"
            )
        if step._is_generator:
            raise CompileError(
                f"lockstep ({line}) cannot take {step._label}, which is a generator; "
                "write its turns as a Loop"
            )
        members.append(step)
    if block is not None:
        block._has_lockstep = True
    mark = Lockstep(tuple(member._label for member in members), line)
    for member in members:
        member._lockstep = (*member._lockstep, mark)
