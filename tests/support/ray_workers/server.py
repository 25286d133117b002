"""Imports Ray and torch once, and forks a worker for each stand-in. Ends when its input does."""

import fcntl
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module, util

_PER_WORKER = ("RAY_JOB_ID", "RAY_RAYLET_PID")


class Hidden:
    """Keeps a loaded package out of `sys.modules` until somebody imports it."""

    def __init__(self, name, needs=None):
        self._name, self._needs = name, needs
        names = [each for each in sys.modules if each.partition(".")[0] == name]
        self._modules = {each: sys.modules.pop(each) for each in names}
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path=None, target=None):
        if name != self._name or name not in self._modules:
            return None
        return util.spec_from_file_location(name, self._modules[name].__file__, loader=self)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if self._needs:
            import_module(self._needs)
        sys.modules.update(self._modules)


def read_at_import(environment):
    """The variables that come too late for a forked worker."""
    names = [name for name in environment if name.startswith(("PYTHON", "LD_", "RAY_"))]
    return {name: environment[name] for name in names if name not in _PER_WORKER}


def set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)


def preload(script, modules, environment):
    set_environment({**environment, "OMP_NUM_THREADS": "1"})  # as Ray sets it for an actor
    runpy.run_path(script)  # only its imports
    has_numpy = "numpy" in sys.modules
    os.register_at_fork(after_in_child=import_module("numpy.random").seed)
    import_module("pytest")
    for module in modules:
        import_module(module)
    if not modules:
        with suppress(ImportError):
            import_module("torch.distributed.tensor")
            import_module("torch._dynamo")  # as every optimizer does
        Hidden("torch", needs="numpy")
        if not has_numpy:
            Hidden("numpy")
    gc.freeze()


def serve(listener, script, modules):
    """Returns in each child, with its connection, standard descriptors and request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    loaded_with = None
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        descriptors = []
        with suppress(EOFError, ConnectionError):  # Ray has killed the stand-in
            descriptors = socket.recv_fds(connection, 1, 3)[1]
            with connection.makefile("rb") as file:
                request = marshal.load(file)
            if loaded_with is None:  # Ray adds variables of its own, so the first worker's count
                preload(script, modules, request[1])
                loaded_with = read_at_import(request[1])
            if read_at_import(request[1]) == loaded_with and os.fork() == 0:
                return connection, descriptors, request
        for descriptor in (connection.detach(), *descriptors):
            os.close(descriptor)
    os._exit(0)


def become_worker(connection, descriptors, arguments, environment, folder, group, blocked):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    os.setpgid(0, group)
    os.chdir(folder)
    set_environment(environment)
    sys.argv[1:] = arguments
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The kernel then kills the worker when the stand-in's end closes.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b"%d" % os.getpid())
    connection.detach()


def main():
    descriptor, script = int(sys.argv[1]), sys.argv[2]
    sys.path[0] = os.path.dirname(script)
    with socket.socket(fileno=descriptor) as listener:
        connection, descriptors, request = serve(listener, script, sys.argv[3:])
    become_worker(connection, descriptors, *request)
    runpy.run_path(script, run_name="__main__")


main()
