"""Checks on what users pass, so that each kind of argument means one thing in every layer."""

import numbers
import time

#: A count above this, such as `sys.maxsize`, means the same.
_BOUNDLESS = 2**62
#: Seconds. A longer time means for ever, and a lock's time-out could not hold it.
FOREVER = 1e9


def check_timeout(timeout: object, name: str = "timeout") -> float | None:
    """Seconds to wait, or None for no limit. Ray's -1 and infinity also mean no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {timeout!r}")
    seconds = float(timeout)
    if seconds == -1 or seconds > FOREVER:
        return None
    if not seconds >= 0:
        raise ValueError(f"{name} must be 0 or more, or None or -1 for no limit, not {timeout!r}")
    return seconds


def check_count(value: object, name: str, most: int = _BOUNDLESS) -> int:
    """A whole number from 1 to `most`. Floats such as 1e6 count."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number.is_integer() and number >= 1 and (number <= most or most == _BOUNDLESS):
            return min(int(number), most)
    bound = f" of at most {most:,}" if most < _BOUNDLESS else ""
    raise ValueError(f"{name} must be a positive integer{bound}, not {value!r}")


class Deadline:
    """One time-out spread over several waits."""

    __slots__ = ("_end",)

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())

    def left_up_to(self, seconds: float) -> float:
        left = self.left()
        return seconds if left is None else min(seconds, left)

    @property
    def passed(self) -> bool:
        return self.left() == 0
