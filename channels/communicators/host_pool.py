"""Private memory for large results. Fresh pages take several times longer to fill than used
ones, and malloc gives large blocks back to the kernel at once."""

import mmap
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ..shm import memory
from ..shm._core import Span, span_at

__all__ = ["HostPool"]


class HostPool:
    """It takes no lock, because a block comes back from a finalizer, on any thread."""

    def __init__(self) -> None:
        #: By size, oldest first, each with when it came back.
        self._idle: dict[int, deque[tuple[float, _Block]]] = defaultdict(deque)

    def take(self, size: int) -> Span:
        """The block is used again only when the last view of this has gone."""
        step = 1 << max(size.bit_length() - 3, 0)  # four sizes to each doubling
        rounded = -(-size // step) * step
        idle = self._idle[rounded]
        try:
            block = idle.pop()[1]
        except IndexError:
            block = _Block(rounded)
        return span_at(block.address, size, _Loan(self, rounded, block))

    def trim(self) -> None:
        oldest = time.monotonic() - memory.IDLE_SECONDS
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while idle[0][0] < oldest:
                    idle.popleft()

    def close(self) -> None:
        """Blocks that are out are freed as they come back."""
        self._idle.clear()


class _Block:
    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
        with suppress(OSError):  # a kernel without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data


class _Loan:
    __slots__ = ("_block", "_pool", "_size")

    def __init__(self, pool: HostPool, size: int, block: _Block) -> None:
        self._pool, self._size, self._block = pool, size, block

    def __del__(self, now: Callable[[], float] = time.monotonic) -> None:
        idle = self._pool._idle.get(self._size)
        if idle is not None:
            idle.append((now(), self._block))
