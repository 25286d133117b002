"""Frees what the garbage collector finds. Its thread runs while there are devices, sleeps while
nothing is collected, and never waits for an actor."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from ...channels.finalizers import on_collection
from ..modes import Mode
from ..plan.chunked import Storage
from ..plan.device import Device
from ..plan.layout import Layout
from . import graphs

#: How long a device outlasts its arrays, so that a loop does not compile in every iteration.
LINGER_SECONDS = 2.0
#: Collected arrays ride on the next operation, or are sent by themselves after this long.
_SWEEP_SECONDS = 0.05
_ARRAY, _DEVICE = range(2)

_lock = threading.RLock()
_running: "_Sweeper | None" = None
#: The kind and number of each thing that has been collected. Not an Event, whose `set` is Python
#: code: see `on_collection`.
_collected: SimpleQueue[tuple[int, int]] = SimpleQueue()
_arrays: dict[int, tuple[weakref.ref[Any], Sequence[Device]]] = {}
_devices: dict[int, weakref.ref[Any]] = {}


def watch(device: Device) -> None:
    """Its shared graphs go when it is collected."""
    global _running
    with _lock:
        report = partial(_collected.put, (_DEVICE, device.number))
        _devices[device.number] = on_collection(device, report)
        if _running is None:
            sweeper = _Sweeper()  # whose thread ends at once if Ctrl-C keeps it from being named
            threading.Thread(target=sweeper.main, name="tensorwire-arrays", daemon=True).start()
            _running = sweeper


def real_storage(layout: Layout, dtype: Any, mode: Mode) -> Storage:
    """Its chunks are freed when it is collected."""
    storage = Storage(layout, dtype, mode, is_real=True)
    assert storage.number is not None
    free_with(storage, storage.number, layout.devices)
    return storage


def free_with(owner: object, number: int, devices: Sequence[Device]) -> None:
    """The devices free the array of this number when `owner` is collected."""
    marks = [partial(device.garbage.add, number) for device in devices]
    report = partial(_collected.put, (_ARRAY, number))
    _arrays[number] = on_collection(owner, *marks, report), devices


class _Sweeper:
    def __init__(self) -> None:
        self._lingering: dict[Device, float] = {}
        #: The devices to sweep, each with its last sweep's ref.
        self._due: dict[Device, Any] = {}

    def main(self) -> None:
        while self._is_needed():
            self._mark_due(self._wait())
            self._sweep(time.monotonic())

    def _is_needed(self) -> bool:
        global _running
        with _lock:
            if _running is self and not _devices:
                _running = None
            return _running is self

    def _wait(self) -> list[tuple[int, int]]:
        """With no timed `get`, which can block for ever if its time runs out as it begins."""
        collected = [] if self._due or self._lingering else [_collected.get()]
        time.sleep(_SWEEP_SECONDS)  # not on the queue, or every collected array would wake us
        return collected + [_collected.get_nowait() for _ in range(_collected.qsize())]

    def _mark_due(self, collected: Sequence[tuple[int, int]]) -> None:
        for kind, number in collected:
            if kind == _DEVICE:
                graphs.forget(number)
                _devices.pop(number, None)
            else:
                for device in _arrays.pop(number, (None, ()))[1]:
                    self._due.setdefault(device, None)

    def _sweep(self, now: float) -> None:
        for device, ref in list(self._due.items()):
            if ref is not None and not ref.done():
                continue
            self._lingering[device] = now + LINGER_SECONDS
            if device.garbage and not device.anchor.is_teardown:
                self._due[device] = _send_garbage(device)
            else:
                del self._due[device]
        self._lingering = {device: end for device, end in self._lingering.items() if end > now}


def _send_garbage(device: Device) -> Any:
    garbage = device.garbage.copy()
    try:
        (ref,) = device.anchor.execute((tuple(garbage), (), (), ()))
    except Exception:  # it is tried again, unless the graph has stopped and its store has gone
        return None
    device.garbage -= garbage
    return ref


def _forget_parent() -> None:
    global _lock, _running, _collected
    _lock, _running, _collected = threading.RLock(), None, SimpleQueue()
    _devices.clear()


os.register_at_fork(after_in_child=_forget_parent)
