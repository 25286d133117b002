"""Descriptors that close themselves, and that a forked child does not keep.

A child that kept its parent's end of a connection would hide the parent's death.
"""

import errno
import os
import resource
import socket
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

from .._native._core import Descriptor, Notifier

__all__ = ["Descriptor", "explain", "naming_limits", "new_eventfd", "new_notifier", "not_inherited"]

# Not a WeakSet, whose callback is Python code, and so would swallow Ctrl-C.
_sockets: set[weakref.ref[socket.socket]] = set()


def not_inherited(sock: socket.socket) -> socket.socket:
    _sockets.add(weakref.ref(sock, _sockets.discard))
    return sock


def new_eventfd() -> Descriptor:
    return Descriptor.opened(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)


def new_notifier() -> Notifier:
    """For this process alone."""
    with closing(new_eventfd()) as eventfd:
        return Notifier(eventfd.fileno())


def explain(error: OSError) -> OSError:
    """Name the limit, if that is what `error` is about."""
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        advice = f"process {os.getpid()} has reached its limit of {limit} open files (ulimit -n)"
        return OSError(errno.EMFILE, advice)
    if error.errno == errno.EFBIG:
        return OSError(errno.EFBIG, "shared memory is over the file size limit (ulimit -f)")
    return error


@contextmanager
def naming_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if (explained := explain(error)) is error or "ulimit" in str(error):
            raise
        raise explained from None


def _close_sockets() -> None:
    for ref in list(_sockets):
        if (sock := ref()) is not None:
            sock.close()


os.register_at_fork(after_in_child=_close_sockets)
