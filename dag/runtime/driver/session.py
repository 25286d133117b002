"""The driver's side of a running graph. The caller's own thread submits and reads.

The hot path takes no lock. What must be atomic is one call on the result table, so any number of
threads may be here at once, and Ctrl-C may come between any two instructions.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....channels._native._core import (
    Entry,
    ResultTable,
    ResultTableFull,
    RingClosed,
    RingReader,
    wait,
)
from ....channels.arguments import Deadline, check_timeout
from ....channels.codec import Bundle, Failure, Fetchable, Message, decode
from ....channels.control.descriptors import Descriptor
from ....channels.interrupts import is_interrupt
from ....channels.platform import Placement
from ....channels.platform.error_types import TaskCancelledError
from ....channels.transport.base import EdgeWriter
from ....channels.transport.shm.async_wait import TaskQueues, wait_async, wake_early
from ....channels.transport.shm.mesh import Mesh
from ...compiler.plan import CLOCK, Plan
from ...errors import (
    CapacityExceededError,
    GraphClosedError,
    ResultTimeoutError,
    SubmitTimeoutError,
)
from ...nodes.patterns import assemble
from ...settings import Settings
from . import threads
from .backlog import Backlog
from .deadlines import Deadlines, Terms, exceeded
from .inputs import InputSignature
from .observer import CallBeside, Observer
from .partly_read import PartlyRead
from .peers import Peer
from .refs import CompiledDAGRef
from .supervisor import Supervisor

_TICK = b""
_PAUSE_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class _Unfinished:
    """The outcome of an execution that its graph did not finish."""

    error: Callable[[], BaseException]


class Session:
    """Of an ordered graph. That of an unordered one opens other edges, and has its own table."""

    is_ordered = True
    #: Whether an output is a stream, which may never end.
    has_streams = False
    #: Whether the user has said that steps of different actors wait for each other.
    has_lockstep = False

    def __init__(
        self,
        graph_id: str,
        plan: Plan,
        settings: Settings,
        constants: Bundle,
        mesh: Mesh,
        peers: dict[int, Peer],
        descriptors: dict[int, list[Descriptor]],
        placements: Sequence[Placement],
        call_beside: CallBeside,
    ) -> None:
        driver = plan.driver
        self._settings = settings
        self.graph_id = graph_id
        self.plan = plan
        self._constants = constants
        self._signature = InputSignature([*driver.inputs, *driver.echoes], driver.positions)
        self._waiting_tasks = TaskQueues()  # for room to submit
        self._deadlines = Deadlines()
        self._labels = [plan.channels[channel].label for channel in driver.results]
        self.mesh, self.notifier = mesh, mesh.notifier
        self._writers: list[EdgeWriter] = []
        self._unpackers: list[Callable[[Message], Any]] = []
        rings = self._open_edges(mesh)
        in_groups = (party for group in plan.groups for party in group.members)
        self.observer = Observer(
            settings.name, plan, placements, self.result_table, rings, call_beside
        )
        self.supervisor = Supervisor(
            mesh,
            self.result_table,
            self._writers,
            peers,
            descriptors,
            in_groups,
            self.observer,
            settings.teardown_timeout,
        )
        #: Whether anyone has been told why the graph closed.
        self.has_raised_close_reason = False
        # What the commonest graphs need, ready to hand.
        takes_one = list(driver.inputs) in ([None], [0]) and not driver.echoes
        self._pack_one = self._writers[0].pack if takes_one else None
        self._submit_timeout = settings.submit_timeout
        self._outputs = range(len(driver.outputs)) if driver.is_multi_output else None
        may_be_partly_read = settings.max_buffered_results is not None and len(driver.outputs) > 1
        self._partly_read = PartlyRead(len(driver.outputs)) if may_be_partly_read else None
        self._outputs_are_results = driver.outputs == tuple(range(len(driver.results)))
        self._may_commit_plain = takes_one and self._writers[0].is_plain
        self._may_resolve_plain = (
            self._outputs_are_results
            and all(unpack is decode for unpack in self._unpackers)
            and settings.get_timeout is None
            and settings.max_buffered_results is None
        )

    def _open_edges(self, mesh: Mesh) -> dict[int, RingReader]:
        """Sets `result_table`, `_writers` (by input) and `_unpackers` (by result). Returns the
        rings that the driver reads, by channel."""
        plan, driver = self.plan, self.plan.driver
        inputs, results = (
            [c.type.create_channel(c.route, mesh) for c in map(plan.channels.__getitem__, ids)]
            for ids in (driver.inputs.values(), driver.results)
        )
        self._writers = [channel.open_writer() for channel in inputs]
        readers = [channel.open_reader() for channel in results]
        self._unpackers = [reader.unpack for reader in readers]
        self._rings = (
            mesh.ring_writer(plan.channels[CLOCK].route),
            *(w.ring for w in self._writers),
        )
        limit = self._settings.max_inflight_executions or 0
        result_rings = tuple(reader.ring for reader in readers)
        self.result_table = ResultTable(self._rings, result_rings, limit)
        return dict(zip(driver.results, result_rings, strict=True))

    def _make_refs(self, entry: Entry, echoes: Bundle | None) -> Any:
        """What `execute` returns."""
        if self._outputs is None:
            return CompiledDAGRef(self, entry, 0, echoes)
        if self._partly_read is not None:
            return self._partly_read.make_refs(self, entry, echoes)
        return [CompiledDAGRef(self, entry, index, echoes) for index in self._outputs]

    def submit(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool = False,
        terms: Terms | None = None,
    ) -> Any:
        """`is_exempt` says that no pause holds it back."""
        entry = echoes = None
        if self._may_commit_plain and len(args) == 1 and not kwargs and terms is None:
            entry = self.result_table.commit_plain(args[0])
        if entry is None:
            entry, echoes = self._submit(args, kwargs, is_exempt, terms)
        if self._outputs is None:  # the commonest case is spared a call
            return CompiledDAGRef(self, entry, 0, echoes)
        return self._make_refs(entry, echoes)

    def _submit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_exempt: bool, terms: Terms | None
    ) -> tuple[Entry, Bundle | None]:
        entry = messages = None
        try:
            with self.result_table.begin(is_exempt) as entry:
                messages, echoes = self._pack(args, kwargs)
                self.result_table.commit(messages, self._seconds_to_submit(terms), entry)
            if terms is not None:
                self._deadlines.add(self, entry, terms)
        except (RingClosed, ResultTableFull) as refusal:
            raise self._refusal(refusal) from None
        except BaseException:
            self._deadlines.add(self, entry, terms, is_retry=True)
            raise
        finally:
            if messages and entry and not entry.is_submitted:
                self._withdraw(messages)
        if not entry.is_submitted:
            raise self._no_room(terms)
        return entry, echoes

    async def submit_async(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_exempt: bool = False,
        terms: Terms | None = None,
    ) -> Any:
        entry = messages = None
        is_short = len(args) == 1 and not (kwargs or terms or self._waiting_tasks)
        if self._may_commit_plain and is_short and (entry := self.result_table.commit_plain(*args)):
            return self._make_refs(entry, None)
        try:
            with self.result_table.begin(is_exempt) as entry:
                messages, echoes = self._pack(args, kwargs)
                prepared = tuple(map(lambda ring, one: ring.stage(one), self._rings, messages))
                is_first = asyncio.get_running_loop() not in self._waiting_tasks
                if is_exempt:
                    await self._commit_past_pauses(prepared, entry, terms)
                elif not (is_first and self.result_table.commit(prepared, 0, entry)):
                    entry.messages = prepared
                    await self._commit_in_order(prepared, entry, terms)
            if terms is not None:
                self._deadlines.add(self, entry, terms)
        except (RingClosed, ResultTableFull) as refusal:
            raise self._refusal(refusal) from None
        except BaseException:
            self._deadlines.add(self, entry, terms, is_retry=True)
            raise
        finally:
            if messages and entry and not entry.is_submitted:
                self._withdraw(messages)
        if not entry.is_submitted:
            raise await self._no_room_async(terms)
        return self._make_refs(entry, echoes)

    def _seconds_to_submit(self, terms: Terms | None) -> float | None:
        return terms.seconds_to_submit(self._submit_timeout) if terms else self._submit_timeout

    async def _commit_in_order(
        self, prepared: tuple[Any, ...], entry: Entry, terms: Terms | None
    ) -> None:
        deadline = Deadline(self._seconds_to_submit(terms))
        with self._waiting_tasks.enter() as at_front:
            if not await self._waiting_tasks.reach_front(at_front, deadline.left()):
                return
            while self.result_table.commit(prepared, 0, entry) is None and not deadline.passed:
                await wait_async((self.result_table,), (self.notifier,), deadline.left())

    async def _commit_past_pauses(
        self, prepared: tuple[Any, ...], entry: Entry, terms: Terms | None
    ) -> None:
        """A table that is held never becomes ready, so this waits for the work in the way."""
        deadline = Deadline(self._seconds_to_submit(terms))
        while self.result_table.commit(prepared, 0, entry) is None and not deadline.passed:
            if self.result_table.holds_exempt or (marker := self.result_table.marker()) is None:
                await asyncio.sleep(_PAUSE_POLL_SECONDS)  # someone has paused this very graph
            else:
                await wait_async((marker,), (self.notifier,), deadline.left())

    def _pack(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Message, ...], Bundle | None]:
        """A message for each ring, and a snapshot of the inputs that are also outputs."""
        if self._pack_one is not None and len(args) == 1 and not kwargs:
            values: Sequence[Any] = args
        else:
            values = self._signature.select(args, kwargs)
        return self._pack_values(values, self._pack_one)

    def _pack_values(
        self, values: Sequence[Any], pack_one: Callable[[Any], Message] | None
    ) -> tuple[tuple[Message, ...], Bundle | None]:
        try:
            if pack_one is not None:
                return (_TICK, pack_one(values[0])), None
            return self._pack_each(values)
        except Exception as error:
            if isinstance(error, MemoryError) or is_interrupt(error):
                raise
            raise TypeError(f"an argument of execute() cannot be serialized: {error}") from error

    def _pack_each(self, values: Sequence[Any]) -> tuple[tuple[Message, ...], Bundle | None]:
        messages: list[Message] = [_TICK]
        try:
            for writer, value in zip(self._writers, values):  # noqa: B905
                messages.append(writer.pack(value))
            echoed = values[len(self._writers) :]
            return tuple(messages), Bundle.of(echoed) if echoed else None
        except BaseException:
            self._withdraw(messages)
            raise

    def _withdraw(self, messages: Sequence[Message]) -> None:
        for writer, message in zip(self._writers, messages[1:], strict=False):
            writer.withdraw(message)

    def _refusal(self, why: Exception) -> BaseException:
        if isinstance(why, RingClosed):
            return self.closed_error()
        return CapacityExceededError(
            f"{self._settings.max_inflight_executions} executions are in flight, which is this "
            "graph's max_inflight_executions; get a result or let one finish, or raise the limit"
        )

    async def _no_room_async(self, terms: Terms | None) -> BaseException:
        if terms is not None:
            terms.check_deadline("room")
        return await _in_thread(self._submit_timeout, self._no_room)

    def _no_room(self, terms: Terms | None = None) -> SubmitTimeoutError:
        if terms is not None:
            terms.check_deadline("room")
        cause = self.observer.blame(None, self._submit_timeout)
        return SubmitTimeoutError(
            f"the graph had no room for another execution within {self._submit_timeout} s "
            f"(submit_timeout), and this one was not submitted.{cause}"
        )

    def timed_out(self, number: int, seconds: float | None) -> ResultTimeoutError:
        return ResultTimeoutError(
            f"execution {number} did not finish within {seconds} s, and can be waited for "
            f"again.{self.observer.blame(number, seconds)}"
        )

    def closed_error(self) -> BaseException:
        self.has_raised_close_reason = True
        reason = self.supervisor.close_reason
        return reason.error() if reason else GraphClosedError(self.supervisor.refusal)

    def error_of(self, entry: Entry) -> BaseException:
        """For a caller who is about to raise it."""
        error: BaseException = entry.outcome.error()
        if type(entry.outcome) is Failure:
            self.supervisor.unread_errors.on_raised(entry.number, entry.outcome)
        return error

    def cancel(self, entry: Entry) -> None:
        if entry.outcome is None:
            words = f"execution {entry.number} was cancelled"
            self._cancel(entry, partial(TaskCancelledError, None, words))

    def is_running(self, number: int) -> bool:
        """As of the last look at the results."""
        return number >= self.result_table.completed and self.supervisor.close_reason is None

    def expire(self, number: int, entry: Entry | None, deadline: float) -> None:
        if entry is not None:
            self._cancel(entry, partial(exceeded, number, deadline))
        elif not self.has_lockstep:
            self.result_table.count_cancel(number)
            self.supervisor.cancelled.append(number)
            self.supervisor.send_cancelled()

    def _cancel(self, entry: Entry, error: Callable[[], BaseException]) -> None:
        outcome, supervisor = _Unfinished(error), self.supervisor
        if not self.has_lockstep:
            if entry.cancel(outcome, supervisor.cancelled):
                supervisor.send_cancelled()
        elif entry.cancel(outcome, []):  # the actors are not told, or only some might skip it
            supervisor.unread_errors.on_cancelled(entry.number)
            wake_early(self.notifier, entry.number)

    @property
    def _oldest(self) -> int:
        """The number of the first execution that has not finished."""
        return self.result_table.completed

    def drain(self, timeout: float | None, with_calls: bool) -> None:
        seconds = self.seconds(timeout)
        deadline, backlog = Deadline(seconds), Backlog(self.result_table, with_calls)
        for source in backlog:
            if wait((source,), deadline.left()) is None:
                raise self.timed_out(self._oldest, seconds)
        if backlog.was_cut_short:
            raise self.closed_error()

    async def drain_async(self, timeout: float | None, with_calls: bool) -> None:
        seconds = self.seconds(timeout)
        deadline, backlog = Deadline(seconds), Backlog(self.result_table, with_calls)
        for source in backlog:
            if not await self._wait_async(source, deadline):
                late = partial(self.timed_out, self._oldest, seconds)
                raise await _in_thread(seconds, late)
        if backlog.was_cut_short:
            raise self.closed_error()

    def seconds(self, timeout: float | None) -> float | None:
        return self._settings.get_timeout if timeout is None else check_timeout(timeout)

    def resolve(self, entry: Entry, echoes: Bundle | None, timeout: float | None) -> Any:
        """Wait for the outcome: a list of the outputs, or something whose `error()` to raise."""
        if timeout is None and self._may_resolve_plain and (outcome := entry.set_plain_result()):
            return outcome
        seconds = self._settings.get_timeout if timeout is None else check_timeout(timeout)
        if not entry.wait(seconds):
            raise self.timed_out(entry.number, seconds)
        replies = entry.replies
        if replies is None:
            return entry.outcome  # another thread was quicker, or has cancelled it
        if self._settings.max_buffered_results is not None:
            self._check_buffered(entry, self._settings.max_buffered_results)
        if entry.failure is not None:
            return entry.set_result(entry.failure)
        if not entry.complete:
            return entry.set_result(_Unfinished(self.closed_error))
        values: list[Any] = []
        try:
            for unpack, reply in zip(self._unpackers, replies):  # noqa: B905
                if type(reply) is not bytes and isinstance(reply, BaseException):
                    raise reply
                value = unpack(reply)
                if type(value) is Failure:
                    return entry.set_result(value)
                values.append(value)
            if not self._outputs_are_results:
                values = self._arrange(values, echoes)
        except (Exception, SystemExit) as error:
            if is_interrupt(error):
                raise
            label = self._labels[len(values)] if len(values) < len(replies) else "an output"
            return entry.set_result(Failure.of(error, label, "loading its result in the driver"))
        return entry.set_result(values)

    async def resolve_async(self, entry: Entry, echoes: Bundle | None) -> Any:
        seconds = self._settings.get_timeout
        if not await self._wait_async(entry, Deadline(seconds), entry.number):
            raise await _in_thread(seconds, partial(self.timed_out, entry.number, seconds))
        if Fetchable in map(type, entry.replies or ()):  # fetching references blocks
            return await asyncio.to_thread(self.resolve, entry, echoes, 0)
        return self.resolve(entry, echoes, 0)

    async def _wait_async(
        self, source: Entry | ResultTable, deadline: Deadline, number: int | None = None
    ) -> bool:
        while True:
            await wait_async((source,), (self.notifier,), deadline.left(), number)
            if (is_ready := wait((source,), 0) is not None) or deadline.passed:
                return is_ready

    def _arrange(self, results: list[Any], echoes: Bundle | None) -> list[Any]:
        values = results + (echoes.open() if echoes else [])
        if self.plan.driver.constants:
            values += self._constants.open()
        return [assemble(output, values.__getitem__) for output in self.plan.driver.outputs]

    def _check_buffered(self, entry: Entry, limit: int) -> None:
        unread = entry.unclaimed_before
        if self._partly_read is not None:
            unread += self._partly_read.count_before(entry)
        if unread >= limit:
            raise CapacityExceededError(
                f"{unread} earlier executions have unread results, and this graph's "
                f"max_buffered_results is {limit}; read or drop them first, or raise the limit"
            )


async def _in_thread(waited: float | None, make: Callable[[], BaseException]) -> BaseException:
    """Finding a time-out's culprit blocks."""
    return await threads.run("report", make) if waited else make()
