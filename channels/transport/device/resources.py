"""One process's accelerator and communicators, as the edges of one graph or lane use them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...accelerator.context import AcceleratorContext
from ...communicators import ndarrays


class DeviceBuffers(Protocol):
    """An edge end that holds device memory. All but `has_idle` may wait for the device."""

    def has_idle(self) -> bool: ...

    def trim(self) -> None:
        """Give up the buffers that have been idle."""

    def stop(self) -> None:
        """The graph is stopping."""

    def release(self, patience: float) -> None:
        """Free them. A peer that has not stopped yet has so many seconds to do that."""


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
        self.ipc_ends: list[DeviceBuffers] = []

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
