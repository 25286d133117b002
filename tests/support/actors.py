"""An actor for most graph tests, and ways to hold it at a known point."""

import os
import time
from pathlib import Path

from .leaks import eventually

#: Far longer than anything should take.
MAX_WAIT = 120


class Gate:
    """A step that is given one stops at it until the test opens it."""

    def __init__(self, folder, name="gate"):
        self._reached = Path(folder, f"{name}.reached")
        self._open = Path(folder, f"{name}.open")

    def pass_through(self):
        self._reached.touch()
        while not self._open.exists() and self._open.parent.exists():
            time.sleep(0.005)

    def wait_until_reached(self):
        eventually(self._reached.exists)

    def open(self):
        self._open.touch()


class Worker:
    def __init__(self):
        self.log = []

    def echo(self, value):
        return value

    def add(self, *values, **named):
        return sum(values) + sum(named.values())

    def collect(self, *args, **kwargs):
        return args, kwargs

    def record(self, value):
        self.log.append(value)
        return value

    def history(self):
        return self.log

    def apply(self, function, *args):
        return function(*args)

    def obey(self, order):
        """Stops at a gate, raises an exception, calls a function, and returns anything else."""
        if isinstance(order, Gate):
            order.pass_through()
            return "passed"
        if isinstance(order, BaseException):
            raise order
        return order() if callable(order) else order

    def pid(self):
        return os.getpid()


def chain(*methods, **options):
    """Compile the methods one after another."""
    from tensorwire.dag import InputNode

    with InputNode() as value:
        for method in methods:
            value = method.bind(value)
    return value.experimental_compile(**options)
