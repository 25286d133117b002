"""Submits to an unordered graph, and reads its results, on the caller's own thread."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from .....channels._native._core import ResultTableFull, RingClosed, RingReader, dump_plain
from .....channels.arguments import Deadline, check_timeout
from .....channels.codec import Bundle, Failure, Fetchable, Message, decode
from .....channels.codec.copies import decode_copy
from .....channels.codec.failures import in_place_of_an_item
from .....channels.interrupts import is_interrupt
from .....channels.transport.base import EdgeWriter
from .....channels.transport.shm.async_wait import wait_async
from .....channels.transport.shm.mesh import Mesh
from ....compiler.flow import DRIVER
from ....compiler.mailbox import PortMode
from ....errors import ResultTimeoutError
from ...lanes import LaneWriter
from ...mailbox import EdgeEnd, Identity, decoder_for, is_stock, open_mailbox, open_peers
from .. import threads
from ..deadlines import Terms, exceeded
from ..refs import CompiledDAGRef
from ..session import Session
from .control import Control
from .execution import Cut, Execution, StreamingExecution
from .holds import Holds
from .streams import StreamRef
from .table import ExecutionTable, cancelled
from .waiting import AsyncWaits, ExecutionWatch

_START = dump_plain(None)


class UnorderedSession(Session):
    is_ordered = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.supervisor.control = self._control
        self.supervisor.holds = Holds(self._mailbox, self.observer)
        outputs, has_streams = self.plan.driver.outputs, self.has_streams
        self._has_one_ref = self._outputs is None and not has_streams
        self._new_execution: Callable[[], Execution] = (
            partial(StreamingExecution, self._mailbox, self._streams)
            if has_streams
            else partial(Execution, self._mailbox)
        )
        self._outputs_are_results = not has_streams and outputs == tuple(self._singles)
        self._may_resolve_plain = self._outputs_are_results and all(
            decoder in (decode, decode_copy) for decoder in self._decoders.values()
        )
        self._table.plain_inputs += self._plain_inputs()

    def _plain_inputs(self) -> list[bytes | None]:
        """What `_stage` would give for a plain value, with None in the place of its message. If
        it is empty, every call goes through `_stage`."""
        if self.has_streams or not self._may_commit_plain:
            return []
        return [None if at else _START for at in self._order]

    def _open_edges(self, mesh: Mesh) -> dict[int, RingReader]:
        plan, layout = self.plan, self.plan.driver.mailbox
        assert layout is not None and plan.dataflow is not None
        ends: list[EdgeEnd] = []
        writers: dict[int, Any] = {}
        #: By edge.
        self._decoders: dict[int, Callable[[Message], Any]] = {}
        for number, edge in enumerate(layout.edges):
            assert edge.channel is not None
            planned = plan.channels[edge.channel]
            channel = planned.type.create_channel(planned.route, mesh)
            if edge.far_party is not None:  # each lane has its own ring
                ends.append(EdgeEnd())
                self._decoders |= {number: decoder_for(edge)} if edge.taps else {}
                writers |= {} if edge.taps else {edge.channel: LaneWriter(channel.open_encoder())}
                continue
            end = channel.open_reader() if edge.taps else channel.open_writer()
            ends.append(EdgeEnd(is_stock(channel), carrier=end.ring))
            if not edge.taps:
                writers[edge.channel] = end
            else:
                unpack = getattr(end, "unpack")  # noqa: B009
                self._decoders[number] = decoder_for(edge) if unpack is decode else unpack
        self._order_inputs(writers)
        dataflow = plan.dataflow
        # A replica may die, or have no call, and so never say that it has left a loop.
        pools = {pool.party for pool in dataflow.pools}
        leaders = {s.leader for s in dataflow.scopes if s.max_active and pools & set(s.parties)}
        roles = {
            party: (bool(actor.mailbox.blocks), party in dataflow.awaited, party in leaders)
            for party, actor in enumerate(plan.actors, start=1)
            if actor.mailbox and party not in pools
        }
        peers = open_peers(layout, plan.channels, mesh, _no_link, roles)
        buffer = self._settings.stream_buffer_items, self._settings.stream_buffer_bytes
        identity = Identity(dataflow, DRIVER, DRIVER)
        self._mailbox = open_mailbox(layout, plan.channels, mesh, peers, ends, (), buffer, identity)
        places = [scope.max_active for scope in plan.dataflow.scopes if scope.max_active]
        self._mailbox.max_active = min(places, default=0)
        self._ports = layout.ports
        self._singles = range(sum(port.mode is not PortMode.ITEMS for port in layout.ports))
        self._streams = range(len(self._singles), len(layout.ports))
        self.has_streams = bool(self._streams)
        limit = self._settings.max_inflight_executions
        self._table = ExecutionTable(self._mailbox, self._streams, limit)
        self.result_table: Any = self._table
        self._control = Control(plan, self._table, mesh)
        self.waits = AsyncWaits(self._mailbox, mesh.notifier)
        return {}

    def _order_inputs(self, writers: dict[int, EdgeWriter]) -> None:
        """`writers` is by channel, in the order of the mailbox's edges."""
        sent = list(self.plan.driver.sent)
        self._writers = list(map(writers.__getitem__, sent))
        # `_pack` gives a tick first, whose place stands for the start and for routes.
        self._order = [sent.index(channel) + 1 if channel in sent else 0 for channel in writers]

    def _make_refs(self, entry: Any, echoes: Bundle | None) -> Any:
        refs = [
            StreamRef(self, entry, index, output)
            if type(output) is int and output in self._streams
            else CompiledDAGRef(self, entry, index, echoes)
            for index, output in enumerate(self.plan.driver.outputs)
        ]
        if self._streams and refs[1:]:
            entry.finalizers = [
                self.supervisor.leave_with(ref, entry.activation, ref._port)
                for ref in refs
                if isinstance(ref, StreamRef)
            ]
        return refs if self.plan.driver.is_multi_output else refs[0]

    def _in_order(self, messages: tuple[Message, ...]) -> list[Any]:
        return [messages[at] if at else _START for at in self._order]

    def _stage(self, messages: tuple[Message, ...]) -> tuple[Any, ...]:
        return self._mailbox.stage(tuple(self._in_order(messages)))

    def submit(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool = False,
        terms: Terms | None = None,
    ) -> Any:
        table, execution, echoes = self._table, self._new_execution(), None
        try:
            if terms is not None:
                execution.activation.priority = terms.priority
            is_short = len(args) == 1 and not (kwargs or table.waiting)
            if not (is_short and execution.commit_plain(table.plain_inputs, args[0])):
                echoes = self._submit_any(execution, args, kwargs, is_exempt, terms)
            if terms is not None:
                self._deadlines.add(self, execution, terms)
        except BaseException:
            self._deadlines.add(self, execution, terms, is_retry=True)
            raise
        if self._has_one_ref:
            return CompiledDAGRef(self, execution, 0, echoes)  # type: ignore[arg-type]
        return self._make_refs(execution, echoes)

    def _submit_any(
        self,
        execution: Execution,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool,
        terms: Terms | None,
    ) -> Bundle | None:
        table, activation, messages = self._table, execution.activation, None
        execution.is_exempt, execution.thread = is_exempt, threading.get_ident()
        table.calls[execution] = None
        try:
            table.begin(execution)
            messages, echoes = self._pack(args, kwargs)
            table.commit(self._stage(messages), self._seconds_to_submit(terms), execution)
        except (RingClosed, ResultTableFull) as refusal:
            raise self._refusal(refusal) from None
        finally:  # no call comes before the first notify, as Ctrl-C could follow it
            activation.is_abandoned = True
            del table.calls[execution]
            if has_waited := execution in table.waiting:
                del table.waiting[execution]
            if not activation.is_submitted:
                activation.notify()
                self._withdraw(messages or ())
            elif has_waited and (table.waiting or self._waiting_tasks):
                activation.notify()  # those may have been waiting for this one
        if not activation.is_submitted:
            raise self._no_room(terms)
        return echoes

    async def submit_async(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool = False,
        terms: Terms | None = None,
    ) -> Any:
        table, execution, echoes = self._table, self._new_execution(), None
        try:
            if terms is not None:
                execution.activation.priority = terms.priority
            is_short = len(args) == 1 and not (kwargs or table.waiting or self._waiting_tasks)
            if not (is_short and execution.commit_plain(table.plain_inputs, args[0])):
                echoes = await self._submit_any_async(execution, args, kwargs, is_exempt, terms)
            if terms is not None:
                self._deadlines.add(self, execution, terms)
        except BaseException:
            self._deadlines.add(self, execution, terms, is_retry=True)
            raise
        if self._has_one_ref:
            return CompiledDAGRef(self, execution, 0, echoes)  # type: ignore[arg-type]
        return self._make_refs(execution, echoes)

    async def _submit_any_async(
        self,
        execution: Execution,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool,
        terms: Terms | None,
    ) -> Bundle | None:
        table, activation, messages = self._table, execution.activation, None
        execution.is_exempt, execution.thread = is_exempt, threading.get_ident()
        table.calls[execution] = None
        try:
            table.begin(execution)
            messages, echoes = self._pack(args, kwargs)
            staged = execution.messages = self._stage(messages)
            is_first = is_exempt or asyncio.get_running_loop() not in self._waiting_tasks
            if not (is_first and table.commit(staged, 0, execution)):
                await self._commit_later(staged, execution, terms)
        except (RingClosed, ResultTableFull) as refusal:
            raise self._refusal(refusal) from None
        finally:
            activation.is_abandoned, execution.messages = True, None
            del table.calls[execution]
            if not activation.is_submitted:
                activation.notify()
                self._withdraw(messages or ())
        if not activation.is_submitted:
            raise await self._no_room_async(terms)
        return echoes

    async def _commit_later(
        self, staged: tuple[Any, ...], execution: Execution, terms: Terms | None
    ) -> None:
        table, tasks = self._table, self._waiting_tasks
        deadline, room = Deadline(self._seconds_to_submit(terms)), table.room_for(execution)
        if execution.is_exempt:
            while table.commit(staged, 0, execution) is None and not deadline.passed:
                await wait_async((room,), (self.notifier,), deadline.left())
            return
        with tasks.enter(execution.activation.priority) as own:
            if not await tasks.reach_front(own, deadline.left()):
                return
            while not (tasks.is_first(own) and table.commit(staged, 0, execution)):
                if execution.is_submitted or deadline.passed:
                    return
                await wait_async((room,), (self.notifier,), deadline.left())

    def resolve(self, entry: Any, echoes: Bundle | None, timeout: float | None) -> Any:
        execution: Execution = entry
        seconds = self._settings.get_timeout if timeout is None else check_timeout(timeout)
        if not execution.wait(seconds):
            raise self.timed_out(execution.number, seconds)
        if self._may_resolve_plain and (outcome := execution.set_plain_result()):
            return outcome
        activation = execution.activation
        if activation.failure is not None or activation.missing:
            activation.keep_rest()  # as in `raisable`
            return execution.set_result(activation.failure or Cut(self.closed_error))
        values: list[Any] = [None] * len(self._ports)
        for port in self._singles:
            if (token := activation.peek(port)) is None:
                return execution.outcome  # another thread was quicker
            values[port] = self._load(port, token[1], token[2])
            if type(values[port]) is Failure:
                return execution.set_result(values[port])
        try:
            outputs = values if self._outputs_are_results else self._arrange(values, echoes)
            outcome = execution.set_result(outputs)
        except (Exception, SystemExit) as error:
            if is_interrupt(error):
                raise
            return execution.set_result(Failure.of(error, "an output", _LOADING))
        for port in self._singles:
            activation.close_port(port)
        return outcome

    async def resolve_async(self, entry: Any, echoes: Bundle | None) -> Any:
        activation, seconds = entry.activation, self._settings.get_timeout
        if not await self.waits.until(activation, entry, seconds):
            raise await threads.run("report", partial(self.timed_out, entry.number, seconds))
        for port in self._singles:
            if (token := activation.peek(port)) and type(token[2]) is Fetchable:  # fetching blocks
                return await asyncio.to_thread(self.resolve, entry, echoes, 0)
        return self.resolve(entry, echoes, None)

    def _load(self, port: int, edge: int, message: Any) -> Any:
        """The value, or a Failure."""
        try:
            if type(message) is not bytes and isinstance(message, BaseException):
                raise message
            return self._decoders[edge](message)
        except (Exception, SystemExit) as error:
            if is_interrupt(error):
                raise
            return Failure.of(error, self._ports[port].label, _LOADING)

    def load(self, execution: Execution, port: int, edge: int, message: Any) -> Any:
        """An item. If it cannot be had, the stream stays at it, and the rest is cancelled."""
        item = self._load(port, edge, message)
        if type(item) is Failure:
            execution.fail(item)
            raise self.raisable(execution, item)
        return item

    def raisable(self, execution: Execution, why: Failure | Cut | None) -> BaseException:
        """With no reason, the graph has stopped."""
        # The caller may never read the items before it, which must not keep a place in a loop.
        execution.activation.keep_rest()
        if type(why) is Failure:
            self.supervisor.unread_errors.on_raised(execution.number, why)
        return self.closed_error() if why is None else in_place_of_an_item(why.error())

    def timed_out(
        self, number: int, seconds: float | None, item: int | None = None
    ) -> ResultTimeoutError:
        if item is None:
            return super().timed_out(number, seconds)
        return ResultTimeoutError(
            f"item {item} of execution {number} did not come within {seconds} s, and can be "
            f"waited for again.{self.observer.blame(number, seconds)}"
        )

    @property
    def _oldest(self) -> int:
        return self._table.oldest

    def cancel(self, entry: Any) -> None:
        if entry.outcome is None or self._streams or entry.failure is not None:
            self._cut(entry, cancelled(f"execution {entry.number} was cancelled"))

    def is_running(self, number: int) -> bool:
        return self._mailbox.find(number) is not None

    def expire(self, number: int, entry: Any, deadline: float) -> None:
        if entry is not None:
            self._cut(entry, Cut(partial(exceeded, number, deadline), is_cancel=True))
        elif (activation := self._mailbox.find(number)) is not None:
            activation.cancel()

    def _cut(self, execution: Execution, cut: Cut) -> None:
        if self._mailbox.is_closed:
            return
        self._mailbox.exchange()
        if execution.fail(cut) and execution.failure is cut:
            for port in range(len(self._ports)):
                execution.activation.close_port(port)

    def watch(self, entries: list[Any]) -> ExecutionWatch:
        return ExecutionWatch(self._mailbox, entries)


_LOADING = "loading its result in the driver"


def _no_link(peer: int, writer: Any) -> Any:
    raise AssertionError("the driver writes only to rings")
