"""Messages whose ObjectRefs and actor handles wait in the ref registry, under a key.

Only `Fetchable.fetch` waits for Ray. The rest is safe on the control and relay threads.
"""

import os
import uuid
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack

from .._native._core import RingClosed, RingReader, unfetched_finalizer
from ..platform import current_host
from ..platform.store import current_job
from . import wire

#: The first frame of each message that a reader has done with.
_dropped: deque[bytes] = deque()
os.register_at_fork(after_in_child=_dropped.clear)


def new_namespace() -> str:
    """For messages whose references are kept for as long as this process's job runs, whichever
    job sends them."""
    return f"{uuid.uuid4().hex}@{current_job() or ''}"


def ref_key_frame(ref_key: list[str]) -> bytes:
    return bytes([wire.REF_KEY, *msgpack.packb(ref_key)])


def read_ref_key(message: list[Any]) -> list[str]:
    return list(wire.read_header(message[0], wire.REF_KEY, str, str))


class Registered(list[Any]):
    """Such a message, as its writer has it."""


class Fetchable(list[Any]):
    """Such a message, as a reader has it. The C core builds these, so it has no constructor."""

    references: list[Any] | None = None
    #: Whether some thread has begun to fetch them, or is about to.
    is_wanted = False
    # Python would ignore a Ctrl-C that came in a finalizer of its own.
    __del__ = unfetched_finalizer(_dropped.append)

    def fetch(self) -> list[Any]:
        """It may be interrupted and repeated, and called by several threads at once."""
        self.is_wanted = True
        if self.references is None:
            try:
                references = current_host().ref_registry.fetch(read_ref_key(self))
            except RuntimeError:
                if self.references is None:  # or another thread has had them, and released them
                    raise
            else:
                if vars(self).setdefault("references", references) is references:
                    drop_fetches(self, 1)
                    release_dropped()
        assert self.references is not None
        return self.references

    def fetch_in_background(self) -> None:
        if not self.is_wanted:
            self.is_wanted = True
            current_host().call_in_background(partial(_fetch_if_held, weakref.ref(self)))


def _fetch_if_held(message: weakref.ref[Fetchable]) -> None:
    """A fetch may be queued for long, and must not keep a dropped message's memory meanwhile."""
    if (held := message()) is not None:
        held.fetch()


def drop_fetches(message: list[Any], readers: int) -> None:
    """For a message that this many readers have done with. Raises ValueError without a ref key."""
    _dropped.extend([ref_key_frame(read_ref_key(message))] * readers)


def release_dropped() -> None:
    if not _dropped:
        return
    if (host := current_host()).reference_types:
        host.call_in_background(_release_all)
    else:
        _dropped.clear()


def _release_all() -> None:
    """In one call, however many have been dropped since it was queued."""
    ref_keys = []
    while _dropped:
        with suppress(IndexError, ValueError):  # another thread was quicker, or it is malformed
            ref_keys.append(read_ref_key([_dropped.popleft()]))
    current_host().ref_registry.release(ref_keys)


def discard_unread(ring: RingReader) -> None:
    """For a reader that is leaving. The writer may not be there to free the references."""
    with suppress(RingClosed):
        while ring.has_message:
            with suppress(MemoryError, ValueError):
                ring.receive(0)
    release_dropped()


def expire(namespace: str) -> None:
    """Free its references, once readers that still live have had time to fetch them."""
    if (host := current_host()).reference_types:
        host.ref_registry.expire(namespace)


def expire_except(namespace: str, kept: Iterable[Fetchable]) -> None:
    """Fetch the references of `kept`, and then free the rest. If a fetch fails, they all stay."""
    host, left = current_host(), deque(map(weakref.ref, kept))

    def step() -> None:  # one call at a time, so that Ray can be shut down in between
        if left:
            _fetch_if_held(left.popleft())
            host.call_in_background(step)
        else:
            host.ref_registry.expire(namespace, at_once=True)

    if host.reference_types:
        host.call_in_background(step)
