"""What this process and its descendants hold, as the kernel sees it."""

import gc
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from . import children

ARENA = "/memfd:tensorwire"
# Every kind that tensorwire opens. Ray's connections, which come and go, are TCP.
_KINDS = ("anon_inode:[eventfd]", "anon_inode:[eventpoll]", "anon_inode:[pidfd]", "pidfd:", "pipe:")


def _read(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def family(pid=None):
    """A process and all its descendants."""
    pids = [pid or os.getpid()]
    parents = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        if fields := _read(f"/proc/{entry}/stat").rpartition(")")[2].split():
            parents.setdefault(int(fields[1]), []).append(int(entry))
    for member in pids:
        pids.extend(parents.get(member, ()))
    return pids


def descriptors(pid="self"):
    """What each open descriptor refers to, by its path in /proc."""
    found = {}
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found[f"/proc/{pid}/fd/{name}"] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def our_kinds(pid="self"):
    """How many descriptors a process has, of each kind that tensorwire could have opened."""
    unix = {f"socket:[{line.split()[6]}]" for line in _read("/proc/net/unix").splitlines()[1:]}
    counts = Counter()
    for target in descriptors(pid).values():
        kind = "unix socket" if target in unix else None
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


def snapshot():
    held = our_kinds()
    held["pipe:"] -= len(children.permanent_descriptors() - {None})
    # Python only learns of Ray's native threads, as dummies, when they call into it.
    threads = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    held.update(f"thread {t.name}" for t in threads if not t.name.startswith("pytest"))
    for pid in family():
        held[f"arena descriptor in {pid}"] = sum(ARENA in t for t in descriptors(pid).values())
        held[f"arena mapping in {pid}"] = _read(f"/proc/{pid}/maps").count(ARENA)
    return held


def wait_for_release(before, seconds=30):
    """What is held beyond `before` after a generous wait; empty if nothing."""
    deadline = time.monotonic() + seconds
    while (leaked := snapshot() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    return dict(leaked)


def eventually(condition, seconds=60):
    """Wait for `condition` to give something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
