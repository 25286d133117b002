"""Reads the device and stream that CuPy keeps for each thread, and repeats changes to them."""

from typing import Any, NamedTuple


class Selection(NamedTuple):
    device: int
    stream: Any


def read(cupy: Any) -> Selection | None:
    """None until CUDA is in use. To ask for the device would initialise it, after which the actor
    could neither choose its visible GPUs nor fork a child that uses one."""
    try:
        cupy.cuda.driver.ctxGetCurrent()
        return Selection(cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream())
    except RuntimeError:  # also without a driver, or a GPU
        return None


def follow(cupy: Any, before: Selection | None, after: Selection) -> None:
    """The defaults are not repeated in a thread, which may have chosen otherwise."""
    is_default = not (after.device or after.stream.ptr)
    if after == before or (before is None and is_default):
        return
    cupy.cuda.Device(after.device).use()
    if (current := cupy.cuda.get_current_stream()).ptr != after.stream.ptr:
        after.stream.wait_event(current.record())  # for a value that has just arrived
        after.stream.use()
