"""This process's pinned host memory, which a device can copy to and from while the host goes on.

Places are cut one after another from a few blocks. A block starts afresh once none of its places is
held and all of its copies have finished. Blocks are kept for good: torch would keep them pinned
anyway, and to unpin memory waits for the whole device.
"""

import os
import threading
from bisect import insort
from importlib import import_module
from typing import Any
from weakref import ref

from .context import device_module

#: The smallest block. All are powers of two, to which torch would round them up.
BLOCK_BYTES = 32 << 20
#: Of all blocks together.
LIMIT_BYTES = 512 << 20
_ALIGNMENT = 256


class _Block:
    def __init__(self, size: int) -> None:
        torch = import_module("torch")
        with torch.inference_mode(False):  # or it could be written only in that mode
            self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.size, self.used = size, 0
        #: Not a WeakSet, whose callback is Python code, and would swallow a Ctrl-C.
        self.places: set[ref[Place]] = set()
        #: By stream, an event that follows its last copy.
        self.copied: dict[Any, Any] = {}

    def make_room(self, size: int) -> bool:
        if self.used + size <= self.size:
            return True
        if size > self.size or self.places or not all(e.query() for e in self.copied.values()):
            return False
        self.copied.clear()
        self.used = 0
        return True


class Place:
    """Bytes of a block, which nobody else gets while this object lives."""

    def __init__(self, block: _Block, size: int) -> None:
        self._block = block
        #: A tensor. To hold it does not hold the place.
        self.bytes = block.memory[block.used : block.used + size]
        block.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        block.places.add(ref(self, block.places.discard))

    def copy(self, target: Any, source: Any) -> Any:
        """Start a copy between `bytes` and a device, and return the stream that it is on. The place
        may be dropped before the copy ends."""
        device = (source if target is self.bytes else target).device
        module, copied = device_module(device.type), self._block.copied
        stream = module.current_stream(device)
        event = copied.get(stream) or copied.setdefault(stream, module.Event())
        try:
            target.copy_(source, non_blocking=True)
        finally:
            event.record(stream)
        return stream


_lock = threading.RLock()
#: The smallest first.
_blocks: list[_Block] = []


def take(size: int) -> Place | None:
    """It never waits. None means that no more memory may be pinned, or can be."""
    with _lock:
        for block in _blocks:
            if block.make_room(size):
                return Place(block, size)
        block_size = max(BLOCK_BYTES, 1 << (size - 1).bit_length())
        if block_size + sum(block.size for block in _blocks) > LIMIT_BYTES:
            return None
        try:
            block = _Block(block_size)
        except RuntimeError:  # the system has a limit of its own
            return None
        insort(_blocks, block, key=lambda block: block.size)
        return Place(block, size)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
