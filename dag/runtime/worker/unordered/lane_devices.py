"""One end of a lane's communicator and CUDA IPC buffers, which come and go with the lane.

    building --> ready --fail--> broken
       '-----------'---------------'--stop--> destroyed

A failure ends only this lane. The driver is told, and evicts the replica, which then rejoins.
"""

from collections.abc import Callable
from typing import Any

from .....channels import AcceleratorContext
from .....channels._native._core import Latch, RingClosed, wait
from .....channels.transport.device.resources import Accelerator
from ...assignment import Membership
from ...lanes import Lane
from ..devices import Devices


class LaneDevices:
    """For any thread, unless a method says otherwise."""

    def __init__(
        self,
        lane: Lane,
        membership: Membership | None,
        overlap: bool,
        on_cut_off: Callable[[int, str], None],
        tell: Callable[[list[Any]], None],
    ) -> None:
        self._peer, self._notifier, self._on_cut_off = lane.end.peer, lane.mesh.notifier, on_cut_off
        accelerator = lane.mesh.accelerator = Accelerator(AcceleratorContext.get(), overlap)
        self.pending = accelerator.pending
        memberships = [] if membership is None else [membership]
        # A warm-up has no reservation. The first transfer, which has, opens the connections.
        parts = accelerator, lane.mesh.party, memberships, overlap
        self._devices = Devices(*parts, warms_up=False, on_failure=self._on_failure, tell=tell)
        self._is_built = membership is None
        self._error: BaseException | None = None
        self._broken = Latch()
        self._is_stopping = self.is_broken = self.is_destroyed = False

    def build(self, may_begin: Callable[[], bool]) -> None:
        """On the actor's own thread."""
        if not self._is_built:
            self._devices.build(may_begin, lambda: setattr(self, "_is_built", True))

    def is_ready(self) -> bool | None:
        """None once it has been stopped. Raises the error that kept it from being built."""
        if self._is_stopping:
            return None
        if self._error is not None:
            raise self._error
        return self._is_built

    def _on_failure(self, error: BaseException, name: str, doing: str) -> None:
        if self._is_built:
            self.fail(error)
        elif not self._is_stopping:
            self._error = error

    def fail(self, error: BaseException) -> None:
        if not self.is_broken:
            self._break()
            self._on_cut_off(self._peer, f"their communicator failed with {error!r}")

    def _break(self) -> None:
        self.is_broken = True
        self._broken.set()
        self._notifier.interrupt()

    def wait_for(self, end: Any) -> None:
        """Until an edge's end can send or receive. Raises RingClosed if the lane is broken."""
        while not self.is_broken:
            if end.poll():
                return
            wait((self._broken, *end.sources))
        raise RingClosed

    def tick(self) -> None:
        if not self._is_stopping:
            self._devices.tick()

    def stop(self, on_progress: Callable[[], None]) -> None:
        """On the reactor's thread. Releases whoever waits in a transfer."""

        def on_destroyed() -> None:
            self._devices.release()
            self.is_destroyed = True
            on_progress()

        if not self._is_stopping:
            self._is_stopping = True
            self._break()
            self._devices.destroy(on_destroyed)
