"""Decides what stops when a step fails or a reader leaves, on the reactor's thread.

An actor that reports either waits for a CLOSE that answers it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgpack

from .....channels._native._core import Activation, arm
from .....channels.codec import Failure
from .....channels.control.reactor import Reactor
from .....channels.transport.shm.mesh import Mesh
from ....compiler.flow import DRIVER
from ....compiler.plan import Plan
from ... import protocol
from .execution import Execution, Until
from .table import ExecutionTable


class Control:
    def __init__(self, plan: Plan, table: ExecutionTable, mesh: Mesh) -> None:
        assert plan.stops is not None and plan.driver.mailbox is not None
        self._stops, self._mailbox, self._notifier = plan.stops, table.mailbox, mesh.notifier
        self._peer_of = {link.peer: n for n, link in enumerate(plan.driver.mailbox.links)}
        self._parties = [p for p, a in enumerate(plan.actors, 1) if a.mailbox and a.mailbox.blocks]
        #: By execution: the readers that have left.
        self._left: dict[int, tuple[Activation, set[Any]]] = {}
        self._subscription: Any = None

    def _send(self, party: int, *fields: Any) -> None:
        self._mailbox.notice(self._peer_of[party], msgpack.packb(fields))

    def on_failure(
        self, party: int, number: int, failure: Failure, block: int | None = None, item: int = 0
    ) -> Execution | None:
        """Returns the execution if a caller may yet read the error. With no block, it came from
        one that had ended."""
        self._mailbox.exchange()
        if block is None or (activation := self._mailbox.find(number)) is None:
            return None
        execution: Execution | None = activation.owner and activation.owner()
        abort = self._stops.after_failure(party, block)
        has_survivors = any(abort.survivors.values())
        if execution is not None:
            execution.fail(failure, abort.ports if has_survivors else None)
        activation.has_failed = True
        if not has_survivors:
            activation.cancel()
        for other in () if activation.is_cancelled else self._parties:
            blocks = abort.survivors.get(other, ()), abort.limited.get(other, ())
            self._send(other, protocol.ABORT, number, *blocks, item, failure.message)
        self._send(party, protocol.CLOSE, number, True, ())
        return execution

    def on_left(self, party: int, number: int, reader: int) -> None:
        """`reader` is a block, or one of the driver's ports."""
        if (activation := self._mailbox.find(number)) is None:
            return
        closing: Mapping[int, Sequence[int]] = {}
        if not activation.is_cancelled:
            left = self._left.setdefault(number, (activation, set()))[1]
            closing = self._stops.after_leaving(left, (party, reader))
        for other in {party, *closing} - {DRIVER}:
            self._send(other, protocol.CLOSE, number, other == party, closing.get(other, ()))
        if len(self._left) > 2 * (self._mailbox.submitted - self._mailbox.completed):
            self.tidy()

    def on_dropped(self, activation: Activation, port: int) -> None:
        """A stream's ref is gone. Its items go too, although other refs keep the execution."""
        self.on_left(DRIVER, activation.number, port)
        activation.close_port(port)

    def tidy(self) -> None:
        self._left = {number: entry for number, entry in self._left.items() if entry[0].is_live}

    def flush(self, reactor: Reactor) -> None:
        """Go on sending what the actors had no room for, whether or not any caller waits."""
        mailbox = self._mailbox
        if self._subscription is None:
            if not mailbox.is_dirty or mailbox.is_closed:
                return
            self._subscription = self._notifier.subscribe()
            reactor.watch(self._subscription, lambda: self.flush(reactor))
        self._subscription.clear()
        if arm((Until(mailbox, lambda: not mailbox.is_dirty),)):
            self.close(reactor)

    def close(self, reactor: Reactor) -> None:
        if self._subscription is not None:
            reactor.unwatch(self._subscription)
            self._subscription.close()
            self._subscription = None
