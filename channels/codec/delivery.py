"""Where the tensors of a value arrive, and which of them leave the message to go another way."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

#: The tensors that came beside the message that is being decoded.
arrived: ContextVar[list[Any]] = ContextVar("arrived")
#: Whether the value that is being decoded is only passed on. If this process lacks the device of
#: one of its tensors, the next process then gets it there all the same.
is_relayed: ContextVar[bool] = ContextVar("is_relayed", default=False)
#: If the value that is being decoded must be ready for any stream, the streams to wait for.
uploading: ContextVar[set[Any] | None] = ContextVar("uploading", default=None)


@dataclass
class Delivery:
    #: "default" keeps each tensor's type of device. "cpu" and "gpu" put them all there.
    device: str = "default"
    #: Dense tensors on this device are left out of the message, and listed in `set_aside`.
    carried_device: str | None = None
    set_aside: list[Any] = field(default_factory=list)
    #: The positions there of those that are copies already, which nothing else can change.
    snapshots: set[int] = field(default_factory=set)
    #: Whether each of those must have its full shape, even if it repeats its elements.
    keeps_shapes: bool = False

    def clear(self) -> None:
        self.set_aside.clear()
        self.snapshots.clear()

    @property
    def leaves_host_tensors_alone(self) -> bool:
        return self.device != "gpu" and self.carried_device != "cpu"


AS_THEY_ARE = Delivery()


def arrived_at(index: int) -> Any:
    return arrived.get()[index]
