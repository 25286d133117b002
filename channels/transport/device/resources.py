"""One process's accelerator and communicators, as the edges of one graph or lane use them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ...accelerator.context import AcceleratorContext
from ...communicators import ndarrays
from ...communicators.nccl.pending import PendingWork
from ...waiting import Event


class DeviceBuffers(Protocol):
    """An edge end that holds device memory. Only `has_idle` and `stop` never block."""

    def has_idle(self) -> bool: ...

    def trim(self) -> None:
        """Give up the buffers that have been idle."""

    def stop(self) -> None:
        """The graph is stopping. End the waits for the peer."""

    def close(self) -> None:
        """Let go of the peer's buffers. That waits for the device, so abort its work first."""

    def release(self) -> None:
        """Free its own, once the peer has let go of them or died, however long that takes."""


@dataclass
class GroupMember:
    """This process's place in one group. It is filled in before the first execution."""

    communicator: Any = None
    #: By party, as the communicator itself numbers them.
    ranks: dict[int, int] = field(default_factory=dict)


class Accelerator:
    def __init__(self, context: AcceleratorContext, overlaps: bool) -> None:
        self.context = context
        self._device = None if context.module_name == "cpu" else context.default_device()
        #: As its tensors name it, such as "cuda:0". The CPU needs no torch.
        self.device = "cpu"
        if self._device is not None:
            self.device = ndarrays.device_of(ndarrays.empty("torch", (0,), "uint8", self._device))
        #: Whether transfers run on streams of their own.
        self.overlaps = overlaps and self.device != "cpu"
        #: By group.
        self.groups: dict[int, GroupMember] = {}
        #: Of each NCCL communicator. Whoever calls one sees to it that there is room.
        self.pending: list[PendingWork] = []
        self.ipc_ends: list[DeviceBuffers] = []

    def has_room(self) -> bool:
        return all(pending.has_room() for pending in self.pending)

    def when_room(self, callback: Callable[[], object]) -> None:
        """It comes on any thread, perhaps at once, and also if the communicators close."""
        full = next((pending for pending in self.pending if not pending.has_room()), None)
        if full is None:
            callback()
        else:
            full.when_room(partial(self.when_room, callback))

    def wait_for_room(self) -> None:
        """Not with the actor's lock, as a peer may call the actor before it makes its own call."""
        if self.pending and not self.has_room():
            has_room = Event()
            self.when_room(has_room.set)
            has_room.wait()

    def selected(self) -> AbstractContextManager[Any]:
        """Makes the device current."""
        if self.device == "cpu":
            return nullcontext()
        return self.context.get_device_context(self._device)

    def current_stream(self) -> Any:
        with self.selected():
            return self.context.current_stream()

    def mark(self) -> Any:
        """An event for all that is on the current stream so far. The device must be selected."""
        event = self.context.create_event()
        event.record(self.context.current_stream())
        return event
