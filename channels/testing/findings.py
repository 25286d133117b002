"""The mistakes that the stand-ins have seen in this process."""

from collections import deque
from contextlib import suppress
from pathlib import Path


class Violation(RuntimeError):
    """The program did something whose result on a real GPU is undefined."""


_seen: list[str] = []
_unraised: deque[str] = deque()
_copies: list[tuple[Path, str]] = []


def record(message: str) -> Violation:
    """Kept even if the caller raises the result, since something may swallow that."""
    _seen.append(message)
    for path, source in _copies:
        # The file is gone once its reader has stopped listening, and must not come back.
        with suppress(FileNotFoundError), path.open("r+") as _, path.open("a") as file:
            file.write(f"{source}: {message}\n")
    return Violation(message)


def defer(message: str) -> None:
    """For a destructor, which cannot raise. The next operation on the device does."""
    record(message)
    _unraised.append(message)


def raise_deferred() -> None:
    if _unraised:
        with suppress(IndexError):  # another thread took it
            raise Violation(_unraised.popleft())


def violations(clear: bool = False) -> list[str]:
    """Every violation in this process so far, raised or not. `clear` then forgets them."""
    found = _seen[:]
    if clear:
        del _seen[: len(found)]
        _unraised.clear()
    return found


def copy_to(path: str, source: str) -> None:
    """Also append each one to a file, where it outlives this process."""
    _copies.append((Path(path), source))
