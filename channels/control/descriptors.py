"""Descriptors that close themselves, and that a forked child does not keep.

A child that kept its parent's end of a connection would hide the parent's death.
"""

import errno
import os
import resource
import socket
import weakref
from typing import TypeVar


class Descriptor:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        _open.add(self)

    def fileno(self) -> int:
        return self._fd

    def close(self, _close: object = os.close) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            _close(fd)  # type: ignore[operator]  # bound early, to work at interpreter exit

    __del__ = close


_open: "weakref.WeakSet[Descriptor | socket.socket]" = weakref.WeakSet()
_Socket = TypeVar("_Socket", bound=socket.socket)


def not_inherited(sock: _Socket) -> _Socket:
    _open.add(sock)
    return sock


def new_eventfd() -> Descriptor:
    return Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))


def explain(error: OSError) -> OSError:
    """Name the limit, if that is what `error` is about."""
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        advice = f"process {os.getpid()} has reached its limit of {limit} open files (ulimit -n)"
        return OSError(errno.EMFILE, advice)
    if error.errno == errno.EFBIG:
        return OSError(errno.EFBIG, "shared memory is over the file size limit (ulimit -f)")
    return error


def _close_all() -> None:
    for descriptor in list(_open):
        descriptor.close()


os.register_at_fork(after_in_child=_close_all)
