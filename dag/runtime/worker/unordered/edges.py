"""How each of an actor's edges ends: what packs its values, what carries them, what loads them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from .....channels._native._core import RingClosed, RingWriter
from .....channels.codec import Encoder, Failure, copies
from .....channels.codec.copies import Copies
from .....channels.codec.delivery import Delivery, is_relayed
from .....channels.errors import ChannelClosedError
from .....channels.transport.base import EdgeReader, EdgeWriter
from .....channels.transport.device.communicator import TensorReceiver, TensorSender
from .....channels.transport.device.cuda_ipc import IpcReader
from .....channels.transport.shm.mesh import Mesh
from ....compiler.mailbox import Edge, Kind, MailboxPlan
from ....compiler.plan import ChannelPlan
from ...assignment import Assignment
from ...lanes import LaneWriter
from ...mailbox import EdgeEnd, decoder_for, is_stock
from .joints import Receiving, Sending
from .lane_transfers import LaneTransfers
from .outboxes import Outboxes

#: How long the news of a replica's death may lag behind an error that it has caused.
_NEWS_SECONDS = 1.0
#: The blocks that pass on what they take.
_RELAYS = frozenset((Kind.FORWARD, Kind.COLLECT, Kind.LAST, Kind.EMIT, Kind.EACH, Kind.ADVANCE))


class Edges:
    def __init__(self, plan: MailboxPlan, assignment: Assignment, mesh: Mesh) -> None:
        assert assignment.dataflow is not None
        self._channels, self._mesh = assignment.channels, mesh
        self._joint_of = {one.channel: n for n, one in enumerate(assignment.dataflow.joints)}
        self._device = mesh.accelerator and mesh.accelerator.device
        self.outboxes = Outboxes()
        #: By channel, each with its edge's number.
        self.writers: dict[int, tuple[int, EdgeWriter]] = {}
        self.transfers: list[Sending | Receiving] = []
        self._decoders = list(map(decoder_for, plan.edges))
        #: The blocks whose values may leave this actor without reaching any of its steps.
        self.relays = _find_relays(plan) if assignment.dataflow.pools else set()
        self.ends = [self._open(number, edge) for number, edge in enumerate(plan.edges)]

    def _open(self, number: int, edge: Edge) -> EdgeEnd:
        if edge.channel is None:
            return EdgeEnd()
        plan = self._channels[edge.channel]
        if edge.far_party is None:
            end, writer = self.open(number, edge, plan, self._mesh)
        else:  # each lane has its own ends, and this one only withdraws messages
            encoder = Encoder(1, self._mesh.namespace, Delivery("default"))
            end, writer = EdgeEnd(), None if edge.taps else LaneWriter(encoder)
        if writer is not None:
            self.writers[edge.channel] = number, writer
        return end

    def open(
        self,
        number: int,
        edge: Edge,
        plan: ChannelPlan,
        mesh: Mesh,
        lane: LaneTransfers | None = None,
    ) -> tuple[EdgeEnd, EdgeWriter | None]:
        """`lane` takes the edge if it has a communicator, and is in a lane."""
        channel = plan.type.create_channel(plan.route, mesh)
        joint, inlines = self._joint_of.get(edge.channel), is_stock(channel)
        if edge.taps:
            reader, hold = channel.open_reader(), partial(self._hold, len(edge.taps))
            if joint is not None:
                self.transfers.append(Receiving(joint, number, reader, plan.label, hold))
                return EdgeEnd(), None
            if lane is not None and isinstance(reader, TensorReceiver):
                lane.add_receiving(plan, number, reader, hold)
                return EdgeEnd(), None
            if edge.far_party is not None and isinstance(reader, IpcReader):
                reader.patience = _NEWS_SECONDS
            unpack = _unpack_now if edge.far_party is None else _unpack_from_lane
            on_arrival = None if inlines else partial(unpack, reader, hold)
            return EdgeEnd(carrier=reader.ring, on_arrival=on_arrival), None
        writer = channel.open_writer()
        if joint is not None:
            assert isinstance(writer, TensorSender)
            self.transfers.append(sending := Sending(joint, writer, plan.label))
            return EdgeEnd(announces=False, carrier=sending.queue), writer
        if lane is not None and isinstance(writer, TensorSender):
            return EdgeEnd(announces=False, carrier=lane.add_sending(plan, number, writer)), writer
        if inlines and type(writer.ring) is RingWriter:
            return EdgeEnd(inlines, carrier=writer.ring), writer
        return EdgeEnd(inlines, carrier=partial(self.outboxes.send, writer)), writer

    def _hold(self, users: int, load: Callable[[], Any]) -> Any:
        try:
            value = load()
            value = copies.of_value(users, value, self._device) if users > 1 else value
        except RingClosed:
            raise
        except BaseException as error:
            return error.with_traceback(None)
        return value if type(value) is Copies else Copies(lambda: value)

    def load(self, edge: int, message: Any) -> Any:
        """The value of what a port has kept."""
        if isinstance(message, BaseException):
            raise message
        value = message.take() if type(message) is Copies else self._decoders[edge](message)
        if type(value) is Failure:  # the message was lost between hosts
            raise value.error()
        return value

    def load_held(self, edge: int, message: Any) -> Any:
        """Its step is given it again and again, as it would be a constant."""
        return copies.of_constant(self.load(edge, message))

    def snapshot(self, value: Any) -> Any:
        """A value that cannot be pickled stays itself. It fails only if it has to be sent."""
        try:
            made = copies.of_value(2, value, self._device)
            return made.take() if type(made) is Copies else made
        except MemoryError:
            raise
        except Exception:
            return value

    def close(self) -> None:
        self.outboxes.close()


def relaying(function: Callable[..., Any], *args: Any) -> Any:
    """Values to and from replicas may pass through an actor that has no accelerator."""
    token = is_relayed.set(True)
    try:
        return function(*args)
    finally:
        is_relayed.reset(token)


def _find_relays(plan: MailboxPlan) -> set[int]:
    block_of = {port: number for number, block in enumerate(plan.blocks) for port in block.ports}
    writers: dict[int, list[int]] = defaultdict(list)
    for edge in plan.edges:
        for port, _ in edge.taps if edge.block is not None else ():
            writers[block_of[port]].append(edge.block or 0)
    pending = [edge.block for edge in plan.edges if not edge.taps]
    relays: set[int] = set()
    while pending:
        number = pending.pop()
        if number is not None and number not in relays and plan.blocks[number].kind in _RELAYS:
            relays.add(number)
            pending += *writers[number], plan.blocks[number].partner
    return relays


def _unpack_now(reader: EdgeReader, hold: Callable[..., Any], message: Any) -> Any:
    """Such a transport may need each message unpacked, in order, whether or not it is wanted."""
    return message if isinstance(message, BaseException) else hold(lambda: reader.unpack(message))


def _unpack_from_lane(reader: EdgeReader, hold: Callable[..., Any], message: Any) -> Any:
    """A lane closes while its graph goes on."""
    try:
        return _unpack_now(reader, hold, message)
    except RingClosed:
        return ChannelClosedError("the replica that sent it has left the graph")
