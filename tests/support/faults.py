"""Ways to harm a process, for the fault tests and the chaos run."""

import ctypes
import gc
import mmap
import os
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from . import leaks

MB = 1 << 20
_PR_SET_DUMPABLE = 4


def exit_actor():
    import ray

    ray.actor.exit_actor()


def crash():
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # no core file
    ctypes.string_at(0)


def fatal_to_copy():
    """An array with an unreadable page, so that its writer crashes half way through it."""
    array = np.frombuffer(mmap.mmap(-1, 8 * MB), np.uint8)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_DUMPABLE, 0)
    libc.mprotect(ctypes.c_void_p(array.ctypes.data + 4 * MB), 1, 0)
    return array


def larger_than_any_machine():
    """Its pages are never touched, so it costs nothing until it is copied."""
    return np.frombuffer(mmap.mmap(-1, 8 << 40, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)


class Unloadable:
    """Pickles well. Loading it raises ValueError, or ends the process."""

    def __init__(self, fatal=False):
        self.fatal = fatal

    def __reduce__(self):
        return (os._exit, (1,)) if self.fatal else (int, ("not a number",))


@contextmanager
def stopped(pid):
    def states():
        for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
            with suppress(OSError):  # the thread has ended
                yield stat.read_text().rpartition(")")[2].split()[0]

    os.kill(pid, signal.SIGSTOP)
    try:
        leaks.eventually(lambda: set(states()) == {"T"})  # threads run on for a moment
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def no_collections():
    """Python ignores an interrupt that lands in a finalizer or a callback of the collector."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def limited(pid, which, value):
    before = resource.prlimit(pid, which)
    resource.prlimit(pid, which, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, which, before)


def out_of_descriptors(pid, spare=0):
    """Ray's own calls stall while a process has none, so make none meanwhile."""
    in_use = {int(path.rpartition("/")[2]) for path in leaks.descriptors(pid)}
    free = sorted(set(range(len(in_use) + spare + 1)) - in_use)
    return limited(pid, resource.RLIMIT_NOFILE, free[spare])


def in_a_child(check):
    """Fork, and return a function that lets the child run `check` and says whether it passed."""
    wait_end, go_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(go_end)
            os.read(wait_end, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    os.close(wait_end)

    def finish():
        os.write(go_end, b"!")
        os.close(go_end)
        return os.waitpid(pid, 0)[1] == 0

    return finish
