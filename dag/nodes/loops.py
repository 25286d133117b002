"""`Loop`, and the nodes that it is made of."""

from collections.abc import Sequence
from typing import Any

from ...channels.arguments import check_count
from ..errors import CompileError
from .base import DataflowNode
from .regions import Region, current_region, users_line

_OMITTED: Any = object()


class LoopNode(DataflowNode):
    """Its arguments are the initial state. A graph that has any part of a loop has all of it."""

    def __init__(
        self, initial: Sequence[Any], max_active: int | None, max_turns: int | None
    ) -> None:
        super().__init__("Loop", initial)
        self._max_active = max_active
        self._max_turns = max_turns
        self._body = Region(self)
        self._state = tuple(StateNode(self, index) for index in range(len(initial)))
        self._repeat: RepeatNode | None = None


class StateNode(DataflowNode):
    """One value of a loop's state, in each turn."""

    _must_be_used = False

    def __init__(self, loop: LoopNode, index: int) -> None:
        super().__init__(f"state[{index}]", (loop,))
        self._region = loop._body
        self._index = index


class RepeatNode(DataflowNode):
    """Its arguments are the next state. Its one keyword, if it has one, is `until`."""


class Loop:
    """Steps that are bound in its `with` block run once in each turn.

    `state` has a node for each of `initial`. A node of the block that is used after it is a
    stream, with an item from each turn. At most `max_active` executions are in the loop at once,
    and turn number `max_turns` is the last.
    """

    def __init__(
        self, *initial: Any, max_active: int | None = None, max_turns: int | None = None
    ) -> None:
        if max_active is not None:
            max_active = check_count(max_active, "max_active")
        if max_turns is not None:
            max_turns = check_count(max_turns, "max_turns")
        self._node = LoopNode(initial, max_active, max_turns)
        self._was_entered = False

    @property
    def state(self) -> tuple[StateNode, ...]:
        """`initial` in the first turn, and then what `repeat` was given."""
        return self._node._state

    def repeat(self, *next_state: Any, until: Any = _OMITTED) -> None:
        """Give the state of the next turn. The turn in which `until` is true is the last."""
        loop, here = self._node, f"repeat() ({users_line()})"
        if current_region() is not loop._body:
            raise CompileError(f"{here} must be called in its loop's block, outside any branch")
        if loop._repeat is not None:
            raise CompileError(f"{here} was called already for this loop, at {loop._repeat._line}")
        if len(next_state) != len(loop._state):
            raise CompileError(
                f"{here} needs a value for each of the loop's {len(loop._state)} initial ones, "
                f"and was given {len(next_state)}"
            )
        loop._repeat = RepeatNode(
            "repeat", next_state, {} if until is _OMITTED else {"until": until}
        )

    def __enter__(self) -> "Loop":
        if self._was_entered or current_region() is not self._node._region:
            raise CompileError(
                f"a Loop is entered once, where it is made; write `with Loop(...) as loop` "
                f"({users_line()})"
            )
        self._was_entered = True
        self._node._body.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._node._body.__exit__()
