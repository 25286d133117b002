"""Sending values through a real channel, and running functions in other processes."""

import multiprocessing
import os
import signal
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from tensorwire.channels import Channel

from . import children

#: A time-out that only a hang reaches.
LONG = 120
MB = 1 << 20
#: Elements in a value that is copied out of the ring, and in one that is leased at any dtype.
SMALL, LARGE = 24, 3 << 16
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


@dataclass
class Record:
    label: str
    content: Any


class Box:
    def __init__(self, content):
        self.content = content


class SlottedBox:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


_NESTINGS = [
    (lambda value: value, lambda value: value),
    (lambda value: {"key": [(1, value)]}, lambda outer: outer["key"][0][1]),
    (lambda value: Record("label", value), lambda outer: outer.content),
    (lambda value: Box(SlottedBox(value)), lambda outer: outer.content.content),
]


def through(value):
    """`value` as a reader has it, after the channel is closed."""
    with Channel() as channel:
        channel.write(value)
        return channel.read(LONG)


def arrivals(value):
    """`value` as a reader has it: sent bare, and in each kind of container."""
    with Channel() as channel:
        for wrap, _ in _NESTINGS:
            channel.write(wrap(value))
        return [unwrap(channel.read(LONG)) for _, unwrap in _NESTINGS]


def _serve(pipe, parents_end, subject):
    parents_end.close()  # or we would outlive a test run that crashed
    held = {}
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, function(subject, held, *args)))
        except Exception as error:
            pipe.send((False, (error, traceback.format_exc())))


class Peer:
    """A process that runs `function(subject, held, *args)` on request; `held` is its dict."""

    def __init__(self, subject, method):
        # The fork server's children get their arguments by pickle, as spawned ones do.
        context = multiprocessing.get_context("fork") if method == "fork" else children.CONTEXT
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self._pipe, subject
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def start(self, function, *args):
        self._pipe.send((function, args))

    def result(self):
        assert self._pipe.poll(LONG), "the peer hangs"
        succeeded, outcome = self._pipe.recv()
        if succeeded:
            return outcome
        raise outcome[0] from Exception(outcome[1])

    def __call__(self, function, *args):
        self.start(function, *args)
        return self.result()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        if self.process.exitcode is None:
            self.signal(signal.SIGKILL)
        self.process.join()


@contextmanager
def peer(subject, method="fork"):
    started = Peer(subject, method)
    try:
        yield started
    finally:
        started.kill()
        started.process.close()
        started._pipe.close()


def write(channel, held, *values):
    for value in values:
        channel.write(value, LONG)


def read(channel, held):
    return channel.read(LONG)


def drain(channel, held):
    return list(channel)


def close(channel, held):
    channel.close()


def join_as_reader(channel, held):
    channel.ensure_registered_as_reader()


def create(_, held, *args):
    held["channel"] = Channel(*args)
    return held["channel"]
