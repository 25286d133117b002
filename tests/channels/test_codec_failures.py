"""Errors as values, however awkward the exception. These run with Ray and without."""

import builtins
import socket
import threading

import pytest

from tensorwire.channels.codec import Failure
from tensorwire.channels.platform.error_types import HAS_RAY
from tests.support.values import through

# Ray's exceptions wrap ours; test_without_ray runs these again on plain processes.
pytestmark = [pytest.mark.usefixtures("local_cluster")] if HAS_RAY else []

SLOT_BYTES = 480


class TwoArguments(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Prefixed(Exception):
    def __init__(self, name):
        super().__init__(f"no such {name}")


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, *, code):
        super().__init__("slotted")
        self.code = code


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "missing", path)


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class Hostile:
    def __repr__(self):
        raise ValueError

    def __reduce__(self):
        raise SystemExit


class ExitsWhenPickled(Exception):
    def __reduce__(self):
        raise SystemExit


class LoadsAsText(Exception):
    def __reduce__(self):
        return str, ("text",)


class Unloadable(Exception):
    def __reduce__(self):
        return int, ("not a number",)


class LooksUpAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Falsy(Exception):
    def __len__(self):
        return 0


def failure_of(error):
    try:
        raise error
    except BaseException as caught:
        return through(Failure.of(caught, "Worker.step"))


def report(error):
    """All that a user would see of the remote side, with or without Ray running."""
    return str(error if HAS_RAY else error.__cause__)


def cause(error):
    return error.cause if HAS_RAY else error


def arrive(sent):
    error = failure_of(sent).error()
    assert "failure_of" in report(error)
    return error


SAME = [
    ValueError("plain", 2),
    KeyError("key"),
    TwoArguments(404, reason="gone"),
    Prefixed("file"),
    Slotted(code=3),
    OSError(13, "denied", "/a", None, "/b"),
    Missing("/path"),
    ModuleNotFoundError("no module", name="module"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
    SyntaxError("bad", ("file", 1, 2, "text")),
    StopIteration(5),
    ValueError("lone \ud800 surrogate"),
    ValueError("x" * 200_000),
    LoadsAsText("a"),
    Unloadable("a"),
    Falsy("a"),
]


@pytest.mark.parametrize("sent", SAME, ids=lambda error: type(error).__name__)
def test_an_error_keeps_its_type_text_and_fields(sent):
    error = arrive(sent)
    assert isinstance(error, type(sent))
    assert (str(cause(error)), cause(error).args) == (str(sent), sent.args)
    for field in ("code", "errno", "filename", "filename2", "name", "reason", "lineno", "value"):
        assert getattr(cause(error), field, None) == getattr(sent, field, None)


def test_parts_that_cannot_travel_become_text():
    sent = ValueError("kept", threading.Lock(), Hostile())
    sent.lock, sent.count = threading.Lock(), 3
    error = cause(arrive(sent))
    assert (type(error), error.args[0], error.count) == (ValueError, "kept", 3)
    assert "lock" in error.args[1]
    assert "Hostile" in error.args[2]
    assert "lock" in error.lock


def test_an_error_that_cannot_be_printed():
    error = arrive(Unprintable("a"))
    assert isinstance(error, Unprintable)
    assert "Unprintable" in report(error)


@pytest.mark.parametrize("kind", [LooksUpAttributes, ExitsWhenPickled])
def test_an_error_whose_other_methods_raise(kind):
    text = report(arrive(kind("the reason")))
    assert kind.__name__ in text
    assert "the reason" in text


def test_an_error_whose_class_cannot_be_pickled():
    class Local(Exception):
        lock = threading.Lock()

    error = arrive(Local("the reason"))
    assert isinstance(error, RuntimeError)
    assert "Local, which cannot be pickled" in str(cause(error))
    assert "the reason" in report(error)


def test_an_error_whose_class_the_reader_lacks(monkeypatch):
    failure = failure_of(Prefixed("file"))
    monkeypatch.delitem(globals(), "Prefixed")
    error = failure.error()
    assert isinstance(error, RuntimeError)
    assert "Prefixed, which cannot be rebuilt here" in str(cause(error))
    assert "no such file" in report(error)


@pytest.mark.skipif(not hasattr(builtins, "ExceptionGroup"), reason="needs Python 3.11")
def test_a_group_keeps_its_awkward_members():
    group = builtins.ExceptionGroup
    inner = group("inner", [TwoArguments(1, reason="one"), ValueError(threading.Lock())])
    error = cause(arrive(group("outer", [Prefixed("file"), inner])))
    first, second = error.exceptions
    assert (error.message, type(first), str(first)) == ("outer", Prefixed, "no such file")
    assert [type(member) for member in second.exceptions] == [TwoArguments, ValueError]


@pytest.mark.parametrize("sent", [SystemExit(3), KeyboardInterrupt(), GeneratorExit()], ids=repr)
def test_an_exit_in_a_step_does_not_end_its_caller(sent):
    error = arrive(sent)
    assert isinstance(error, Exception)
    assert not isinstance(error, type(sent))
    assert type(sent).__name__ in report(error)


def test_the_report_has_the_chain_of_causes_and_each_error_is_new():
    sent = ValueError("outer")
    sent.__cause__ = KeyError("inner")
    failure = through(Failure.of(sent, "Worker.step", "sending its result"))
    for part in ("KeyError: 'inner'", "ValueError: outer", "while sending its result"):
        assert part in report(failure.error())
    assert failure.error() is not failure.error()


@pytest.mark.parametrize("letter", ["a", "é", "\U0001f600", "\ud800"], ids=ascii)
def test_a_brief_failure_fits_in_a_slot(letter):
    failure = Failure.brief(letter * 1000)
    longest_host_name = 64
    assert len(failure.message) - len(socket.gethostname()) + longest_host_name <= SLOT_BYTES
    assert isinstance(through(failure).error(), MemoryError)
