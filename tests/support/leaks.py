"""What this process and its descendants hold, as the kernel sees it."""

import gc
import os
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache, wraps

from . import children

ARENA = "/memfd:tensorwire"
# With sockets, every kind that tensorwire opens.
_KINDS = ("anon_inode:[eventfd]", "anon_inode:[eventpoll]", "anon_inode:[pidfd]", "pidfd:", "pipe:")

_parents = {}
_arenas_seen = {}
_python_tcp = set()


def _read(path):
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _parent(pid):
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else None


def family(pid=None, without=()):
    """A process and all its descendants, less those in `without` and their descendants."""
    global _parents
    alive = map(int, filter(str.isdigit, os.listdir("/proc")))
    known = _parents
    _parents = parents = {each: known[each] if each in known else _parent(each) for each in alive}
    offspring = {}
    for child, parent in parents.items():
        if child not in without:
            offspring.setdefault(parent, []).append(child)
    pids = [pid or os.getpid()]
    for member in pids:
        pids.extend(offspring.get(member, ()))
    return pids


def descriptors(pid="self"):
    """What each open descriptor refers to, by its path in /proc."""
    found = {}
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found[f"/proc/{pid}/fd/{name}"] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


@cache
def _note_tcp_sockets():
    """Ray's connections come and go, and are made in C++. Ours all begin as Python objects."""
    initialize = socket.socket.__init__

    @wraps(initialize)
    def noting(self, family=-1, type=-1, proto=-1, fileno=None):
        initialize(self, family, type, proto, fileno)
        # Of those that wrap a descriptor only `accept` names the family. Others may wrap Ray's.
        if (fileno is None or family != -1) and self.family in (socket.AF_INET, socket.AF_INET6):
            _python_tcp.add(f"socket:[{os.fstat(self.fileno()).st_ino}]")

    socket.socket.__init__ = noting


def our_kinds(pid="self"):
    """How many descriptors a process has, of each kind that tensorwire could have opened."""
    unix = {f"socket:[{line.split()[6]}]" for line in _read("/proc/net/unix").splitlines()[1:]}
    counts = Counter()
    for target in descriptors(pid).values():
        kind = "unix socket" if target in unix else "TCP socket" if target in _python_tcp else None
        counts[kind or next((k for k in (*_KINDS, ARENA) if target.startswith(k)), None)] += 1
    del counts[None]
    return counts


def shared_bytes(pids=None):
    """Memory in the arenas that these processes have open; by default, the whole family."""
    sizes = {}
    for pid in pids or family():
        for path, target in descriptors(pid).items():
            if target.startswith(ARENA):
                with suppress(OSError):
                    stat = os.stat(path)
                    sizes[stat.st_ino] = 512 * stat.st_blocks
    return sum(sizes.values())


def our_threads():
    return [thread.name for thread in threading.enumerate() if "tensorwire" in thread.name]


def _arenas(pid):
    """How many a process has open, and mapped. One that has not run since is not read again."""
    try:
        used = time.clock_gettime_ns(~pid << 3 | 2)  # the process's CPU clock
    except OSError:
        return 0, 0
    if (seen := _arenas_seen.get(pid)) is None or seen[0] != used:
        opened = sum(ARENA in target for target in descriptors(pid).values())
        seen = _arenas_seen[pid] = used, opened, _read(f"/proc/{pid}/maps").count(ARENA)
    return seen[1:]


def snapshot(without=()):
    """This process's threads and descriptors, and the arenas of `family(without=without)`."""
    _note_tcp_sockets()
    held = our_kinds()
    held["pipe:"] -= len(children.permanent_descriptors() - {None})
    # Python only learns of Ray's native threads, as dummies, when they call into it.
    threads = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    held.update(f"thread {t.name}" for t in threads if not t.name.startswith("pytest"))
    for pid in family(without=without):
        held[f"arena descriptor in {pid}"], held[f"arena mapping in {pid}"] = _arenas(pid)
    return held


def wait_for_release(before, seconds=30, without=()):
    """What is held beyond `before` after a generous wait; empty if nothing."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while (leaked := snapshot(without) - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(pause := min(2 * pause, 0.1))
    return dict(leaked)


def eventually(condition, seconds=60):
    """Wait for `condition` to give something true, and return that."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause := min(2 * pause, 0.02))
    return result
