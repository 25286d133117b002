"""Actors that are plain processes, so that graphs run with no Ray and start in milliseconds."""

import multiprocessing
import threading

from tensorwire.dag import ClassMethodNode, CompiledDAG
from tensorwire.dag.nodes.steps import PARENT_CLASS_NODE_KEY
from tensorwire.dag.runtime.cluster import ActorEnvironment

from . import children


def _serve(kind, arguments, connection):
    instance = kind(*arguments)
    while (call := connection.recv()) is not None:
        function, args = call
        try:
            connection.send((True, function(instance, *args)))
        except Exception as error:
            connection.send((False, error))


def _call_method(instance, name, *args):
    return getattr(instance, name)(*args)


class PlainActor:
    """With `fresh` it is a new interpreter, which has not imported torch, and takes a second."""

    def __init__(self, kind, *arguments, fresh=False):
        self._name = kind.__name__
        self._lock = threading.Lock()
        context = multiprocessing.get_context("spawn") if fresh else children.CONTEXT
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(kind, arguments, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def __reduce__(self):
        """In a communicator's list of actors, its pid stands for it."""
        return int, (self.process.pid,)

    def run(self, function, *args):
        with self._lock:
            self._connection.send((function, args))
            succeeded, result = self._connection.recv()
        if not succeeded:
            raise result
        return result

    def call(self, method, *args):
        return self.run(_call_method, method, *args)

    def bind(self, method, *args, num_returns=1, **kwargs):
        options, other = {"num_returns": num_returns}, {PARENT_CLASS_NODE_KEY: self}
        return ClassMethodNode(method, args, kwargs, options, other, self._name)._returns()

    def end(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self._connection.close()


class PlainCluster:
    environment = ActorEnvironment()

    def inherited_settings(self):
        return {}

    def actor_for(self, target):
        return target

    def identify(self, actor):
        return str(actor.process.pid)

    def call(self, function, calls, timeout):
        return [actor.run(function, *args) for actor, _, args in calls]

    def call_beside(self, function, calls):
        return [None] * len(calls)

    def is_dead(self, error):
        return isinstance(error, (EOFError, ConnectionError)) or "closed" in str(error)

    def wake(self, actor):
        raise AssertionError("the steps of a plain process never wait for a call")

    def let_exit(self, actor):
        actor.process.terminate()

    def release(self, also_kill):
        for actor in also_kill:
            actor.process.kill()


def compile_plain(output, **options):
    return CompiledDAG._on_cluster(PlainCluster(), output, **options)
