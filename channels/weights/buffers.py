"""The shared memory of segments. Each process of a channel holds all its host's buffers, so they
outlive their writers, and later versions reuse them.

A buffer begins with the *stamp* of the segment that it holds. Whoever reads takes a shared `flock`
and then checks the stamp. Whoever would overwrite or empty it needs the exclusive lock, and does
without the buffer if that is taken. So nobody waits, and the kernel undoes a dead process's locks.
"""

import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from .._native._core import memfd_create
from ..control.descriptors import Descriptor, naming_limits
from ..finalizers import on_collection
from ..transport.shm import memory

_PREFIX = "tensorwire-weights-"
_STAMP_BYTES = 8


def new_stamp() -> int:
    return 1 + secrets.randbits(62)


def _reopen(descriptor: Descriptor) -> Descriptor:
    """Unlike a duplicate, it has locks of its own."""
    return Descriptor.opened(os.open, f"/proc/self/fd/{descriptor.fileno()}", os.O_RDWR)


class Buffer:
    """For any thread. It is closed when it is collected, so no thread can find it closed."""

    def __init__(self, name: str, descriptor: Descriptor) -> None:
        self.name, self._descriptor = name, descriptor
        self._mapping: mmap.mmap | None = None

    @classmethod
    def new(cls) -> "Buffer":
        name = secrets.token_hex(8)
        return cls(name, Descriptor.opened(memfd_create, _PREFIX + name))

    @classmethod
    def open(cls, name: str, pid: int, fd: int) -> "Buffer":
        """From another process, even a paused one. Raises OSError if that no longer has it."""
        # O_PATH, as the number may be another file's by now, and opening some has effects.
        with closing(Descriptor.opened(os.open, f"/proc/{pid}/fd/{fd}", os.O_PATH)) as path:
            if not os.readlink(f"/proc/self/fd/{path.fileno()}").startswith(
                f"/memfd:{_PREFIX}{name}"
            ):
                raise FileNotFoundError(f"process {pid} has closed the buffer")
            return cls(name, _reopen(path))

    def fileno(self) -> int:
        return self._descriptor.fileno()

    @property
    def stamp(self) -> int:
        return int.from_bytes(os.pread(self.fileno(), _STAMP_BYTES, 0), "little")

    @stamp.setter
    def stamp(self, stamp: int) -> None:
        os.pwrite(self.fileno(), stamp.to_bytes(_STAMP_BYTES, "little"), 0)

    def _lock(self, mode: int) -> Descriptor | None:
        with naming_limits():
            lock = _reopen(self._descriptor)
        try:
            fcntl.flock(lock.fileno(), mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return lock

    def lease(self, stamp: int) -> Descriptor | None:
        """The segment stays while the result, or a mapping of it, is held. None if it has gone."""
        lock = self._lock(fcntl.LOCK_SH)
        return lock if lock is not None and self.stamp == stamp else None

    def mapping(self, nbytes: int, flags: int = 0) -> mmap.mmap:
        """Only under a lock. It is kept, as filling its page tables costs as much as a copy."""
        if (mapping := self._mapping) is None or len(mapping) < nbytes:
            mapping = self._mapping = mmap.mmap(self.fileno(), nbytes, mmap.MAP_SHARED | flags)
        return mapping

    def _resize(self, nbytes: int) -> None:
        size = os.fstat(self.fileno()).st_size
        if nbytes > size:
            memory.admit(nbytes - size, "a version of the weights")
            os.posix_fallocate(self.fileno(), size, nbytes - size)
        elif nbytes < size:
            os.ftruncate(self.fileno(), nbytes)

    def empty(self) -> None:
        """Return its memory now, though a paused process or a forked child may still hold it."""
        with suppress(OSError):
            if (lock := self._lock(fcntl.LOCK_EX)) is not None:
                with closing(lock):
                    self._free_pages()

    def _free_pages(self) -> None:
        """Not by truncating: a traceback may hold views of it, and printing them would crash."""
        with suppress(OSError, ValueError), mmap.mmap(self.fileno(), 0) as whole:
            whole.madvise(mmap.MADV_REMOVE)


class Holdings:
    """The buffers that one process holds. `add` and `keep_only` are for the reactor's thread."""

    def __init__(self) -> None:
        self.held: dict[str, Buffer] = {}
        #: Those that are being written, and that the coordinator has yet to list.
        self._new: dict[str, weakref.ref[Buffer]] = {}

    def add(self, listed: Mapping[str, Iterable[Any]]) -> dict[str, int]:
        """Each is given with its holders. Returns the descriptors of those that are new."""
        opened = {name: self._open(name, listed[name]) for name in listed.keys() - self.held.keys()}
        new = {name: buffer for name, buffer in opened.items() if buffer is not None}
        self.held = self.held | new
        return {name: buffer.fileno() for name, buffer in new.items()}

    def keep_only(self, names: Container[str]) -> None:
        before = self.held
        self.held = {name: buffer for name, buffer in before.items() if name in names}
        for name in before.keys() - self.held.keys():
            before[name].empty()

    def descriptors(self) -> dict[str, int]:
        return {name: buffer.fileno() for name, buffer in self.held.items()}

    def _open(self, name: str, holders: Iterable[Any]) -> Buffer | None:
        if (ref := self._new.get(name)) is not None and (buffer := ref()) is not None:
            return buffer
        for pid, fd, *_ in holders:
            with suppress(OSError):
                return Buffer.open(name, pid, fd)
        return None

    @contextmanager
    def filling(self, spare: str | None, stamp: int, nbytes: int) -> Iterator[tuple[Buffer, Any]]:
        """A buffer for a segment, and its memory. It is the spare, unless that is in use."""
        buffer = self.held.get(spare or "")
        with naming_limits():
            while buffer is None or (lock := buffer._lock(fcntl.LOCK_EX)) is None:
                buffer = Buffer.new()
                forget = partial(self._new.pop, buffer.name, None)
                self._new[buffer.name] = on_collection(buffer, forget)
        with closing(lock):
            with naming_limits():
                buffer._resize(nbytes)
                buffer.stamp = 0
                mapping = buffer.mapping(nbytes, mmap.MAP_POPULATE)
            try:
                yield buffer, mapping
            except BaseException:
                buffer._free_pages()  # the traceback holds it, perhaps for long
                raise
            buffer.stamp = stamp
            fcntl.flock(lock.fileno(), fcntl.LOCK_UN)  # a fork may have a duplicate just now
