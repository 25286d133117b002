"""An edge whose tensors take a communicator, and all else the ring.

The ring's message goes first and says which tensors follow, so a failure sends none and nobody
waits for them. Whatever can go wrong with a value does so in `pack` or `Arrival.finish`, and
fails one execution. An error in `transmit` or `unpack` leaves the two sides out of step.

With overlap, a transfer is ordered against the steps' stream by events alone:

    steps' stream    step | copy ----.                       .--> wait | step
    send stream                      '-> wait | send         |
    receive stream                              receive -----'
"""

import math
from dataclasses import dataclass, field
from typing import Any

from ...codec import Failure, Message
from ...codec.delivery import Delivery
from ...communicators import ndarrays
from ...communicators.base import Outline, method_of
from ...communicators.nccl.communicator import NcclCommunicator
from ..base import EdgeReader, EdgeWriter
from ..shm.mesh import Mesh, Route
from . import manifest
from .resources import Accelerator


@dataclass(frozen=True)
class TensorOptions:
    """From the edge's hint."""

    device: str
    static_shape: bool
    direct_return: bool

    def carried_device(self, accelerator: Accelerator) -> str:
        return "cpu" if self.device == "cpu" else accelerator.device

    def splitter(self, route: Route, mesh: Mesh, accelerator: Accelerator) -> manifest.Splitter:
        delivery = Delivery(self.device, self.carried_device(accelerator))
        return manifest.Splitter(
            len(route.readers), mesh.namespace, delivery, self.static_shape, self.direct_return
        )


class TensorSender(EdgeWriter):
    def __init__(
        self, route: Route, mesh: Mesh, accelerator: Accelerator, group: int, options: TensorOptions
    ) -> None:
        self._splitter = options.splitter(route, mesh, accelerator)
        super().__init__(mesh.ring_writer(route), self._splitter.encoder)
        self.pack = self._pack
        self._readers = route.readers
        self._accelerator = accelerator
        self._member = accelerator.groups[group]
        self._overlaps = accelerator.overlaps and options.device != "cpu"
        self._outgoing: manifest.Split | None = None
        #: Whether a value may change between `pack` and the end of `transmit`.
        self.copies = False
        #: Whether values are transmitted in the order in which they were packed.
        self.keeps_order = True

    def _pack(self, value: Any) -> Message:
        self._outgoing = None
        if type(value) is Failure:
            return value.message
        # With overlap, the next step may write to its buffer while this one is still being sent.
        split = self._outgoing = self._splitter.split(value, copies=self._overlaps or self.copies)
        is_known = self.keeps_order and self._splitter.fixed_layout is not None
        return manifest.assemble(split.rest, None if is_known else split.layout, [])

    def take_tensors(self) -> list[Any]:
        """Those of the last message, which is sure to be sent."""
        split, self._outgoing = self._outgoing, None
        if split is None:
            return []
        self._splitter.fix_layout(split.layout)
        return [tensor for tensor in split.tensors if tensor.numel()]

    def transmit(self, tensors: list[Any] | None = None) -> None:
        """Send the tensors of the message that has just gone on the ring."""
        tensors = self.take_tensors() if tensors is None else tensors
        if not tensors:
            return
        with self._accelerator.selected():
            if not self._overlaps:
                self._send(tensors)
                return
            copied = self._accelerator.mark()
            with self._member.communicator.send_stream:
                stream = self._accelerator.context.current_stream()
                stream.wait_event(copied)
                for tensor in tensors:
                    tensor.record_stream(stream)
                self._send(tensors)

    def _send(self, tensors: list[Any]) -> None:
        peers = [self._member.ranks[reader] for reader in self._readers]
        if type(communicator := self._member.communicator) is NcclCommunicator:
            communicator.send_many(tensors, peers, are_alike=True)
        else:
            method_of(communicator, "send_many")(tensors, peers)


@dataclass
class Arrival:
    """A value whose tensors may still be on their way."""

    accelerator: Accelerator
    rest: Message | None
    tensors: list[Any] = field(default_factory=list)
    stream: Any = None
    event: Any = None

    def finish(self) -> Any:
        """The value, ready for work on the current stream."""
        if self.stream is not None:
            stream = self.accelerator.current_stream()
            if stream != self.stream:
                if self.event is None:  # a step has changed the stream since
                    stream.wait_stream(self.stream)
                else:
                    stream.wait_event(self.event)
                for tensor in self.tensors:
                    tensor.record_stream(stream)
        return manifest.rejoin(self.rest, self.tensors)


class TensorReceiver(EdgeReader):
    """Its `unpack` receives the tensors, and gives an Arrival or a Failure."""

    def __init__(
        self, route: Route, mesh: Mesh, accelerator: Accelerator, group: int, options: TensorOptions
    ) -> None:
        super().__init__(mesh.ring_reader(route))
        self.unpack = self._unpack
        self._writer = route.writer
        self._accelerator = accelerator
        self._member = accelerator.groups[group]
        self._device = options.carried_device(accelerator)
        self._layout: manifest.Layout = ()
        self._outlines: list[Outline] = []
        #: Those that are not empty, and their size together.
        self._carried: list[Outline] = []
        self._nbytes = 0
        #: Whether `unpack` returns only once the tensors are whole.
        self.waits = False

    def _unpack(self, message: Message) -> Arrival | Failure:
        parts = manifest.take_apart(message)
        if isinstance(parts, Failure):
            return parts
        if parts.layout is not None and parts.layout != self._layout:
            self._learn(parts.layout)
        accelerator = self._accelerator
        arrival = Arrival(accelerator, parts.rest)
        if not self._layout:
            return arrival
        with accelerator.selected():
            if self._device == "cpu" or not accelerator.overlaps:
                self._receive(arrival)
                return arrival
            with self._member.communicator.recv_stream:
                self._receive(arrival)
                arrival.event = accelerator.mark()
        return arrival

    def _learn(self, layout: manifest.Layout) -> None:
        outlines = [(shape, ndarrays.dtype_in(ndarrays.TORCH, name)) for name, shape in layout]
        self._layout, self._outlines = layout, outlines
        self._carried = [outline for outline in outlines if 0 not in outline[0]]
        self._nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in outlines)

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return ndarrays.empty(ndarrays.TORCH, shape, dtype, self._device)

    def _receive(self, arrival: Arrival) -> None:
        communicator, peer = self._member.communicator, self._member.ranks[self._writer]
        leases = self._device == "cpu" and getattr(communicator, "_hands_over_memory", False)
        is_nccl = type(communicator) is NcclCommunicator  # which allocates on its own device
        allocate, carried = None if leases or is_nccl else self._allocate, self._carried
        receive = method_of(communicator, "recv_many")
        tensors = receive(carried, peer, allocate, self.waits) if carried else []
        if not is_nccl:
            for outline, tensor in zip(carried, tensors, strict=True):
                _check_received(communicator, tensor, *outline)
        if len(carried) < len(self._outlines):
            rest = iter(tensors)
            tensors = [self._allocate(*it) if 0 in it[0] else next(rest) for it in self._outlines]
        arrival.tensors = tensors
        self.ring.received_bytes += self._nbytes
        if self._device != "cpu":
            arrival.stream = self._accelerator.context.current_stream()


def _check_received(communicator: Any, tensor: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if getattr(tensor, "shape", None) != shape or tensor.dtype != dtype:
        raise TypeError(
            f"{type(communicator).__name__}.recv was asked for a {ndarrays.dtype_name(dtype)} "
            f"tensor of shape {shape}, and returned {_outline(tensor)}"
        )


def _outline(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"one of {value.dtype} and {tuple(value.shape)}"
    return f"a {type(value).__name__}"
