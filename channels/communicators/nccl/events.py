"""Asks CUDA whether work has ended, without being stopped by the question.

A query can block for as long as another thread waits for the device, as one does to load a kernel
or to free memory. If that wait is for a kernel whose peer has died, only an abort ends it. So a
query must not hold the GIL, which torch's does, nor run on the thread that aborts.
"""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

#: What a query says of an event's completion. The driver and the runtime number these alike.
COMPLETION = {0: True, 600: False}
_RELAXED_CAPTURE_MODE = 2
#: After this long, a query is taken to be blocked.
ANSWER_SECONDS = 0.5


@cache
def _driver() -> Any:
    """Only if this process has loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def has_completed(event_address: int) -> bool | None:
    """None after an error, or without NVIDIA's driver. The event's own library then says more."""
    driver = _driver()
    return driver and COMPLETION.get(driver.cuEventQuery(ctypes.c_void_p(event_address)))


def _spare_captures() -> None:
    """By default, a query on this thread would ruin a CUDA graph that another is capturing."""
    if (driver := _driver()) is not None:
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class Reaper:
    """A thread that makes the queries for one other. `reap` must not raise."""

    def __init__(
        self, reap: Callable[[], None], select_device: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_free = threading.Event()
        self._is_free.set()
        self._thread = threading.Thread(
            target=self._serve, args=(reap, select_device), name="tensorwire-nccl", daemon=True
        )
        self._thread.start()

    def reap(self) -> None:
        """Does nothing while an earlier request is blocked."""
        if self._is_free.is_set():
            self._is_free.clear()
            self._requests.put(True)
            self._is_free.wait(ANSWER_SECONDS)

    def close(self) -> None:
        self._requests.put(False)
        self._thread.join(ANSWER_SECONDS)

    def _serve(
        self, reap: Callable[[], None], select_device: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        with select_device():
            _spare_captures()
            while self._requests.get():
                reap()
                self._is_free.set()
