"""Both sides of the C core in one process, for tests that drive `_core` directly."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from tensorwire.channels._native import _core
from tests.support.leaks import eventually

DEADLINE = 120
BLOCK = _core.LEASE_MIN_BYTES
MB = 1 << 20


class Tracked(list):
    pass


def new_notifier():
    fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    try:
        return _core.Notifier(fd)
    finally:
        os.close(fd)


class Ring:
    """An arena with one ring, and every member's attachment."""

    def __init__(
        self,
        capacity=4,
        readers=1,
        budget=2**60,
        notifiers=None,
        admit=id,
        tracked=Tracked,
        alarm=(),
    ):
        members = range(readers + 1)
        self.notifiers = notifiers or tuple(new_notifier() for _ in members)
        fd = _core.create_arena(len(members), ((capacity, tuple(members[1:])),))
        self.file = open(fd, "rb", buffering=0)  # noqa: SIM115
        self.arenas = [_core.Arena(fd, member, self.notifiers, admit) for member in members]
        self.writer = _core.RingWriter(self.arenas[0], 0, budget, *alarm)
        self.readers = [_core.RingReader(arena, 0, tracked) for arena in self.arenas[1:]]
        self.reader = self.readers[0]
        self._empty = self._resident()

    def _resident(self):
        return 512 * os.fstat(self.file.fileno()).st_blocks

    @property
    def megabytes(self):
        """What the blocks take, to the nearest."""
        return round((self._resident() - self._empty) / MB)

    def pass_on(self, message):
        assert self.writer.send(message, DEADLINE)
        return self.reader.receive(DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for arena in self.arenas:
            arena.leave()
        for notifier in self.notifiers:
            notifier.close()
        self.file.close()


def read_in_c(message):
    """What the core's own loader makes of a pickle, or NotImplemented if it declines."""
    slots = [None]
    with Ring() as ring:
        ring.writer.send(message)
        _core.reading(ring.reader, lambda _: NotImplemented, 0, None)(slots)
    return slots[0]


def start(function, *args):
    """Run in a thread. The future has that thread as `thread`."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def start_asleep(function, *args):
    """Like `start`, and return once the thread is asleep in the kernel.

    The caller gives up the GIL between looks, so that is not what the thread is waiting for.
    """
    future = start(function, *args)
    stat = Path(f"/proc/self/task/{future.thread.native_id}/stat")
    looks = []

    def is_asleep():
        assert not future.done(), f"it did not wait, but gave {future.result()!r}"
        looks.append(stat.read_text().rpartition(")")[2].split()[0])
        return looks[-3:] == ["S"] * 3

    eventually(is_asleep)
    return future


def isolated(function, **environment):
    """Run a module-level function in a new process: it may change limits, crash or spin."""
    code = f"from {function.__module__} import {function.__name__} as f; f()"
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    assert "SystemError" not in done.stderr
    return done.stdout.strip()
