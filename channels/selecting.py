"""Waiting for any of several channels and descriptors."""

from collections.abc import Iterable
from typing import Any, TypeVar

from ._native import _core
from .arguments import Deadline, check_timeout
from .channel import Channel
from .errors import ChannelBrokenError, ChannelClosedError, ChannelTimeoutError
from .standalone.origin import READ
from .transport.shm.async_wait import wait_async

__all__ = ["wait_any", "wait_any_async"]

_Source = TypeVar("_Source")
_SHUT = (ChannelClosedError, ChannelBrokenError)


class _Sources:
    """What `wait_any` was given, with the ring or the descriptor behind each."""

    def __init__(self, sources: Iterable[Any]) -> None:
        if isinstance(sources, Channel) or hasattr(sources, "fileno"):
            raise TypeError(f"sources must be a list; iterating over {sources!r} would read it")
        self._sources = list(sources)
        if not self._sources:
            raise ValueError("there is nothing to wait for: sources is empty")
        self._keys = [s if isinstance(s, Channel) else _descriptor(s) for s in self._sources]
        self.unjoined = [k for k in self._keys if isinstance(k, Channel) and k._reader is None]
        #: Channels that ended before this process could join them.
        self.shut: set[Channel] = set()

    def resolve(self) -> tuple[tuple[Any, ...], list[_core.Notifier | int]]:
        """What to wait on, and what wakes it. Call after joining."""
        self._waitables: list[Any] = []
        targets: list[_core.Notifier | int] = []
        for key in self._keys:
            if isinstance(key, int):
                self._waitables.append(key)
                targets.append(key)
            elif key._reader is not None:
                self._waitables.append(key._reader.ring)
                targets.append(key._reader.notifier)
            else:
                self._waitables.append(latch := _core.Latch())
                if key in self.shut:
                    latch.set()
        return tuple(self._waitables), targets

    def ready(self) -> list[Any]:
        pairs = zip(self._sources, self._waitables, strict=True)
        return [source for source, waitable in pairs if _core.wait((waitable,), 0) is not None]


def _descriptor(source: Any) -> int:
    fd = source.fileno() if hasattr(source, "fileno") else source
    if not isinstance(fd, int) or isinstance(fd, bool) or fd < 0:
        raise TypeError(f"can wait for a Channel or an open file descriptor, not {source!r}")
    return fd


def wait_any(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """The sources that can be read without waiting; empty if time runs out first.

    A source is a Channel, which this process joins as a reader, or a descriptor or an object
    with `fileno`. A closed or broken channel counts as ready: reading it raises at once.
    """
    deadline = Deadline(check_timeout(timeout))
    watched = _Sources(sources)
    for channel in watched.unjoined:
        try:
            channel._join(READ, deadline)
        except _SHUT:
            watched.shut.add(channel)
        except ChannelTimeoutError:
            break  # time is up, but the others may be ready
    waitables, _ = watched.resolve()
    while _core.wait(waitables, deadline.left()) is not None:
        if ready := watched.ready():
            return ready
    return []


async def wait_any_async(sources: Iterable[_Source], timeout: float | None = None) -> list[_Source]:
    """`wait_any` for asyncio."""
    deadline = Deadline(check_timeout(timeout))
    watched = _Sources(sources)
    for channel in watched.unjoined:
        try:
            await channel._join_async(READ, deadline)
        except _SHUT:
            watched.shut.add(channel)
        except ChannelTimeoutError:
            break
    waitables, targets = watched.resolve()
    while True:
        await wait_async(waitables, targets, deadline.left())
        if (ready := watched.ready()) or deadline.passed:
            return ready
