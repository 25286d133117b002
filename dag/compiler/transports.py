"""Chooses, for each reader of a hinted value, how its tensors get there."""

import warnings
from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

from ...channels import TorchTensorType
from ...channels.host import Placement
from ...channels.types import TensorHint
from .flow import DRIVER, Flow, Value


class Way(Enum):
    HOST = "host memory"
    IPC = "CUDA IPC"
    #: A group that the graph creates, of the members' own AcceleratorContext.
    CONTEXT = "context"
    #: A group that the graph creates, on the CPU whatever the members have.
    CPU = "cpu"


#: A Way, or the index of a communicator that the user gave.
Transport: TypeAlias = Way | int


def choose(
    flow: Flow, value: Value, hint: TensorHint, reader: int, placements: Sequence[Placement]
) -> Transport:
    writer = flow.producer(value)
    named = getattr(hint, "transport", TorchTensorType.AUTO)
    if DRIVER in (writer, reader) or named == TorchTensorType.CPU:
        return Way.HOST
    if value in flow.given:
        return flow.given[value]
    ends = placements[writer], placements[reader]
    way = _by_placement(*ends) if hint.device != "cpu" else Way.HOST
    if named == TorchTensorType.ACCELERATOR:
        if flow.default_communicator is not None:
            return flow.default_communicator
        # One that was asked for by name is used even without devices.
        if all(end.communicator for end in ends) or not any(end.device for end in ends):
            return Way.CONTEXT
    if way is Way.CONTEXT and flow.default_communicator is not None:
        return flow.default_communicator
    if way is Way.CONTEXT and named == TorchTensorType.AUTO:
        obstacle = ends[0].obstacle or ends[1].obstacle
        if obstacle:
            warnings.warn(f"tensors between GPUs go through host memory: {obstacle}", stacklevel=1)
        if obstacle or not flow.creates_communicators:
            return Way.HOST
    return way


def _by_placement(writer: Placement, reader: Placement) -> Way:
    if not (writer.device and reader.device and writer.device.type == reader.device.type):
        return Way.HOST
    if (writer.kernel, writer.device) != (reader.kernel, reader.device):
        return Way.CONTEXT
    return Way.IPC if writer.device.has_ipc and writer.machine == reader.machine else Way.HOST


def choose_for_collective(named: str, members: Sequence[Placement]) -> Way:
    if named == TorchTensorType.CPU:
        return Way.CPU
    if any(member.communicator for member in members):
        has_devices = all(member.device for member in members)
        return Way.CONTEXT if has_devices or named == TorchTensorType.ACCELERATOR else Way.CPU
    if not any(member.device for member in members):
        return Way.CONTEXT
    return Way.CONTEXT if has_a_device_each(members) else Way.CPU


def has_a_device_each(members: Sequence[Placement]) -> bool:
    """NCCL refuses two ranks on one GPU."""
    devices = {(member.kernel, member.device) for member in members if member.device}
    return len(devices) == len(members)
