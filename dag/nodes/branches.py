"""`cond`, and the nodes that it is made of."""

from collections.abc import Callable
from typing import Any

from ..errors import CompileError
from .base import DAGNode, DataflowNode
from .regions import Region, users_line


class ConditionNode(DataflowNode):
    """Its argument is the test."""


class ChoiceNode(DataflowNode):
    """A whole cond. Its arguments are the condition, and then what each branch returned."""

    def __init__(
        self, branches: tuple[Region, Region], if_true: tuple[Any, ...], if_false: tuple[Any, ...]
    ) -> None:
        super().__init__("cond", (branches[0].entry, *if_true, *if_false))
        self._branches = branches
        self._size = len(if_true)


class ChosenNode(DataflowNode):
    """One value of a cond, from whichever branch ran."""

    _must_be_used = False

    def __init__(self, choice: ChoiceNode, index: int) -> None:
        super().__init__("cond" if choice._size == 1 else f"cond[{index}]", (choice,))
        self._index = index

    def _origins(self) -> list[DAGNode]:
        return [self, *self._operands()]


def cond(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Run one of two branches, as `test` is true or false when the graph runs.

    Each branch is a function of no arguments that binds steps. It returns a node, a constant or a
    tuple of them, in the same shape as the other. The result has a node for each value.
    """
    for name, branch in (("if_true", if_true), ("if_false", if_false)):
        if isinstance(branch, DAGNode) or not callable(branch):
            raise TypeError(
                f"{name} must be a function that binds the branch's steps, such as "
                f"`lambda: actor.method.bind(x)`, not {branch!r}"
            )
    condition = ConditionNode("test", (test,))
    branches = Region(condition, True), Region(condition, False)
    with branches[0]:
        first = if_true()
    with branches[1]:
        second = if_false()
    if _shape(first) != _shape(second):
        raise CompileError(
            f"the branches of cond ({users_line()}) must return the same shape, but one returns "
            f"{_shape(first)} and the other {_shape(second)}"
        )
    if type(first) is not tuple:
        return ChosenNode(ChoiceNode(branches, (first,), (second,)), 0)
    choice = ChoiceNode(branches, first, second)
    return tuple(ChosenNode(choice, index) for index in range(len(first)))


def _shape(returned: Any) -> str:
    return f"a tuple of {len(returned)}" if type(returned) is tuple else "one value"
