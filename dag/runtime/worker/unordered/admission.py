"""Keeps a loop to `max_active` executions.

A place is free once every actor of the loop has ended its blocks and dropped its state. Each tells
the loop's leader so for every execution, whether or not that ever had a place.
"""

from collections import Counter
from collections.abc import Callable

from ....compiler.mailbox import Scope

EXITED = "exited"


class Admission:
    """One actor's part in one loop."""

    def __init__(self, scope: Scope, blocks: int, tell_leader: Callable[[int], None]) -> None:
        self._scope, self._blocks, self._tell_leader = scope, blocks, tell_leader
        self._ended_blocks: Counter[int] = Counter()
        # Only the leader uses the rest.
        self._exits: Counter[int] = Counter()
        self._active: set[int] = set()
        self._waiting: dict[int, Callable[[], None]] = {}

    def queue(self) -> tuple[list[int], list[int]]:
        """The executions that have a place, and those that wait for one. For any thread."""
        return sorted(self._active), list(self._waiting)

    def on_block_ended(self, execution: int) -> None:
        self._ended_blocks[execution] += 1
        if self._ended_blocks[execution] == self._blocks:
            del self._ended_blocks[execution]
            self._tell_leader(execution)

    def try_enter(self, execution: int, enter_later: Callable[[], None]) -> bool:
        if len(self._active) == self._scope.max_active:
            self._waiting[execution] = enter_later
            return False
        self._active.add(execution)
        return True

    def on_exited(self, execution: int) -> None:
        self._exits[execution] += 1
        if self._exits[execution] < len(self._scope.parties):
            return
        del self._exits[execution]
        self._waiting.pop(execution, None)
        if execution in self._active:
            self._active.remove(execution)
            if self._waiting:
                self._active.add(first := next(iter(self._waiting)))
                self._waiting.pop(first)()
