"""Private memory for large results. Fresh pages take several times longer to fill than used
ones, and malloc gives large blocks back to the kernel at once."""

import mmap
import time
import weakref
from collections import defaultdict, deque
from contextlib import suppress

import numpy as np

from ..._native._core import Span, span_at
from ...transport.shm import memory

__all__ = ["HostPool"]

_LOOSEST_FIT = 1.75


class HostPool:
    """It takes no lock, because a block comes back on any thread. No Python code runs as it does,
    since a Ctrl-C that was pending would be raised there, and lost."""

    def __init__(self) -> None:
        #: By size, oldest first, each with when it was found to be back.
        self._idle: dict[int, deque[tuple[float, _Block]]] = defaultdict(deque)
        self._lent: dict[weakref.ref[_Loan], _Block] = {}
        self._ended: deque[weakref.ref[_Loan]] = deque()
        self._is_closed = False

    def take(self, size: int) -> Span:
        """The block is used again only when the last view of this has gone."""
        self._take_back()
        block = self._find(size)
        loan = _Loan(block)
        self._lent[weakref.ref(loan, self._ended.append)] = block
        if self._is_closed:  # perhaps meanwhile, and nobody would take this block back
            self.close()
        return span_at(block.address, size, loan)

    def _find(self, size: int) -> "_Block":
        """As in the pool of shared memory, a block that is a little too large will do, and a new
        one replaces one that is a little too small. So sizes that vary do not pile up."""
        step = 1 << max(size.bit_length() - 3, 0)  # four sizes to each doubling
        rounded = -(-size // step) * step
        with suppress(IndexError):
            return self._idle[rounded].pop()[1]
        sizes = sorted(self._idle)
        fitting = [each for each in sizes if rounded < each <= _LOOSEST_FIT * rounded]
        outgrown = [each for each in sizes if each < rounded <= _LOOSEST_FIT * each]
        for each in (*fitting, *outgrown):
            with suppress(IndexError):
                block = self._idle[each].pop()[1]
                return block if each > rounded else _Block(rounded)
        return _Block(rounded)

    def trim(self) -> None:
        self._take_back()
        oldest = time.monotonic() - memory.IDLE_SECONDS
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while idle[0][0] < oldest:
                    idle.popleft()

    def close(self) -> None:
        """Blocks that are out are freed as they come back."""
        self._is_closed = True
        self._lent.clear()
        self._idle.clear()

    def _take_back(self) -> None:
        # Both pops are one step of the loop, so Ctrl-C cannot strand a block between them.
        with suppress(LookupError):
            for block in map(self._lent.pop, iter(self._ended.popleft, None)):
                if (idle := self._idle.get(block.size)) is not None:  # or it has just been closed
                    idle.append((time.monotonic(), block))


class _Block:
    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
        with suppress(OSError):  # a kernel without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data


class _Loan:
    """What a block's views hold. It keeps the block mapped if the pool goes first."""

    __slots__ = ("__weakref__", "_block")

    def __init__(self, block: _Block) -> None:
        self._block = block
