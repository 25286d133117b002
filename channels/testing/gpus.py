"""The simulated GPUs that this process sees, and each thread's current one."""

import operator
import threading
from typing import Any

DEVICE_TYPE = "sim"

#: By torch's index.
ids: list[int] = [0]


class _Current(threading.local):
    index = 0


current = _Current()


def uuid_of(index: int) -> str:
    """Equal in all processes that were given the same GPU."""
    return f"00000000-0000-0000-0000-{ids[index]:012x}"


def index_of(device: Any) -> int:
    """For an index, a name or a torch device. One that has no index means the current GPU."""
    if device is not None and not hasattr(device, "__index__"):
        kind, _, number = str(device).partition(":")
        if kind not in (DEVICE_TYPE, "cuda"):
            raise ValueError(f"expected a {DEVICE_TYPE} or cuda device, not {device!r}")
        device = int(number) if number else None
    if device is None:
        return current.index
    if not 0 <= device < len(ids):
        raise RuntimeError(f"there is no GPU {device}: this process sees {len(ids)} simulated")
    return operator.index(device)
