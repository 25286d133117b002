"""Checks of the kernel, shared memory and this process's limits."""

import ctypes
import mmap
import os
import platform
import resource
from pathlib import Path

from .findings import Finding, failed, ok, size, warning
from .software import names_in

#: An arena starts at this size, and the self-test needs as much.
_LEAST_BYTES = 64 << 20
#: A few edges, each with the 256 MB that it may queue.
_AMPLE_MEMORY = 1 << 30
#: The kernel's default, which has room for the values that a process may use in place.
_AMPLE_MAPPINGS = 65_530
#: Enough for a small graph beside Ray, and for one of 1,000 actors.
_LEAST_DESCRIPTORS, _AMPLE_DESCRIPTORS = 256, 8192
_SYS_PIDFD_OPEN = 434


def _opened(function: str, *arguments: object) -> int:
    """Through libc: `os` lacks these calls in conda's Pythons, and the core has its own check."""
    fd: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def kernel() -> Finding:
    name = f"{platform.system()} {platform.release()} on {platform.machine()}"
    try:
        os.close(_opened("syscall", _SYS_PIDFD_OPEN, os.getpid(), 0))
    except OSError:
        return warning(
            f"{name}, without pidfd_open, so a peer's death may be noticed late",
            "Use Linux 5.3 or later, and a sandbox that allows the call.",
        )
    return ok(name, version=platform.release())


def memfd() -> Finding:
    with open(_opened("memfd_create", b"doctor", 0), "r+b", buffering=0) as file:
        file.truncate(mmap.PAGESIZE)
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[0] = 1
    return ok("works, so channels need no room in /dev/shm")


def memory() -> Finding:
    headrooms = list(names_in("tensorwire.channels", "transport/shm/memory.py")["_headrooms"]())
    if not headrooms:
        return warning("unknown, so messages are not checked against it", "Mount /proc.")
    left, limit = min(headrooms)
    summary = f"{size(max(left, 0))} left under {limit}"
    if left >= _AMPLE_MEMORY:
        return ok(summary, available_bytes=left)
    severity = failed if left < _LEAST_BYTES else warning
    advice = "Free some, or raise the limit. A message that does not fit raises MemoryError."
    return severity(summary, advice, available_bytes=left)


def file_size() -> Finding:
    return _unlimited(resource.RLIMIT_FSIZE, "-f", "It caps a graph's shared memory.")


def address_space() -> Finding:
    return _unlimited(
        resource.RLIMIT_AS, "-v", "Ray, CUDA and shared memory map far more than they use."
    )


def _unlimited(kind: int, flag: str, reason: str) -> Finding:
    limit = resource.getrlimit(kind)[0]
    if limit == resource.RLIM_INFINITY:
        return ok(f"unlimited (ulimit {flag})")
    severity = failed if limit < _LEAST_BYTES else warning
    advice = f"Run `ulimit {flag} unlimited` before Ray and your program start. {reason}"
    return severity(f"limited to {size(limit)} (ulimit {flag})", advice, limit=limit)


def mappings() -> Finding:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return ok("this kernel shows no vm.max_map_count")
    summary = f"{limit:,} (vm.max_map_count)"
    if limit >= _AMPLE_MAPPINGS:
        return ok(summary, limit=limit)
    advice = (
        f"Run `sysctl -w vm.max_map_count={_AMPLE_MAPPINGS}`. Each large value takes a mapping."
    )
    return warning(summary, advice, limit=limit)


def descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    summary = f"{soft:,} (ulimit -n)"
    if soft < min(hard, _AMPLE_DESCRIPTORS):
        summary += f", which ray.init() raises towards the hard limit of {hard:,}"
    if hard >= _AMPLE_DESCRIPTORS:
        return ok(summary, soft=soft, hard=hard)
    severity = failed if hard < _LEAST_DESCRIPTORS else warning
    advice = (
        "Raise the hard limit to 65536 (limits.conf, LimitNOFILE or `docker run --ulimit nofile`), "
        "and restart Ray. A driver needs up to 7 for each actor."
    )
    return severity(summary, advice, soft=soft, hard=hard)
