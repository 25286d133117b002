"""The types that the compiler gives to edges that stay on an accelerator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...types import ChannelType
from ..base import EdgeChannel, EdgeReader, EdgeWriter
from ..shm.mesh import Mesh, Route
from .communicator import TensorOptions, TensorReceiver, TensorSender
from .cuda_ipc import IpcReader, IpcWriter


@dataclass(frozen=True)
class _DeviceChannel(EdgeChannel):
    writer: Callable[[], EdgeWriter]
    reader: Callable[[], EdgeReader]

    def open_writer(self) -> EdgeWriter:
        return self.writer()

    def open_reader(self) -> EdgeReader:
        return self.reader()


@dataclass(frozen=True)
class CommunicatorType(ChannelType):
    group: int
    options: TensorOptions

    def __str__(self) -> str:
        return f"tensors by group {self.group}"

    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel:
        end = route, mesh, mesh.accelerator, self.group, self.options
        return _DeviceChannel(partial(TensorSender, *end), partial(TensorReceiver, *end))


@dataclass(frozen=True)
class IpcType(ChannelType):
    #: From the one reader back to the writer.
    receipts: Route
    options: TensorOptions

    def __str__(self) -> str:
        return "tensors by CUDA IPC"

    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel:
        end = route, self.receipts, mesh, mesh.accelerator
        return _DeviceChannel(partial(IpcWriter, *end, self.options), partial(IpcReader, *end))
