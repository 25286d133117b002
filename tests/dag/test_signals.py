"""What a signal handler raises reaches the caller as it is, and nothing is lost."""

import signal
from contextlib import contextmanager
from functools import partial

import pytest

from tensorwire.channels.interrupts import is_interrupt
from tests.support.actors import MAX_WAIT

from .helpers import plain_chain

_armed = []


def _signal_if_armed(value):
    if _armed:
        signal.raise_signal(_armed.pop())
    return value


class SignalsWhenLoaded:
    def __reduce__(self):
        return _signal_if_armed, ("loaded",)


class SignalsWhenSent:
    def __reduce__(self):
        return str, (_signal_if_armed("sent"),)


def _fail_with_a_signalling_argument():
    raise KeyError(SignalsWhenLoaded())


class Server:
    def stop(self, error, number, frame):
        raise error


@contextmanager
def raising(error):
    before = signal.signal(signal.SIGUSR1, partial(Server().stop, error))
    _armed.append(signal.SIGUSR1)
    try:
        with pytest.raises(type(error)) as caught:
            yield
        assert caught.value is error
    finally:
        signal.signal(signal.SIGUSR1, before)
        _armed.clear()


@pytest.mark.parametrize("kind", [SystemExit, TimeoutError])
def test_a_handler_that_raises_during_get_or_execute(plain, kind):
    with plain_chain((plain(), "obey")) as graph:
        ref = graph.execute(SignalsWhenLoaded)
        with raising(kind()):
            ref.get(MAX_WAIT)
        assert ref.get(0) == "loaded"

        with raising(kind()):
            graph.execute(SignalsWhenSent())
        assert graph.status().submitted == 1


def test_a_handler_that_raises_while_an_error_is_rebuilt(plain):
    with plain_chain((plain(), "obey")) as graph:
        ref = graph.execute(_fail_with_a_signalling_argument)
        with raising(SystemExit()):
            ref.get(MAX_WAIT)
        with pytest.raises(KeyError, match="loaded"):
            ref.get(0)


def test_only_a_handlers_exception_is_an_interrupt():
    def fail(*_):
        raise SystemExit

    def error_of(call):
        try:
            call()
        except BaseException as error:
            return error

    before = signal.signal(signal.SIGUSR1, fail)
    try:
        assert is_interrupt(error_of(partial(signal.raise_signal, signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not is_interrupt(error_of(partial(fail, signal.SIGUSR1, None)))
