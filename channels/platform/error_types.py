"""Ray's exception types where Ray has them, and look-alikes where it does not."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["HAS_RAY", "CapacityExceededError", "ChannelError", "TaskCancelledError", "TimeoutBase"]

HAS_RAY = find_spec("ray") is not None


def _from_ray(name: str, fallback: type) -> type:
    if not HAS_RAY:
        return fallback
    import ray.exceptions

    return getattr(ray.exceptions, name, fallback)


class ChannelError(Exception):
    """A channel could not do what was asked."""


if not TYPE_CHECKING:
    ChannelError = _from_ray("RayChannelError", ChannelError)


class TimeoutBase(ChannelError, TimeoutError):
    pass


class CapacityExceededError(Exception):
    """A limit that the user set on a graph was reached."""


class TaskCancelledError(Exception):
    """An execution was cancelled."""

    def __init__(self, task_id: object = None, error_message: str | None = None) -> None:
        super().__init__(error_message)


if not TYPE_CHECKING:
    TaskCancelledError = _from_ray("TaskCancelledError", TaskCancelledError)
    TimeoutBase = _from_ray("RayChannelTimeoutError", TimeoutBase)
    CapacityExceededError = _from_ray("RayCgraphCapacityExceeded", CapacityExceededError)
