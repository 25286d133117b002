"""The thread that acts on what the garbage collector finds. It runs while there are devices,
sleeps while nothing is collected, and never waits for an actor."""

import os
import threading
import time
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, ClassVar

from . import graphs

if TYPE_CHECKING:
    from .devices import Device

#: How long a device outlasts its arrays, so that a loop does not compile in every turn.
LINGER_SECONDS = 2.0
#: Collected arrays ride on the next operation, or are sent by themselves after this long.
_SWEEP_SECONDS = 0.05


class Sweeper:
    _lock = threading.RLock()
    _running: ClassVar["Sweeper | None"] = None

    @classmethod
    def watch(cls, device_number: int) -> "SimpleQueue[Device | int]":
        """Put the device there when it has garbage, and its number when it is collected."""
        with cls._lock:
            sweeper = cls._running
            if sweeper is None:
                sweeper = cls()
                threading.Thread(
                    target=sweeper._main, name="tensorwire-arrays", daemon=True
                ).start()
            sweeper._watched.add(device_number)
            cls._running = sweeper
            return sweeper._news

    def __init__(self) -> None:
        self._news: SimpleQueue[Device | int] = SimpleQueue()
        self._watched: set[int] = set()
        self._lingering: dict[Device, float] = {}
        #: The devices to sweep, each with its last sweep's ref.
        self._due: dict[Device, Any] = {}
        self._next_sweep = 0.0

    def _main(self) -> None:
        while self._turn():  # whose variables must not outlast it
            pass

    def _turn(self) -> bool:
        times = [*self._lingering.values(), *([self._next_sweep] if self._due else [])]
        try:
            news = self._news.get(timeout=max(min(times) - time.monotonic(), 0) if times else None)
        except Empty:
            self._on_time(time.monotonic())
            return True
        if isinstance(news, int):
            return self._forget(news)
        if not self._due:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        self._due.setdefault(news, None)
        return True

    def _on_time(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            for device, ref in list(self._due.items()):
                if ref is None or ref.done():
                    self._lingering[device] = now + LINGER_SECONDS
                    self._due[device] = _send_garbage(device)
            self._due = {device: ref for device, ref in self._due.items() if ref is not None}
        self._lingering = {device: end for device, end in self._lingering.items() if end > now}

    def _forget(self, device_number: int) -> bool:
        graphs.forget(device_number)
        with self._lock:
            self._watched.discard(device_number)
            if not self._watched:
                Sweeper._running = None
            return bool(self._watched)


def _send_garbage(device: "Device") -> Any:
    device.is_due_for_sweep = False
    garbage = device.garbage.copy()
    if not garbage:
        return None
    try:
        (ref,) = device.anchor.execute(((tuple(garbage), (), ()), (), ()))
    except Exception:  # if the graph has stopped, its store has gone with it
        return None
    device.garbage -= garbage
    return ref


def _forget_parent() -> None:
    Sweeper._lock, Sweeper._running = threading.RLock(), None


os.register_at_fork(after_in_child=_forget_parent)
