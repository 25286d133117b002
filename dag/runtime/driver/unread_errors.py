"""Logs the errors of steps that no caller has read. Any thread may be here, in a finalizer too, so
it takes no lock."""

import logging
import os
import weakref
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ....channels.codec import Failure

#: After this many different messages from one place in the code, the rest count as repeats.
_MESSAGES_FOR_EACH_PLACE = 10
#: An actor's report can come after the error was read. This many reads are kept for that.
_REMEMBERED_READS = 16_384
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")

_logger = logging.getLogger("tensorwire")
#: The logs that have something left to say.
_unsettled: set["UnreadErrors"] = set()


@dataclass
class _Place:
    """One type of error, from one line of code, in one step."""

    name: str
    messages: set[int] = field(default_factory=set)
    repeats: int = 0
    reported_repeats: int = 0


class UnreadErrors:
    """Of one graph."""

    def __init__(self, name: str) -> None:
        self._name = name
        #: By execution: the failures that someone may still read.
        self._held: dict[int, tuple[weakref.ref[object] | None, tuple[Failure, ...]]] = {}
        #: By execution: the fingerprint of the failure that was raised, or None if cancelled.
        self._raised: OrderedDict[int, int | None] = OrderedDict()
        self._places: dict[tuple[str, str, str], _Place] = {}

    def on_failure(self, execution: int, failure: Failure, entry: object) -> None:
        """`entry` is None if all of the execution's refs have been dropped."""
        _, earlier = self._held.pop(execution, (None, ()))
        watch = None if entry is None else weakref.ref(entry, partial(self._settle, execution))
        self._held[execution] = watch, (*earlier, failure)
        _unsettled.add(self)
        if entry is None or execution in self._raised:
            self._settle(execution)

    def on_raised(self, execution: int, failure: Failure) -> None:
        """Other steps of the execution may have failed too, and a ref raises only the first."""
        self._remember(execution, _fingerprint(failure))

    def on_cancelled(self, execution: int) -> None:
        """Nobody wants its errors, and the cancelling may have caused them."""
        self._remember(execution, None)

    def _remember(self, execution: int, fingerprint: int | None) -> None:
        self._raised[execution] = fingerprint
        if len(self._raised) > _REMEMBERED_READS:
            self._raised.popitem(last=False)
        self._settle(execution)

    def _settle(self, execution: int, _: object = None) -> None:
        _, failures = self._held.pop(execution, (None, ()))
        for failure in failures:
            if self._raised.get(execution, 0) not in (None, _fingerprint(failure)):
                self._log(execution, failure)
        self._retire()

    def _retire(self) -> None:
        _unsettled.discard(self)
        if self._held or any(p.repeats > p.reported_repeats for p in tuple(self._places.values())):
            _unsettled.add(self)

    def _log(self, execution: int, failure: Failure) -> None:
        if os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") == "1":
            return
        step, text, where = failure.describe()
        kind, line = failure.origin
        place = self._places.setdefault((kind, line, step), _Place(f"{kind} in {step}"))
        message = _fingerprint(failure)
        if message not in place.messages and len(place.messages) < _MESSAGES_FOR_EACH_PLACE:
            place.messages.add(message)
            words = "Nobody read this error of execution %d of the graph %r, from %s (%s):\n%s"
            _logger.error(words, execution, self._name, step, where, text.rstrip())
            return
        place.repeats += 1
        if place.repeats >= 10 * max(place.reported_repeats, 1):
            _report_repeats(place)

    def report_repeats(self) -> None:
        for place in tuple(self._places.values()):
            if place.repeats > place.reported_repeats:
                _report_repeats(place)
        self._retire()


def _fingerprint(failure: Failure) -> int:
    """The same for repeats of one error, whose messages often differ in a number."""
    step, text, _ = failure.describe()
    return hash((step, failure.origin, text.rpartition('  File "')[2].translate(_WITHOUT_DIGITS)))


def _report_repeats(place: _Place) -> None:
    place.reported_repeats = place.repeats
    _logger.error("Unread repeats of the %s so far: %d.", place.name, place.repeats)


def log_all_unread() -> None:
    """At exit, when nobody will read them any more."""
    while _unsettled:
        with suppress(KeyError):
            errors = _unsettled.pop()
            for execution in sorted(errors._held):
                errors._settle(execution)
            errors.report_repeats()


def _forget_parent() -> None:
    while _unsettled:
        errors = _unsettled.pop()
        errors._held.clear()
        errors._places.clear()


os.register_at_fork(after_in_child=_forget_parent)
