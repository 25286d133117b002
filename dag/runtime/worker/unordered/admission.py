"""Keeps a loop to `max_active` executions.

A place is free once every actor of the loop has ended its blocks and dropped its state. Each tells
the loop's leader so for every execution, whether or not that ever had a place. A replica
may never do so. So with replicas the driver also tells the leader when an execution is over.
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
        #: Each with its priority, oldest first.
        self._waiting: dict[int, tuple[int, Callable[[], None]]] = {}
        self._priorities: Counter[int] = Counter()

    def queue(self) -> tuple[list[int], list[int]]:
        """The executions that have a place, and those that wait for one. For any thread."""
        waiting = self._waiting.copy()
        return sorted(self._active), sorted(waiting, key=lambda one: -waiting[one][0])

    def on_block_ended(self, execution: int) -> None:
        self._ended_blocks[execution] += 1
        if self._ended_blocks[execution] == self._blocks:
            del self._ended_blocks[execution]
            self._tell_leader(execution)

    def try_enter(self, execution: int, priority: int, enter_later: Callable[[], None]) -> bool:
        if len(self._active) == self._scope.max_active:
            self._waiting[execution] = priority, enter_later
            self._priorities[priority] += 1
            return False
        self._active.add(execution)
        return True

    def on_exited(self, execution: int) -> None:
        self._exits[execution] += 1
        if self._exits[execution] == len(self._scope.parties):
            self.release(execution)

    def has(self, execution: int) -> bool:
        return execution in self._active or execution in self._waiting

    def release(self, execution: int) -> None:
        """It may be repeated."""
        self._exits.pop(execution, None)
        if execution in self._waiting:
            self._stop_waiting(execution)
        if execution in self._active:
            self._active.remove(execution)
            if self._waiting:
                highest = max(self._priorities)
                first = next(one for one, entry in self._waiting.items() if entry[0] == highest)
                self._active.add(first)
                self._stop_waiting(first)()

    def _stop_waiting(self, execution: int) -> Callable[[], None]:
        priority, enter = self._waiting.pop(execution)
        self._priorities[priority] -= 1
        if not self._priorities[priority]:
            del self._priorities[priority]
        return enter
