"""The driver's questions to its actors, over their control connections."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from ....channels.control.connection import Connection
from ....channels.control.reactor import Reactor
from ....channels.waiting import Event
from ...observe.trace import Probe
from .. import protocol


class Answer(NamedTuple):
    sent_ns: int
    received_ns: int
    body: list[Any]

    @property
    def probe(self) -> Probe:
        """Every body starts with the actor's time."""
        return Probe(self.sent_ns, self.body[0], self.received_ns)


class _Inquiry:
    def __init__(self) -> None:
        self.sent_ns: dict[int, int] = {}
        self.answers: dict[int, Answer] = {}
        self.is_answered = Event()
        #: For one that nobody waits for.
        self.then: Callable[[dict[int, Answer]], None] | None = None


class Inquiries:
    """`ask` is for any thread, and the rest for the reactor's."""

    def __init__(self, connections: Mapping[int, Connection]) -> None:
        self._connections = connections
        self._open: dict[int, _Inquiry] = {}
        self._numbers = count()
        self.reactor: Reactor | None = None
        self._is_closed = False

    def ask(
        self, question: list[Any], seconds: float, parties: Collection[int] | None = None
    ) -> dict[int, Answer]:
        """The answers that come in time. An actor that is late still acts on the question."""
        reactor, number, inquiry = self.reactor, next(self._numbers), _Inquiry()
        if reactor is None:
            return {}
        try:
            self._open[number] = inquiry
            if not self._is_closed:  # only now, so that `close` cannot miss it
                reactor.call_soon(partial(self._send, number, inquiry, question, parties))
                inquiry.is_answered.wait(0 if reactor.is_this_thread() else seconds)
        finally:
            self._open.pop(number, None)
        return inquiry.answers.copy()

    def ask_then(
        self, question: list[Any], seconds: float, then: Callable[[dict[int, Answer]], None]
    ) -> None:
        """As `ask`, without waiting. If the connections are closed first, `then` is dropped."""
        assert self.reactor is not None
        number, inquiry = next(self._numbers), _Inquiry()
        self._open[number], inquiry.then = inquiry, then
        self.reactor.call_later(seconds, partial(self._end, number))
        self._send(number, inquiry, question, None)

    def _end(self, number: int) -> None:
        if (inquiry := self._open.get(number)) is not None:
            inquiry.is_answered.set()
            if inquiry.then is not None:
                del self._open[number]
                inquiry.then(inquiry.answers)

    def is_connected(self, party: int) -> bool:
        return party in self._connections

    def _send(
        self, number: int, inquiry: _Inquiry, question: list[Any], parties: Collection[int] | None
    ) -> None:
        for party, connection in list(self._connections.items()):
            if parties is None or party in parties:
                inquiry.sent_ns[party] = time.monotonic_ns()
                connection.send([protocol.ASK, number, *question])
        if not inquiry.sent_ns:
            self._end(number)

    def hear(self, party: int, number: int, body: list[Any]) -> None:
        now, inquiry = time.monotonic_ns(), self._open.get(number)
        if inquiry is not None:
            inquiry.answers[party] = Answer(inquiry.sent_ns.pop(party), now, body)
            if not inquiry.sent_ns:
                self._end(number)

    def forget(self, party: int) -> None:
        """Its connection has ended, and the graph goes on."""
        for number, inquiry in self._open.copy().items():
            if inquiry.sent_ns.pop(party, None) is not None and not inquiry.sent_ns:
                self._end(number)

    def close(self) -> None:
        self._is_closed = True
        for number, inquiry in self._open.copy().items():
            inquiry.is_answered.set()
            if inquiry.then is not None:
                del self._open[number]
