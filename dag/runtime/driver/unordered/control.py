"""Decides what stops when a step fails or a reader leaves, on the reactor's thread.

An actor that reports either waits for a CLOSE that answers it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgpack

from .....channels._native._core import Activation, arm
from .....channels.codec import Failure
from .....channels.control.reactor import Reactor
from .....channels.transport.shm.mesh import Mesh
from ....compiler.flow import DRIVER
from ....compiler.plan import Plan
from ....errors import copy_error
from ... import protocol
from .execution import Cut, Execution, Until
from .table import ExecutionTable

#: While callers are receiving, the reactor only looks this often whether they still are.
_TENDING_SECONDS = 0.002


class Control:
    def __init__(self, plan: Plan, table: ExecutionTable, mesh: Mesh) -> None:
        assert plan.stops is not None and plan.driver.mailbox is not None
        self._stops, self._mailbox, self._notifier = plan.stops, table.mailbox, mesh.notifier
        self._parties = [p for p, a in enumerate(plan.actors, 1) if a.mailbox and a.mailbox.blocks]
        self._pools = {pool.party: pool for pool in plan.dataflow.pools} if plan.dataflow else {}
        self._exchanges = 0
        self._is_resting = False
        #: By execution: the readers that have left.
        self._left: dict[int, tuple[Activation, set[Any]]] = {}
        self._subscription: Any = None

    def _send(self, activation: Activation, party: int, kind: str, *fields: Any) -> None:
        notice = msgpack.packb((kind, activation.number, *fields))
        if party in self._pools:
            activation.tell_pool(party, notice)
        else:
            self._mailbox.notice(party, notice)

    def _answer(self, process: int, key: int) -> None:
        self._mailbox.notice(process, msgpack.packb((protocol.CLOSE, key, True, ())))

    def on_failure(
        self, process: int, party: int, number: int, failure: Failure, place: Sequence[int]
    ) -> Execution | None:
        """Returns the execution if a caller may yet read the error. `place` has the key, the block
        and the item, unless it came from a block that had ended."""
        self._mailbox.exchange()
        if not place:
            return None
        key, block, item = place
        execution = None
        if (activation := self._mailbox.find(number)) is not None:
            execution = self._abort(activation, failure, failure.message, (party, block), item)
        self._answer(process, key)
        return execution

    def on_lost(self, activation: Activation, pool: int, item: int, error: BaseException) -> None:
        """A call will not be done. It has held a pin on its activation."""
        step = self._pools[pool].label
        is_item = self._pools[pool].takes_items
        report = Failure.of(error, step).message if is_item else b""
        cut = Cut(partial(copy_error, error))
        self._abort(activation, cut, report, (pool, 0) if is_item else None, item)
        activation.unpin()
        self._mailbox.exchange()

    def _abort(
        self,
        activation: Activation,
        failure: Failure | Cut,
        report: bytes,
        block: tuple[int, int] | None,
        item: int,
    ) -> Execution | None:
        """With no block, no item before this one is waited for."""
        execution: Execution | None = activation.owner and activation.owner()
        abort = None if block is None else self._stops.after_failure(*block)
        if abort is not None and not any(abort.survivors.values()):
            abort = None
        if execution is not None:
            execution.fail(failure, abort and abort.ports)
        activation.has_failed = True
        if abort is None:
            activation.cancel()
            return execution
        for other in () if activation.is_cancelled else self._parties:
            blocks = abort.survivors.get(other, ()), abort.limited.get(other, ())
            self._send(activation, other, protocol.ABORT, *blocks, item, report)
        return execution

    def on_left(self, process: int, party: int, number: int, key: int, reader: int) -> None:
        """`reader` is a block, or one of the driver's ports."""
        activation = self._mailbox.find(number)
        if activation is not None and not activation.is_cancelled:
            left = self._left.setdefault(number, (activation, set()))[1]
            for other, blocks in self._stops.after_leaving(left, (party, reader)).items():
                if other != DRIVER:
                    self._send(activation, other, protocol.CLOSE, False, blocks)
        if process != DRIVER:
            self._answer(process, key)
        if len(self._left) > 2 * (self._mailbox.submitted - self._mailbox.completed):
            self.tidy()

    def on_dropped(self, activation: Activation, port: int) -> None:
        """A stream's ref is gone. Its items go too, although other refs keep the execution."""
        self.on_left(DRIVER, DRIVER, activation.number, 0, port)
        activation.close_port(port)

    def tidy(self) -> None:
        self._left = {number: entry for number, entry in self._left.items() if entry[0].is_live}

    def flush(self, reactor: Reactor) -> None:
        """Go on sending what the actors had no room for, and the calls that are held back, whether
        or not any caller waits."""
        mailbox = self._mailbox
        if self._is_resting:
            return
        if mailbox.is_closed or self._is_flushed():
            return self.close(reactor)
        if mailbox.holds_calls and mailbox.exchanges != self._exchanges:
            return self._rest(reactor)
        if self._subscription is None:
            self._subscription = self._notifier.subscribe()
            reactor.watch(self._subscription, lambda: self.flush(reactor))
        self._subscription.clear()
        if arm((Until(mailbox, self._is_flushed),)):
            self.close(reactor)
        self._exchanges = mailbox.exchanges

    def _is_flushed(self) -> bool:
        mailbox = self._mailbox
        mailbox.is_tended = False  # first, so that the next call to be held back raises the alarm
        if mailbox.holds_calls:
            mailbox.is_tended = True
            return False
        return not mailbox.is_dirty

    def _rest(self, reactor: Reactor) -> None:
        """Waking for each answer would take the GIL from a caller who is reading them anyway."""

        def go_on() -> None:
            self._is_resting = False
            self.flush(reactor)

        self.close(reactor)
        self._is_resting, self._exchanges = True, self._mailbox.exchanges
        reactor.call_later(_TENDING_SECONDS, go_on)

    def close(self, reactor: Reactor) -> None:
        if self._subscription is not None:
            reactor.unwatch(self._subscription)
            self._subscription.close()
            self._subscription = None
