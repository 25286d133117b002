"""Processes with simulated GPUs, since the device must never be registered in pytest's own."""

import atexit
import functools
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from tensorwire.channels.testing import current_simulation, simulate_gpu, violations

MAX_WAIT = 120


@functools.cache
def _nursery():
    """A process that imports torch once, and forks the others. It ends when this one does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (ours.close(), process.wait()))
    ours.settimeout(MAX_WAIT)
    return ours


def _ask_nursery(request, *descriptors):
    socket.send_fds(_nursery(), [pickle.dumps(request)], descriptors)
    return int(_nursery().recv(32))


class GpuProcess:
    """Runs module-level functions, one at a time."""

    def __init__(self, *gpu_ids):
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid = _ask_nursery(gpu_ids, theirs.fileno())
        self._connection = Connection(ours.detach())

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
        _ask_nursery(self.pid)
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


def _serve(descriptor, *gpu_ids):
    simulate_gpu(*gpu_ids)
    connection = Connection(descriptor)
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


def _run_nursery(requests):
    """GPU ids with a socket ask for a child, and a child's pid for its end."""
    import_module("torch")
    for name in ("torch.distributed.tensor", "pytest"):  # which each child would import
        with suppress(ImportError):
            import_module(name)
    gc.freeze()
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1024, 1)
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        if not descriptors:
            os.kill(request, signal.SIGKILL)
            pid, _ = os.waitpid(request, 0)
        elif pid := os.fork():
            os.close(descriptors[0])
        else:
            requests.close()
            _serve(descriptors[0], *request)
        requests.send(b"%d" % pid)


if __name__ == "__main__":
    _run_nursery(socket.socket(fileno=int(sys.argv[1])))
