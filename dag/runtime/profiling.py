"""Records a timeline of a running graph."""

import gzip
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from ...channels.arguments import check_count
from ...channels.shm._core import Entry
from ..observe.readings import Reading, events_in
from ..observe.trace import Clock, DriverEvent, Probe, Recording, Track, write_trace
from . import protocol
from .observer import ANSWER_SECONDS

if TYPE_CHECKING:
    from .session import Session

DEFAULT_MAX_EVENTS = 200_000
#: How long the actors get to hand in their events.
COLLECT_SECONDS = 10.0
_PROBES = 8


class Profile:
    """What `graph.profile` returns, for a `with` block."""

    def __init__(self, session_of: Callable[[], "Session"], path: Any, max_events: int) -> None:
        self.path = os.fsdecode(path)
        self._session_of = session_of
        self._limit = check_count(max_events, "max_events")

    def __enter__(self) -> "Profile":
        session = self._session = self._session_of()
        if session.supervisor.ending is not None:
            raise session.ending()
        self._absolute = os.path.abspath(self.path)
        holder: object = vars(session).setdefault("_profile", self)
        if holder is not self or "submit" in vars(session):
            raise RuntimeError("this graph is being profiled already; leave that block first")
        try:
            open(self._absolute, "ab").close()  # fails now, and not after the run
            self._events: list[DriverEvent] = []
            self._threads: dict[int, str] = {}
            self._first_probes = self._probe()
            self._start_ns = time.monotonic_ns()
            session.observer.inquiries.ask([protocol.RECORD, self._limit], ANSWER_SECONDS)
            self._watch_driver(session)
        except BaseException:
            self._stop(0)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        observer = self._session.observer
        last_words = self._stop(COLLECT_SECONDS)
        last_probes = self._probe()
        tracks, full = {}, []
        for party, (now, meter, recorded) in sorted(last_words.items()):
            events = list(events_in(recorded))
            clock = Clock.fit(self._first_probes[party], last_probes[party])
            is_full = len(events) >= self._limit
            tracks[party] = Track(events, None if is_full else Reading.parse(now, meter), clock)
            full += [party] * is_full
        driver = self._events[: self._limit]
        recording = Recording(
            observer.plan, observer.places, self._start_ns, tracks, driver, self._threads.copy()
        )
        opener: Callable[..., IO[str]] = gzip.open if self.path.endswith(".gz") else open
        with opener(self._absolute, "wt", encoding="ascii") as file:
            write_trace(recording, file)
        missing = [party for party in observer.places if party and party not in tracks]
        self._warn(missing, "{} has nothing from {}, which died or did not answer")
        full += [0] * (len(driver) >= self._limit)
        self._warn(full, f"{{}} ends early for {{}}, at max_events={self._limit:,}")

    def _warn(self, parties: list[int], message: str) -> None:
        if parties:
            names = ", ".join(map(self._session.observer.plan.party_name, parties))
            warnings.warn(message.format(self.path, names), stacklevel=3)

    def _stop(self, seconds: float) -> dict[int, list[Any]]:
        session, observer = self._session, self._session.observer
        try:
            for name in ("submit", "submit_async", "resolve"):
                vars(session).pop(name, None)
            answers = observer.inquiries.ask([protocol.RECORD, 0], seconds)
        finally:
            vars(session).pop("_profile", None)
        bodies = {party: answer.body for party, answer in answers.items()}
        for party, farewell in observer.farewells.copy().items():
            if party not in bodies or not bodies[party][2]:  # it handed in its events as it left
                bodies[party] = farewell
        return bodies

    def _probe(self) -> dict[int, list[Probe]]:
        probes: dict[int, list[Probe]] = defaultdict(list)
        answering = None
        for _ in range(_PROBES):
            answering = self._session.observer.inquiries.ask(
                [protocol.TIME], ANSWER_SECONDS, answering
            )
            for party, (sent, received, (theirs,)) in answering.items():
                probes[party].append(Probe(sent, theirs, received))
        return probes

    def _watch_driver(self, session: "Session") -> None:
        """By hiding the session's methods for now, so that they have no switch to test."""
        vars(session).update(
            submit=partial(self._submit, session.submit),
            submit_async=partial(self._submit_async, session.submit_async),
            resolve=partial(self._resolve, session.resolve),
        )

    def _note(self, category: str, execution: int, start_ns: int) -> int:
        end_ns, thread = time.monotonic_ns(), threading.get_native_id()
        if len(self._events) < self._limit:
            if thread not in self._threads:
                self._threads[thread] = threading.current_thread().name
            self._events.append(DriverEvent(category, thread, execution, start_ns, end_ns))
        return end_ns

    def _note_submitted(self, refs: Any, start_ns: int) -> Any:
        for ref in refs[:1] if isinstance(refs, list) else [refs]:
            self._note("writing", ref._entry.number, start_ns)
        return refs

    def _submit(self, submit: Callable[..., Any], *arguments: Any) -> Any:
        start_ns = time.monotonic_ns()
        return self._note_submitted(submit(*arguments), start_ns)

    async def _submit_async(self, submit: Callable[..., Any], *arguments: Any) -> Any:
        start_ns, noted = time.monotonic_ns(), len(self._events)
        refs = await submit(*arguments)
        # Other tasks may have run meanwhile, and spans on one thread cannot overlap.
        latest = self._events[-1].end_ns if len(self._events) > noted else start_ns
        return self._note_submitted(refs, max(latest, start_ns))

    def _resolve(self, resolve: Callable[..., Any], entry: Entry, echoes: Any, timeout: Any) -> Any:
        start_ns, seconds = time.monotonic_ns(), self._session.seconds(timeout)
        if not entry.wait(0):
            is_ready = entry.wait(seconds)
            start_ns = self._note("waiting", entry.number, start_ns)
            if not is_ready:
                raise self._session.timed_out(entry, seconds)
        outcome = resolve(entry, echoes, 0)
        self._note("reading", entry.number, start_ns)
        return outcome
