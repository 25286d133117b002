"""The types that the compiler gives to edges that stay on an accelerator."""

from dataclasses import dataclass

from ...types import ChannelType
from ..base import EdgeChannel, EdgeReader, EdgeWriter
from ..shm.mesh import Mesh, Route
from .communicator import TensorOptions, TensorReceiver, TensorSender
from .cuda_ipc import IpcReader, IpcWriter
from .resources import Accelerator


class _DeviceType(ChannelType):
    def create_channel(self, route: Route, mesh: Mesh) -> EdgeChannel:
        raise TypeError(f"the ends of an edge with {self} are opened with their accelerator")


@dataclass(frozen=True)
class CommunicatorType(_DeviceType):
    group: int
    options: TensorOptions

    def __str__(self) -> str:
        return f"tensors by group {self.group}"

    def open_sender(self, route: Route, mesh: Mesh, accelerator: Accelerator) -> TensorSender:
        return TensorSender(route, mesh, accelerator, self.group, self.options)

    def open_receiver(self, route: Route, mesh: Mesh, accelerator: Accelerator) -> TensorReceiver:
        return TensorReceiver(route, mesh, accelerator, self.group, self.options)


@dataclass(frozen=True)
class IpcType(_DeviceType):
    #: From the one reader back to the writer.
    receipts: Route
    options: TensorOptions

    def __str__(self) -> str:
        return "tensors by CUDA IPC"

    def open_writer(self, route: Route, mesh: Mesh, accelerator: Accelerator) -> EdgeWriter:
        return IpcWriter(route, self.receipts, mesh, accelerator, self.options)

    def open_reader(self, route: Route, mesh: Mesh, accelerator: Accelerator) -> EdgeReader:
        return IpcReader(route, self.receipts, mesh, accelerator)
