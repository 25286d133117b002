"""Frees what the garbage collector finds. Its thread runs while there are devices, sleeps while
nothing is collected, and never waits for an actor."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from . import graphs

if TYPE_CHECKING:
    from .devices import Device

#: How long a device outlasts its arrays, so that a loop does not compile in every turn.
LINGER_SECONDS = 2.0
#: Collected arrays ride on the next operation, or are sent by themselves after this long.
_SWEEP_SECONDS = 0.05
_ARRAY, _DEVICE = range(2)

_lock = threading.RLock()
_running: "_Sweeper | None" = None
#: The kind and number of each thing that has been collected.
_news: SimpleQueue[tuple[int, int]] = SimpleQueue()
_arrays: dict[int, tuple[weakref.ref[Any], Sequence["Device"]]] = {}
_devices: dict[int, weakref.ref[Any]] = {}


def watch(device: "Device") -> None:
    """Its shared graphs go when it is collected."""
    global _running
    with _lock:
        _devices[device.number] = _on_collection(device, (_news.put, (_DEVICE, device.number)))
        if _running is None:
            sweeper = _Sweeper()  # whose thread ends at once if Ctrl-C keeps it from being named
            threading.Thread(target=sweeper.main, name="tensorwire-arrays", daemon=True).start()
            _running = sweeper


def free_with(owner: object, number: int, devices: Sequence["Device"]) -> None:
    """The devices free the array of this number when `owner` is collected."""
    marks = [(device.garbage.add, number) for device in devices]
    _arrays[number] = _on_collection(owner, *marks, (_news.put, (_ARRAY, number))), devices


def _on_collection(owner: object, *calls: tuple[Callable[[Any], None], Any]) -> weakref.ref[Any]:
    """The callback runs no Python code, where Ctrl-C would be lost and would cut it short: one
    `next` makes all the calls, and takes the dead reference for its default."""
    lazy_calls = [map(function, (argument,)) for function, argument in calls]
    return weakref.ref(owner, partial(next, zip(*lazy_calls, strict=False)))


class _Sweeper:
    def __init__(self) -> None:
        self._lingering: dict[Device, float] = {}
        #: The devices to sweep, each with its last sweep's ref.
        self._due: dict[Device, Any] = {}

    def main(self) -> None:
        while self._is_needed():
            self._hear(self._wait())
            self._sweep(time.monotonic())

    def _is_needed(self) -> bool:
        global _running
        with _lock:
            if _running is self and not _devices:
                _running = None
            return _running is self

    def _wait(self) -> list[tuple[int, int]]:
        """With no timed `get`, which can block for ever if its time runs out as it begins."""
        news = [] if self._due or self._lingering else [_news.get()]
        time.sleep(_SWEEP_SECONDS)  # not on the queue, or every collected array would wake us
        return news + [_news.get_nowait() for _ in range(_news.qsize())]

    def _hear(self, news: Sequence[tuple[int, int]]) -> None:
        for kind, number in news:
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


def _send_garbage(device: "Device") -> Any:
    garbage = device.garbage.copy()
    try:
        (ref,) = device.anchor.execute(((tuple(garbage), (), ()), (), ()))
    except Exception:  # it is tried again, unless the graph has stopped and its store has gone
        return None
    device.garbage -= garbage
    return ref


def _forget_parent() -> None:
    global _lock, _running, _news
    _lock, _running, _news = threading.RLock(), None, SimpleQueue()
    _devices.clear()


os.register_at_fork(after_in_child=_forget_parent)
