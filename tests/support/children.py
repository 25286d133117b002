"""Child processes that start in milliseconds, from one fork server with the libraries loaded.

`CONTEXT` stands in for `multiprocessing.get_context("spawn")`. A child shares no memory or
descriptor with the test, and has the environment, working folder, output, CPUs and network
namespace that the starting thread has at `start()`. Unlike a spawned one, it has imported all that
preloaded.py does, and it runs no `atexit` function. A test of either must use "spawn".
"""

import ctypes
import os
from multiprocessing import context, forkserver, reduction, resource_tracker

_NETWORK = "/proc/thread-self/ns/net"
_CLONE_NEWNET = 0x40000000


def _inherit(environment, cpus, *shared):
    os.environ.clear()
    os.environ.update(environment)
    os.sched_setaffinity(0, cpus)
    stdout, stderr, network = descriptors = [each.detach() for each in shared]
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    is_elsewhere = not os.path.samestat(os.fstat(network), os.stat(_NETWORK))
    if is_elsewhere and ctypes.CDLL(None, use_errno=True).setns(network, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the parent's network namespace")
    for descriptor in descriptors:
        os.close(descriptor)


class _Inheritance:
    """Loading its pickle makes the child look as if the pickling thread had started it."""

    def __init__(self, network):
        self._network = network

    def __reduce__(self):
        shared = [reduction.DupFd(descriptor) for descriptor in (1, 2, self._network)]
        return _inherit, (dict(os.environ), os.sched_getaffinity(0), *shared)


class _Process(context.ForkServerProcess):
    def start(self):
        start_server()
        with open(_NETWORK) as network:
            # First, so that the target's module is imported in the right environment.
            self.__dict__ = {"_inheritance": _Inheritance(network.fileno()), **self.__dict__}
            super().start()


class _Context(context.ForkServerContext):
    Process = _Process


CONTEXT = _Context()


def start_server():
    """Returns at once. The first child waits for the server's imports."""
    forkserver.set_forkserver_preload(["tests.support.preloaded"])
    forkserver.ensure_running()


def permanent_descriptors():
    """The pipes that `multiprocessing` opens for its first child, and never closes."""
    return {forkserver._forkserver._forkserver_alive_fd, resource_tracker._resource_tracker._fd}
