"""Which executions of an ordered graph an actor has been told to skip."""

import heapq
from collections.abc import Iterable
from functools import cache

from ....channels._native._core import Latch
from ....channels.codec import Failure
from ....channels.imported import imported
from ....channels.platform.error_types import TaskCancelledError


class Cancellations:
    def __init__(self) -> None:
        #: A heap.
        self.numbers: list[int] = []
        #: Set while a step must be checked in Python before it is called.
        self.needs_check = Latch()
        self._is_stopped = False

    def add(self, numbers: Iterable[int]) -> None:
        """For any thread, as `stop` is."""
        for number in numbers:
            heapq.heappush(self.numbers, number)
        self.needs_check.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.needs_check.set()

    def includes(self, running: int) -> bool:
        """For the thread that runs the steps. It forgets the earlier executions."""
        while self.numbers:
            if (first := self.numbers[0]) >= running:
                return first == running
            heapq.heappop(self.numbers)
        self.needs_check.clear()
        if self.numbers or self._is_stopped:  # another thread may have set it just before
            self.needs_check.set()
        return False


@cache
def cancelled() -> Failure:
    """Takes the place of a skipped step's results. No caller sees it."""
    return Failure.of(TaskCancelledError(), "a cancelled execution")


def has_torch_peers() -> bool:
    """Whether steps here may call torch.distributed, whose peers would wait for a skipped call."""
    distributed = imported("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return False
    return bool(distributed.get_world_size() > 1)
