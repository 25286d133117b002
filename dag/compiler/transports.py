"""Chooses, for each reader of a hinted value, how its tensors get there."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from ...channels import TorchTensorType
from ...channels.control import tls
from ...channels.platform import Placement
from ...channels.transport.device.communicator import TensorOptions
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


class Choice(NamedTuple):
    transport: Transport
    reason: str


@dataclass(frozen=True)
class Request:
    """What a hint, and the graph, ask of an edge wherever its ends are."""

    #: The hint's name for its transport.
    named: str
    options: TensorOptions
    creates_communicators: bool

    @classmethod
    def of(cls, flow: Flow, hint: TensorHint) -> "Request":
        device = "gpu" if hint.device == "cuda" else hint.device
        options = TensorOptions(device, hint.static_shape, hint.direct_return)
        named = getattr(hint, "transport", TorchTensorType.AUTO)
        return cls(named, options, flow.creates_communicators)


def choose(
    flow: Flow, value: Value, hint: TensorHint, reader: int, placements: Sequence[Placement]
) -> Choice:
    writer, request = flow.producer(value), Request.of(flow, hint)
    if (choice := choose_anywhere(request, writer, reader)) is not None:
        return choice
    if value in flow.given:
        return Choice(flow.given[value], "the hint gives this communicator")
    ends = placements[writer], placements[reader]
    return choose_between(request, ends, flow.default_communicator)


def choose_anywhere(request: Request, writer: int, reader: int) -> Choice | None:
    """None if it depends on where the two parties are."""
    if DRIVER in (writer, reader):
        return Choice(Way.HOST, "the driver is in no communicator")
    if request.named == TorchTensorType.CPU:
        return Choice(Way.HOST, "the hint asks for host memory")
    return None


def choose_between(
    request: Request, ends: tuple[Placement, Placement], default_communicator: int | None = None
) -> Choice:
    placed = (
        Choice(Way.HOST, "the hint has device='cpu'")
        if request.options.device == "cpu"
        else _by_placement(*ends)
    )
    is_asked_for = request.named == TorchTensorType.ACCELERATOR
    if default_communicator is not None and (is_asked_for or placed.transport is Way.CONTEXT):
        return Choice(default_communicator, "it is the graph's default_communicator")
    # One that was asked for by name is used even without devices.
    if is_asked_for and all(end.communicator for end in ends):
        return Choice(Way.CONTEXT, "the hint asks for a communicator, and this one is registered")
    if is_asked_for and not any(end.device for end in ends):
        return Choice(Way.CONTEXT, "the hint asks for a communicator, and neither actor has a GPU")
    if placed.transport is Way.CONTEXT and not is_asked_for:
        obstacle = ends[0].obstacle or ends[1].obstacle
        if obstacle := obstacle or tls_obstacle(ends[0].communicator or "NcclCommunicator", ends):
            warnings.warn(f"tensors between GPUs go through host memory: {obstacle}", stacklevel=1)
            return Choice(Way.HOST, f"the communicator cannot be used: {obstacle}")
        if not request.creates_communicators:
            return Choice(Way.HOST, "default_communicator=None forbids creating one")
    return placed


def tls_obstacle(communicator: str, members: Sequence[Placement]) -> str | None:
    """Any communicator but our CPUCommunicator opens connections of its own."""
    spans_hosts = len({member.machine for member in members}) > 1
    if spans_hosts and communicator != "CPUCommunicator" and any(m.requires_tls for m in members):
        return tls.refusal(communicator)
    return None


def _by_placement(writer: Placement, reader: Placement) -> Choice:
    if not (writer.device and reader.device):
        having = "only one" if writer.device or reader.device else "neither"
        return Choice(Way.HOST, f"{having} actor has an accelerator")
    if writer.device.type != reader.device.type:
        return Choice(Way.HOST, "the actors have different kinds of accelerator")
    if (writer.kernel, writer.device) != (reader.kernel, reader.device):
        return Choice(Way.CONTEXT, "the actors have an accelerator each")
    if writer.device.has_ipc and writer.machine == reader.machine:
        return Choice(Way.IPC, "the actors share one GPU")
    return Choice(Way.HOST, "the actors share one accelerator, but cannot share its memory")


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
