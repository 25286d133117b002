"""An actor's membership of a graph, from joining to leaving."""

import logging
import socket
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...channels.codec import Bundle, Failure
from ...channels.control.connection import Connection
from ...channels.control.descriptors import naming_limits
from ...channels.control.door import Invitation, dial
from ...channels.control.reactor import Reactor
from ...channels.host import Placement, current_host
from ...channels.shm.mesh import Mesh, Share
from ..compiler.flow import DRIVER
from ..compiler.plan import ActorPlan, ChannelPlan
from . import protocol
from .cluster import ActorEnvironment
from .loop import Loop
from .program import ActorExit, Program

_logger = logging.getLogger("tensorwire")


@dataclass(frozen=True)
class Assignment:
    """All that an actor is told."""

    driver: str
    invitation: Invitation
    share: Share
    plan: ActorPlan
    channels: Mapping[int, ChannelPlan]
    constants: Bundle
    environment: ActorEnvironment


@naming_limits()
def locate(_instance: object) -> Placement:
    return current_host().placement()


@naming_limits()
def join(instance: object, assignment: Assignment) -> bool:
    """Runs on the actor's own thread. False if the driver has given up meanwhile."""
    assignment.environment.prepare()
    constants = assignment.constants.open()
    try:
        sock, _, descriptors = dial(assignment.invitation, [protocol.JOIN, assignment.share.party])
    except ConnectionError:
        return False
    mesh = None
    try:
        mesh = Mesh(assignment.share, descriptors)
        Member(instance, assignment, constants, mesh).start(sock, assignment.driver)
    except BaseException:
        if mesh is not None:
            mesh.leave()
        sock.close()
        raise
    finally:
        for descriptor in descriptors:
            descriptor.close()
    return True


class Member:
    """Listens to the driver on the reactor's thread, so a step that is stuck cannot deafen it."""

    def __init__(
        self, instance: object, assignment: Assignment, constants: Sequence[Any], mesh: Mesh
    ) -> None:
        self._mesh = mesh
        self._starting = threading.Lock()
        self._is_removed = False
        self.program = Program(
            instance,
            assignment.plan,
            assignment.channels,
            constants,
            mesh,
            assignment.environment,
            self._report,
        )

    def start(self, sock: socket.socket, driver: str) -> None:
        self._reactor = Reactor.serving(self)
        try:
            with self._starting:
                self._loop = Loop.admit(driver, self)
                self._reactor.call_soon(partial(self._connect, sock))
        except BaseException:
            self._reactor.call_soon(partial(self._reactor.dismiss, self))
            raise

    def _connect(self, sock: socket.socket) -> None:
        self._connection = Connection(self._reactor, sock)
        self._connection.on_message = self._on_message
        self._connection.on_lost = self._on_lost

    def _on_message(self, message: list[Any]) -> None:
        if message[0] == protocol.STOP:
            self._stop(message[1])
        elif message[0] == protocol.ASK:
            self._connection.send([protocol.ACTIVITY, self._loop.activity(self)])

    def _on_lost(self) -> None:
        self._stop([DRIVER])
        self._finish_if_done()

    def _stop(self, dead: Sequence[int]) -> None:
        self._loop.remove(self)
        for party in dead:
            self._mesh.mark_dead(party)
        self._mesh.leave()

    def tick(self) -> None:
        self._mesh.tidy()

    def _soon(self, call: Callable[[], None]) -> None:
        with self._starting:  # the loop's news must come after `_connect`
            self._reactor.call_soon(call)

    def _send_soon(self, message: list[Any]) -> None:
        self._soon(lambda: self._connection.send(message))

    def _report(self, execution: int, failure: Failure) -> None:
        self._send_soon([protocol.FAILED, execution, failure.message])

    def on_crash(self, error: BaseException) -> None:
        if isinstance(error, ActorExit):
            self._send_soon([protocol.EXITING, str(error)])
        else:
            self._send_soon([protocol.CRASHED, "".join(traceback.format_exception(error))])

    def on_removed(self) -> None:
        try:
            self.program.close()
        except Exception:
            _logger.exception("a compiled graph's channels could not be closed")
        self._soon(self._on_removed)

    def _on_removed(self) -> None:
        self._is_removed = True
        self._mesh.leave()
        try:
            self._mesh.tidy()
        finally:
            self._connection.send([protocol.STOPPED])
            self._finish_if_done()

    def _finish_if_done(self) -> None:
        """Until the driver hangs up, it may tell of more deaths, whose memory is ours to free."""
        if self._is_removed and self._connection.closed:
            self._reactor.dismiss(self)
