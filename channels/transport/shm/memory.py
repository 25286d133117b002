"""How much shared memory may be taken, and when it is given back.

The kernel does not refuse memfd pages: it kills a process instead. So large blocks are checked
against the memory that is left before they are reserved.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

#: A block that nobody has used for this long is returned to the system.
IDLE_SECONDS = 5.0
#: A writer waits once this much is queued on an edge, though it may always queue four messages.
QUEUED_BYTES = 256 << 20
DEFAULT_CAPACITY = 64
MAX_CAPACITY = 1 << 16

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def admit(size: int, what: str = "a message") -> None:
    """Raise MemoryError, naming the limit, if `size` more bytes would pass it."""
    for left, limit in _headrooms():
        if size > left:
            raise MemoryError(
                f"{what} needs {size:,} bytes of shared memory, and {max(left, 0):,} are left "
                f"under {limit}"
            )


def _headrooms() -> Iterator[tuple[int, str]]:
    machine = _counters(Path("/proc/meminfo"))
    if "MemAvailable:" in machine:
        yield 1024 * (machine["MemAvailable:"] + machine["SwapFree:"]), "this machine's memory"
    for limit_file, usage_file in _limited_cgroups():
        limit = _number(limit_file)
        if limit is not None:
            stat = _counters(limit_file.with_name("memory.stat"))
            prefix = "total_" if "total_active_file" in stat else ""
            cache_bytes = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            used = (_number(usage_file) or 0) - cache_bytes
            yield limit - used, f"the cgroup limit of {limit:,} bytes ({limit_file})"


@cache
def _limited_cgroups() -> list[tuple[Path, Path]]:
    """The limit and usage files of each cgroup above this process that has a limit."""
    found = []
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = _CGROUPS, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            root, names = _CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            if (_number(folder / names[0]) or 2**62) < 2**62:
                found.append((folder / names[0], folder / names[1]))
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
