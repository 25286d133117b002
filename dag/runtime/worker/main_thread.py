"""Fails a step that needs the actor's main thread, even if the step swallows its error.

Python handles signals only on the main thread, and SQLite ties a connection to its thread. Code
that uses either often catches every exception, and would give a wrong result in silence.
"""

import signal
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from ....channels._native._core import fail_step
from ....channels.imported import imported

#: An actor sets this attribute to True to run its steps there.
OPTION = "steps_on_main_thread"
ADVICE = f"To run this actor's steps on its main thread, set `{OPTION} = True` in its class"

#: Their handlers exist to interrupt the code that set the timer.
_TIMER_SIGNALS = {
    signal.ITIMER_REAL: signal.SIGALRM,
    signal.ITIMER_VIRTUAL: signal.SIGVTALRM,
    signal.ITIMER_PROF: signal.SIGPROF,
}


def watch() -> None:
    """After each call of the actor, which may have imported SQLite."""
    _watch_signals()
    if imported("sqlite3") is not None:
        _watch_sqlite()


def _refuse_in_a_step(number: int) -> None:
    name = signal.Signals(number).name
    error = ValueError(f"{name} cannot interrupt a step, which has a thread of its own. {ADVICE}")
    if fail_step(error):
        raise error


def _check_handler(number: int, *_: object) -> None:
    if number in _TIMER_SIGNALS.values():
        _refuse_in_a_step(number)


def _check_timer(which: int, seconds: float = 0, *_: object) -> None:
    """With no handler, the timer ends the process from any thread."""
    number = _TIMER_SIGNALS.get(which)
    if seconds and number is not None and callable(signal.getsignal(number)):
        _refuse_in_a_step(number)


def _check_alarm(seconds: int = 0, *_: object) -> None:
    _check_timer(signal.ITIMER_REAL, seconds)


def _checked(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return function(*args)
        check(*args)
        try:
            return function(*args)
        except ValueError as error:
            _advise(error, "only works in main thread")
            raise

    return checked


def _advise(error: BaseException, symptom: str) -> bool:
    has_symptom = symptom in str(error)
    if has_symptom and ADVICE not in str(error):
        error.args = (f"{str(error).rstrip('.')}. {ADVICE}",)
    return has_symptom


@cache
def _watch_signals() -> None:
    # `signal.signal` looks the built-in up each time, so this also covers earlier imports of it.
    builtin = vars(sys.modules["_signal"])
    builtin["signal"] = _checked(builtin["signal"], _check_handler)
    for name, check in (("alarm", _check_alarm), ("setitimer", _check_timer)):
        builtin[name] = vars(signal)[name] = _checked(vars(signal)[name], check)


@cache
def _watch_sqlite() -> None:
    kind = imported("sqlite3").ProgrammingError
    initialize = kind.__init__

    def watched(error: BaseException, *args: object) -> None:
        initialize(error, *args)
        if _advise(error, "can only be used in that same thread"):
            fail_step(error)

    kind.__init__ = watched
