"""What an edge carries, and how."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .arguments import check_count
from .communicators.base import is_communicator
from .platform import Placement
from .transport.base import EdgeChannel
from .transport.shm.memory import MAX_CAPACITY
from .transport.shm.mesh import Mesh, Route


class ChannelType(ABC):
    """A hint on an edge. The compiler calls `resolve` and `adjust`, which must be pure; then
    each process at an end calls `create_channel`."""

    def resolve(self, writer: Placement, readers: Sequence[Placement]) -> "ChannelType":
        """The type that will carry the edge. Raises ValueError, with the fix, if none can."""
        return self

    def adjust(self, route: Route) -> Route:
        """Apply this type's sizes."""
        return route

    @abstractmethod
    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel: ...


@dataclass(frozen=True, kw_only=True)
class SharedMemoryType(ChannelType):
    """Any value, of any size, through shared memory, and by TCP between hosts. The default.

    `num_shm_buffers` is how many messages may be queued. `buffer_size_bytes` is how much idle
    memory the writer keeps ready; it never limits a message.
    """

    buffer_size_bytes: int | None = None
    num_shm_buffers: int | None = None

    def __post_init__(self) -> None:
        for name, most in (("buffer_size_bytes", 2**60), ("num_shm_buffers", MAX_CAPACITY)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(getattr(self, name), name, most))

    def __str__(self) -> str:
        return "shared memory"

    def adjust(self, route: Route) -> Route:
        if self.num_shm_buffers is not None:
            route = replace(route, capacity=self.num_shm_buffers, queued_bytes=2**62)
        return replace(route, keep_bytes=self.buffer_size_bytes or route.keep_bytes)

    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel:
        return EdgeChannel(route, mesh)


class TensorHint(ChannelType):
    """What the two hints about tensors share."""

    def __init__(
        self,
        device: Any = "default",
        static_shape: bool = False,
        direct_return: bool = False,
        *,
        _static_shape: bool = False,
        _direct_return: bool = False,
    ) -> None:
        self.device: str = getattr(device, "value", device)  # Ray's Device enum, or its text
        if self.device not in ("default", "cpu", "gpu", "cuda"):
            raise ValueError(f"device must be 'default', 'cpu', 'gpu' or 'cuda', not {device!r}")
        self.static_shape = bool(static_shape or _static_shape)
        self.direct_return = bool(direct_return or _direct_return)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.device))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def through_host(self) -> "TorchTensorType":
        return TorchTensorType(
            TorchTensorType.CPU, self.device, self.static_shape, self.direct_return
        )

    def resolve(self, writer: Placement, readers: Sequence[Placement]) -> ChannelType:
        """The type for readers that no accelerator transport reaches."""
        return self.through_host()

    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel:
        return EdgeChannel(route, mesh, "gpu" if self.device == "cuda" else self.device)


class TorchTensorType(TensorHint):
    """A value with tensors in it, which travel by `transport`: a name, or a Communicator.

    With `device="cpu"` or `"gpu"`, tensors arrive there wherever they were. `static_shape`
    promises the same shapes and dtypes in every execution, and `direct_return` that the value is
    one tensor. Accelerator transports check both promises; shared memory has no need of them.
    """

    AUTO = "auto"
    CPU = "cpu"
    ACCELERATOR = "accelerator"

    def __init__(self, transport: Any = AUTO, *args: Any, **kwargs: Any) -> None:
        aliases = {"auto": self.AUTO, "cpu": self.CPU, "shm": self.CPU}
        aliases |= dict.fromkeys(("accelerator", "nccl"), self.ACCELERATOR)
        self.communicator = transport if is_communicator(transport) else None
        if self.communicator is None and not (isinstance(transport, str) and transport in aliases):
            raise ValueError(
                f"transport must be one of {sorted(aliases)} or a Communicator instance, "
                f"not {transport!r}"
            )
        self.transport = aliases[transport] if self.communicator is None else self.ACCELERATOR
        super().__init__(*args, **kwargs)
        if self.transport == self.ACCELERATOR and self.device == "cpu":
            name = transport if self.communicator is None else transport.get_transport_name()
            if name != self.CPU:
                raise ValueError(f"transport={name!r} cannot deliver tensors to device='cpu'")

    def __str__(self) -> str:
        on_host = self.transport != self.ACCELERATOR
        return "tensors in shared memory" if on_host else "tensors by a communicator"

    def through_host(self) -> "TorchTensorType":
        return super().through_host() if self.requires_accelerator() else self

    def get_custom_communicator(self) -> Any:
        return self.communicator

    def requires_accelerator(self) -> bool:
        return self.transport == self.ACCELERATOR


class AutoTransportType(TensorHint):
    """A value with tensors in it, whose transport the compiler picks from placement."""
