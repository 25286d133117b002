"""Processes with simulated GPUs, since the device must never be registered in pytest's own."""

import functools
import gc
import os
import pickle
import threading
import traceback
from concurrent.futures import Future
from importlib import import_module

from tensorwire.channels.testing import current_simulation, simulate_gpu, violations
from tests.support import children

MAX_WAIT = 120


class GpuProcess:
    """Runs module-level functions, one at a time."""

    def __init__(self, *gpu_ids):
        self._connection, theirs = children.CONTEXT.Pipe()
        with theirs:
            self._process = children.CONTEXT.Process(target=_serve, args=(theirs, *gpu_ids))
            self._process.start()
        self.pid = self._process.pid

    def start(self, function, *args, **kwargs):
        self._connection.send((function.__module__, function.__name__, args, kwargs))

    def result(self):
        assert self._connection.poll(MAX_WAIT), "the process did not answer"
        failure, value = self._connection.recv()
        assert failure is None, failure
        return value

    def call(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._connection.close()


def on_gpu(test):
    """Runs the test in the process that its `gpu` fixture gives. There, `gpu` is the Simulation.
    A violation that the test does not take with `violations(clear=True)` fails it."""

    @functools.wraps(test)
    def outside(gpu, **parameters):
        gpu.call(test, **parameters)

    return outside


def in_background(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def only_violation(text):
    (found,) = violations(clear=True)
    assert text in found, found


def _run(module, name, args, kwargs):
    function = getattr(import_module(module), name)
    if hasattr(function, "__wrapped__"):
        value = function.__wrapped__(current_simulation(), **kwargs)
    else:
        value = function(*args, **kwargs)
    gc.collect(0)
    assert not violations(), violations()
    return value


def _serve(connection, *gpu_ids):
    simulate_gpu(*gpu_ids)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            # `send` would share tensors by descriptor.
            connection.send_bytes(pickle.dumps((None, _run(*request))))
        except BaseException:
            connection.send((traceback.format_exc(), None))
            violations(clear=True)
