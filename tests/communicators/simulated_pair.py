"""Runs a test's body in two processes, each with a simulated GPU and the mock NCCL."""

import gc
import inspect
import logging
import os
import time
from contextlib import ExitStack
from importlib import import_module

import pytest

from tensorwire.channels.communicators.nccl import handle as nccl_handle
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.testing import simulate_gpu
from tests.support import leaks
from tests.testing.processes import GpuProcess

MAX_WAIT = 60


@pytest.fixture(scope="module")
def pair():
    pytest.importorskip("torch")
    with GpuProcess(0) as first, GpuProcess(1) as second:
        yield first, second


def on_both(body):
    """The body takes a `Rank`, and then the test's parameters."""

    def test(pair, **parameters):
        place = body.__module__, body.__name__, os.urandom(120)
        with ExitStack() as replies:  # both are read, even if one is a failure
            for rank, process in enumerate(pair):
                process.start(_run, rank, *place, parameters)
                replies.callback(process.result)

    names = ["pair", *list(inspect.signature(body).parameters)[1:]]
    test.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    test.body, test.__doc__ = body, body.__doc__
    return test


class Rank(logging.Handler):
    def __init__(self, rank, id_prefix):
        super().__init__()
        self.rank, self.peer = rank, 1 - rank
        self.simulation = simulate_gpu(rank)
        self.torch = import_module("torch")
        self.sim, self.faults = self.torch.sim, self.simulation.nccl.faults
        self.logged, self.communicators = [], []
        self._id_prefix, self._groups = id_prefix, 0

    def emit(self, record):
        self.logged.append(record.getMessage())

    def next_id(self):
        self._groups += 1
        return self._id_prefix + self._groups.to_bytes(8, "little")

    def join(self, overlaps=False, size=2, **options):
        """With a size of 1, this process makes a group by itself."""
        rank = self.rank if size == 2 else 0
        comm_id = self.next_id() if size == 2 else os.urandom(128)
        stream = self.sim.current_stream()
        communicator = NcclCommunicator(size, comm_id, rank, None, stream, overlaps, **options)
        self.communicators.append(communicator)
        return communicator

    def end(self):
        self.faults.release()
        while self.communicators:
            self.communicators.pop().destroy()

    def barrier(self):
        """Through a mock group of its own, which no switch or communicator affects."""
        from tensorwire.channels.testing import nccl_links

        for link in nccl_links.connect(self._id_prefix + bytes(8), 2, self.rank, str(self.rank)):
            link.close()

    def tensor(self, values, dtype="float32"):
        return self.torch.tensor(values, dtype=getattr(self.torch, dtype)).to("sim")

    def calls(self, *names):
        return [call for call in self.simulation.nccl.calls if call.name in names]


def _run(rank, module, name, id_prefix, parameters):
    me = Rank(rank, id_prefix)
    me.simulation.nccl.calls.clear()
    nccl_handle.LINGER_SECONDS = 0.01  # the mock has no network thread to wait for
    logging.getLogger("tensorwire").addHandler(me)
    try:
        getattr(import_module(module), name).body(me, **parameters)
    except BaseException:
        me.end()  # the peer may be waiting inside a call
        raise
    finally:
        me.barrier()
        me.end()
        logging.getLogger("tensorwire").removeHandler(me)
        gc.collect(1)
        found = me.simulation.violations(clear=True)
    assert not found, found
    until(lambda: not leaks.our_threads())


def until(condition):
    deadline = time.monotonic() + MAX_WAIT
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
