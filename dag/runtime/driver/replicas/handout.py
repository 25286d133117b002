"""Hands the processes on the driver's host their descriptors, while one lane forms."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .....channels.control.connection import Connection
from .....channels.control.descriptors import Descriptor
from .....channels.control.reactor import Reactor
from .....channels.control.rendezvous import Leader
from ... import protocol

_T = TypeVar("_T")


class Handout:
    """For a thread that Ctrl-C cannot reach. The reactor runs for as long as it is open."""

    def __init__(
        self,
        descriptors: dict[int, list[Descriptor]],
        on_control: Callable[[Connection], None] | None = None,
    ) -> None:
        """`on_control` takes over the connection, which otherwise closes with the handout."""
        self._descriptors, self._on_control = descriptors, on_control
        self._leader: Leader[int] = Leader()
        self.address = self._leader.address
        self.error: OSError | None = None
        try:
            self.reactor = Reactor.serving(self)
        except BaseException:
            self._leader.close()
            raise
        self.run(lambda: self._leader.open(self.reactor, self._on_join, self._on_error))

    def run(self, call: Callable[[], _T]) -> _T:
        """On the reactor's thread."""
        done: Future[_T] = Future()

        def run() -> None:
            try:
                done.set_result(call())
            except BaseException as error:
                done.set_exception(error)

        self.reactor.call_soon(run)
        return done.result()

    def close(self) -> None:
        self.run(self._close)
        if self.error is not None:
            raise self.error from None

    def _close(self) -> None:
        self._leader.close()
        self.reactor.dismiss(self)

    def tick(self) -> None:
        self._leader.tick()

    def _on_error(self, error: OSError) -> None:
        self.error = self.error or OSError(error.errno, error.strerror)
        self._leader.close()

    def _on_join(self, connection: Connection, request: list[Any]) -> None:
        party = request[1] if len(request) == 2 and request[0] == protocol.JOIN else None
        if not isinstance(party, int) or party not in self._descriptors:
            connection.close()
            return
        if self._on_control is None:
            self._leader.admit(party, connection, _ignore, _ignore)
        else:
            self._on_control(connection)
        connection.send([protocol.WELCOME], self._descriptors.pop(party))


def _ignore(*_: object) -> None:
    pass
