"""Records a timeline of a running graph."""

import gzip
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from ....channels._native._core import Entry
from ....channels.arguments import check_count
from ....channels.finalizers import on_collection
from ...observe.mailboxes import MailboxReport
from ...observe.places import Places, host_of, name_of
from ...observe.readings import Reading, events_in
from ...observe.trace import DriverEvent, Probe, Recording, Track, fit_clocks, write_trace
from .. import protocol
from .inquiries import Answer
from .observer import ANSWER_SECONDS
from .session import Session
from .unordered.execution import Execution
from .unordered.session import UnorderedSession

DEFAULT_MAX_EVENTS = 200_000
#: An actor hands in its events as one control message, which holds at most 4 GB.
_MOST_EVENTS = 50_000_000
#: How long the actors get to hand in their events.
UPLOAD_SECONDS = 10.0
_PROBES = 8


class Profile:
    """What `graph.profile` returns, for a `with` block."""

    def __init__(self, session_of: Callable[[], Session], path: Any, max_events: int) -> None:
        self.path = os.fsdecode(path)
        self._session_of = session_of
        self._limit = min(check_count(max_events, "max_events"), _MOST_EVENTS)
        advice = f"write `with graph.profile({self.path!r}):` around the executions"
        warn = partial(warnings.warn, f"a profile recorded nothing; {advice}")
        self._unused_warning: object = on_collection(self, warn)

    def __enter__(self) -> "Profile":
        self._unused_warning = None
        session, claim = self._session_of(), object()
        if session.supervisor.close_reason is not None:
            raise session.closed_error()
        try:
            if vars(session).setdefault("_profile", claim) is not claim:
                raise RuntimeError("this graph is being profiled already; leave that block first")
            self._session, self._pid = session, os.getpid()
            self._absolute = os.path.abspath(os.path.expanduser(self.path))
            open(self._absolute, "ab").close()  # fails now, and not after the run
            self._events: list[DriverEvent] = []
            self._threads: dict[int, str] = {}
            self._last_item = -1
            self._first_probes = self._probe()
            self._start_ns = time.monotonic_ns()
            session.observer.event_limit = self._limit
            session.observer.inquiries.ask([protocol.RECORD, self._limit], ANSWER_SECONDS)
            self._watch_driver(session)
        except BaseException:
            if vars(session).get("_profile") is claim:
                _stop(session, 0)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._pid:
            return  # the trace is the parent's
        observer = self._session.observer
        recorded_by = _stop(self._session, UPLOAD_SECONDS)
        last_probes = self._probe()
        places = {
            process: place
            for process, place in observer.places.items()
            if not (place.replica and 0 < place.replica.left_ns < self._start_ns)
        }
        recorded_by = {process: one for process, one in recorded_by.items() if process in places}
        hosts = {process: host_of(observer.plan, places, process) for process in places}
        for party, answer in recorded_by.items():  # all that there is, if the graph has stopped
            last_probes[party].append(answer.probe)
        clocks = dict(fit_clocks(hosts, self._first_probes, last_probes))
        tracks, full = {}, []
        for party, (_sent, _received, (now, counters, recorded, fields)) in sorted(
            recorded_by.items()
        ):
            events = list(events_in(recorded))
            is_full = len(events) >= self._limit
            last = None if is_full else Reading.parse(now, counters)
            tracks[party] = Track(
                events, last, clocks[party], fields and MailboxReport.parse(fields)
            )
            full += [party] * is_full
        driver, self._events = self._events[: self._limit], []
        recording = Recording(
            observer.plan, places, self._start_ns, tracks, driver, self._threads.copy()
        )
        opener: Callable[..., IO[str]] = gzip.open if self.path.endswith(".gz") else open
        with _replacing(self._absolute) as path, opener(path, "wt", encoding="ascii") as file:
            write_trace(recording, file)
        if self._session_of() is not self._session:
            warnings.warn(f"{self.path} has nothing from after recover()", stacklevel=2)
        missing = [party for party in places if party and party not in tracks]
        self._warn(places, missing, "{} has nothing from {}, which died or did not answer")
        full += [0] * (len(driver) >= self._limit)
        self._warn(places, full, f"{{}} ends early for {{}}, at max_events={self._limit:,}")

    def _warn(self, places: Places, parties: list[int], message: str) -> None:
        if parties:
            names = ", ".join(name_of(self._session.plan, places, party) for party in parties)
            warnings.warn(message.format(self.path, names), stacklevel=3)

    def _probe(self) -> dict[int, list[Probe]]:
        probes: dict[int, list[Probe]] = defaultdict(list)
        answering = None
        for _ in range(_PROBES):
            answering = self._session.observer.inquiries.ask(
                [protocol.TIME], ANSWER_SECONDS, answering
            )
            for party, answer in answering.items():
                probes[party].append(answer.probe)
        return probes

    def _watch_driver(self, session: Session) -> None:
        """By hiding the session's methods for now, so that they have no switch to test."""
        vars(session).update(
            submit=partial(self._submit, session.submit),
            submit_async=partial(self._submit_async, session.submit_async),
            resolve=partial(self._resolve, session.resolve),
        )
        if isinstance(session, UnorderedSession):
            vars(session)["load"] = partial(self._load, session.load)

    def _note(self, category: str, execution: int, start_ns: int, *item: int) -> int:
        end_ns, thread = time.monotonic_ns(), threading.get_native_id()
        if len(self._events) < self._limit:
            if thread not in self._threads:
                self._threads[thread] = threading.current_thread().name
            self._events.append(DriverEvent(category, thread, execution, start_ns, end_ns, *item))
        return end_ns

    def _note_submitted(self, refs: Any, start_ns: int) -> Any:
        for ref in refs[:1] if isinstance(refs, list) else [refs]:
            self._note("writing", ref._entry.number, start_ns)
        return refs

    def _submit(self, submit: Callable[..., Any], *arguments: Any) -> Any:
        start_ns = time.monotonic_ns()
        return self._note_submitted(submit(*arguments), start_ns)

    async def _submit_async(self, submit: Callable[..., Any], *arguments: Any) -> Any:
        start_ns = time.monotonic_ns()
        return self._note_submitted(await submit(*arguments), start_ns)

    def _resolve(self, resolve: Callable[..., Any], entry: Entry, echoes: Any, timeout: Any) -> Any:
        start_ns, seconds = time.monotonic_ns(), self._session.seconds(timeout)
        if not entry.wait(0):
            is_ready = entry.wait(seconds)
            if seconds != 0:  # polling would use up max_events
                start_ns = self._note("waiting", entry.number, start_ns)
            if not is_ready:
                raise self._session.timed_out(entry.number, seconds)
        outcome = resolve(entry, echoes, 0)
        self._note("reading", entry.number, start_ns)
        return outcome

    def _load(
        self, load: Callable[..., Any], execution: Execution, port: int, edge: int, message: Any
    ) -> Any:
        """An item of a stream: its next, unless `get` is loading all of them in turn."""
        start_ns, peek = time.monotonic_ns(), execution.activation.peek
        item, first = load(execution, port, edge, message), peek(port)
        if first is not None:
            later = peek(port, max(self._last_item + 1 - first[0], 0))
            self._last_item = later[0] if later and later[2] is message else first[0]
            self._note("reading", execution.number, start_ns, port, self._last_item)
        return item


def _stop(session: Session, seconds: float) -> dict[int, Answer]:
    """What each actor has recorded."""
    try:
        session.observer.event_limit = 0
        for name in ("submit", "submit_async", "resolve", "load"):
            vars(session).pop(name, None)
        answers = session.observer.inquiries.ask([protocol.RECORD, 0], seconds)
    finally:
        vars(session).pop("_profile", None)
    final_counters = session.observer.final_counters
    for party, final in final_counters.copy().items():
        if party not in answers or not answers[party].body[2]:  # it handed them in as it left
            answers[party] = final
            final_counters[party] = final._replace(body=[*final.body[:2], b"", final.body[3]])
    return answers


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Where to write, so that a full disk or Ctrl-C leaves an earlier file as it was."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if not (os.path.isfile(target) and os.access(folder, os.W_OK)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix=".trace-", dir=folder) as scratch:
        yield (draft := os.path.join(scratch, os.path.basename(path)))
        with suppress(OSError):
            shutil.copymode(target, draft)
        try:
            os.replace(draft, target)
        except OSError:  # it is a mount of its own, or another user's
            shutil.copyfile(draft, target)
