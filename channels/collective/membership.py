"""The life of one process in one named group.

A thread of its own, the steward, meets the other members, has the communicator built, and then
watches for what a communicator cannot see: a death that NCCL does not report, or a driver that
has destroyed the group while this member is stuck in a call. It sleeps while the group is idle.
"""

import copy
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

from ..communicators.builtin import BuiltinCommunicator, abandoned
from ..control.group import name_ranks
from ..errors import ChannelBrokenError, ChannelClosedError
from ..waiting import FIRST_WARNING_SECONDS
from . import declarations
from .backends import GLOO, NCCL, SHM, Means, Offer, choose_transport
from .declarations import Place, Terms
from .meeting import Agreement, Card, Meeting
from .notes import Notes

__all__ = ["Membership"]

_WATCH_SECONDS = 0.5
#: Work on a device outlasts its call, so such a group is watched for good, ever more rarely.
_IDLE_WATCH_SECONDS = 10.0
#: A call waits this long for a steward that it has woken to ask Ray whether the group still stands.
_NEWS_SECONDS = 1.0
_PEERS_PER_LOOK = 16
_CLOSE_SECONDS = 10.0

_logger = logging.getLogger("tensorwire")


class Membership:
    """It starts to join at once. `place` is given if `create_collective_group` holds one."""

    def __init__(
        self, name: str, world_size: int, rank: int, terms: Terms, worker: Any, place: Place | None
    ) -> None:
        self.name, self.world_size, self.rank, self.place = name, world_size, rank, place
        self.means = Means(terms.choice)
        self.transport = ""
        self.failure: BaseException | None = None
        self._timeout = terms.timeout
        self._notes = Notes(name)
        card = Card(rank, world_size, self.means.offer, worker)
        self._meeting = Meeting(self._notes, place.token if place else "-", card, self._decide)
        self._communicator: Any = None
        self._peers: list[tuple[int, Any]] = []
        self._next_peers = cycle(self._peers)
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._wake, self._ended = threading.Event(), threading.Event()
        #: Set once it has joined or failed to, and its keys are gone.
        self._settled = threading.Event()
        self._awaited_since: float | None = None
        #: The name of the call in progress, and when it began.
        self._call: tuple[str, float] | None = None
        self._used_at, self._is_dozing = time.monotonic(), False
        self._has_news, self._pid = threading.Event(), os.getpid()
        self._warned: tuple[float, float] = (0.0, 0.0)
        try:
            self._meeting.enter()
            self._steward = _start(self._serve)
        except BaseException:  # the card of a living process would block every later meeting
            self.end(self._closed())
            self._meeting.leave()
            raise

    def communicator(self) -> Any:
        """Waits for the group to form. The time-out counts from the first such wait."""
        if not self._settled.is_set():
            self._awaited_since = self._awaited_since or time.monotonic()
            self._wake.set()
            while not self._settled.wait(_WATCH_SECONDS):  # Ray cancels a task between waits
                pass
        self.check()
        return self._communicator

    def check(self) -> None:
        if self.failure is not None:
            raise _fresh(self.failure)

    def refresh(self) -> None:
        """A steward that dozes has not heard if the creator has ended the group meanwhile."""
        self._used_at = time.monotonic()
        if self._is_dozing and self._pid == os.getpid():  # a forked child has no steward
            self._wake.set()
            if self.place is not None:
                self._has_news.wait(_NEWS_SECONDS)

    def run(self, name: str, work: Callable[[], None]) -> None:
        """One call at a time, whatever its thread."""
        with self._turn:
            try:
                self._call = name, time.monotonic()
                self.refresh()
                self.check()
                work()
            except Exception as error:
                self.check()  # the cause, if that is why the communicator was destroyed
                if isinstance(error, (ChannelBrokenError, ChannelClosedError)):
                    self.end(_fresh(error))
                raise
            finally:
                self._used_at, self._call = time.monotonic(), None
        if self.transport not in (SHM, GLOO):
            self.check()  # an abort ends a device's work as if it were complete

    def is_lost(self) -> bool:
        """Whether it has failed, or is sure to."""
        has_failed = not self._settled.is_set() and self._meeting.failure() is not None
        return has_failed or bool(self.failure or self._bad_news(self._peers))

    def is_superseded(self) -> bool:
        """Whether a group that is created under its name takes its place."""
        return self.is_lost() if self.place is None else self._bad_news(()) is not None

    def end(self, reason: BaseException) -> None:
        """The first reason stands. The steward does the rest."""
        with self._lock:
            self.failure = self.failure or reason
        self._ended.set()
        self._wake.set()

    def close(self) -> None:
        self.end(self._closed())
        self._steward.join(_CLOSE_SECONDS)
        if self._steward.is_alive():
            _logger.error("The communicator of group %r is still being destroyed.", self.name)

    def _closed(self) -> ChannelClosedError:
        return ChannelClosedError(f"the group {self.name!r} was destroyed")

    def _decide(self, offers: Sequence[Offer]) -> tuple[str, Any]:
        transport = choose_transport(offers)
        with self.means.selected():
            return transport, self.means.kind(transport).generate_communicator_id()

    def _serve(self) -> None:
        try:
            try:
                self._build(self._meet())
            except BaseException as error:
                self.end(error)
            self._meeting.leave(self.failure)
            if self.failure is None:
                self._settled.set()
                self._watch()
        except BaseException as error:
            self.end(error)
        finally:
            try:
                self._release()
            finally:
                self._settled.set()

    def _release(self) -> None:
        with self._lock:
            communicator, self._communicator = self._communicator, None
        try:
            if self.place is not None:
                self._notes.store.delete(self.place.key)
        finally:
            self._destroy(communicator)

    def _destroy(self, communicator: Any) -> None:
        if communicator is not None:
            try:
                with self.means.selected():
                    communicator.destroy()
            except Exception:
                _logger.exception("The communicator of group %r could not be destroyed.", self.name)

    def _nap(self, seconds: float | None) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _meet(self) -> Agreement:
        looked_at = time.monotonic()
        while (agreement := self._meeting.step()) is None:
            now, since = time.monotonic(), self._awaited_since
            if since is not None and self._timeout is not None and now - since >= self._timeout:
                self._meeting.call_off(self._meeting.timeout_error(self._timeout))
                continue
            if now - looked_at >= _WATCH_SECONDS:
                looked_at = now
                self._check_places()
                self._warn("its members to meet", since)
            pause = max(0.002, (now - self._meeting.stirred_at) / 10)
            self._nap(min(pause, _WATCH_SECONDS if since is None else 0.05))
            self.check()
        return agreement

    def _check_places(self) -> None:
        if self.place is None:
            return
        is_declared = declarations.is_complete(self._notes, self.place.token)  # before listing
        held = [each for each in declarations.places(self._notes) if each.token == self.place.token]
        if self.place not in held:
            raise self._closed()
        held.sort(key=lambda each: (each.rank - self.rank) % self.world_size)
        if dead := declarations.dead_ranks(held[1 : 1 + _PEERS_PER_LOOK]):
            self._meeting.call_off(self._death_of(dead))
        elif is_declared and (gone := set(range(self.world_size)) - {each.rank for each in held}):
            words = f"{name_ranks(gone)} left the group {self.name!r}, or it was destroyed"
            self._meeting.call_off(ChannelClosedError(f"{words}, before it had formed"))

    def _build(self, agreement: Agreement) -> None:
        """On a thread that can be left behind, as a constructor may wait for a dead peer."""
        self.transport = agreement.transport
        everyone = list(enumerate(agreement.workers))
        self._peers = everyone[self.rank + 1 :] + everyone[: self.rank]
        self._next_peers = cycle(self._peers)
        began = time.monotonic()
        _start(lambda: self._construct(agreement))
        while True:
            self._nap(_WATCH_SECONDS)
            if self._communicator is not None:
                return
            if news := self._meeting.failure() or self.failure or self._look():
                raise news
            self._warn("its communicator to be built", began)

    def _construct(self, agreement: Agreement) -> None:
        abandoned.set(self._ended)
        try:
            built = self.means.build(self.transport, self.world_size, agreement.comm_id, self.rank)
        except BaseException as error:
            self.end(error)
            return
        if self.transport == NCCL and isinstance(built, BuiltinCommunicator):
            built.on_failure = self.end
        with self._lock:
            if self.failure is None:
                self._communicator, built = built, None
        self._wake.set()
        self._destroy(built)

    def _watch(self) -> None:
        is_on_host = self.transport in (SHM, GLOO)
        while self.failure is None:
            self._has_news.clear()
            self._is_dozing = True  # before looking, so that no call begins unseen
            idle = 0.0 if self._call else time.monotonic() - self._used_at
            if is_idle := idle > 4 * _WATCH_SECONDS:
                self._nap(None if is_on_host else min(idle / 4, _IDLE_WATCH_SECONDS))
            self._is_dozing = False
            if is_idle and (news := self.failure or self._bad_news(())):
                self.end(news)
            self._has_news.set()
            self._ended.wait(_WATCH_SECONDS)
            call = self._call
            is_waiting = call is not None and time.monotonic() - call[1] >= _WATCH_SECONDS
            # On the host, what a member sent before it ended can still be received.
            if news := self._look() if is_waiting or not is_on_host else self._bad_news(()):
                self.end(news)
            elif call is not None and not is_on_host:  # the others warn by themselves
                self._warn(*call)

    def _look(self) -> BaseException | None:
        count = min(len(self._peers), _PEERS_PER_LOOK)
        peers = list(islice(self._next_peers, count))
        return self._bad_news([peer for peer in peers if self._may_end_unseen(peer[0])])

    def _may_end_unseen(self, rank: int) -> bool:
        """Where the communicator knows, its word stands: a peer may leave, and then end."""
        return self._communicator is None or self.transport not in (SHM, GLOO)

    def _bad_news(self, peers: Sequence[tuple[int, Any]]) -> BaseException | None:
        try:
            if self.place is not None and self._notes.store.get(self.place.key) is None:
                return self._closed()
            if dead := [rank for rank, worker in peers if worker.has_ended()]:
                return self._death_of(dead)
        except Exception:  # a formed group does not need Ray's control service
            _logger.debug("Ray cannot be asked about group %r", self.name, exc_info=True)
        return None

    def _death_of(self, ranks: Sequence[int]) -> ChannelBrokenError:
        return ChannelBrokenError(
            f"the process of {name_ranks(ranks)} of group {self.name!r} has ended"
        )

    def _warn(self, what: str, since: float | None) -> None:
        if since is None:
            return
        waited = time.monotonic() - since
        due = 2 * self._warned[1] if self._warned[0] == since else FIRST_WARNING_SECONDS
        if waited >= due:
            self._warned = since, waited
            _logger.warning(
                "Rank %d of group %r has waited %.0f s for %s.", self.rank, self.name, waited, what
            )


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="tensorwire-group", daemon=True)
    thread.start()
    return thread


def _fresh(error: BaseException) -> BaseException:
    """Without a traceback, which would keep each caller's arrays alive."""
    try:
        twin = copy.copy(error)
    except Exception:  # a registered class may raise anything
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    twin.__cause__ = error.__cause__
    return twin
