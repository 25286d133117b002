"""Actors that are plain processes, so that graphs run with no Ray and start in milliseconds.

`Replicas` takes them as it takes Ray's handles.
"""

import multiprocessing
import threading

from tensorwire.dag import ClassMethodNode, CompiledDAG, FunctionNode
from tensorwire.dag.nodes.base import Adopters
from tensorwire.dag.nodes.batching import batching_of
from tensorwire.dag.nodes.signatures import declared_returns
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
        self._kind, self._arguments, self._name = kind, arguments, kind.__name__
        self._lock, self._restarting = threading.Lock(), threading.Lock()
        self._context = multiprocessing.get_context("spawn") if fresh else children.CONTEXT
        self._start()
        #: Its first pid, so that a restart does not change it.
        self.id = str(self.process.pid)

    def _start(self):
        connection, theirs = self._context.Pipe()
        arguments = self._kind, self._arguments, theirs
        process = self._context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self.process, self._connection = process, connection

    def __reduce__(self):
        """In a communicator's list of actors, its pid stands for it."""
        return int, (self.process.pid,)

    def run(self, function, *args):
        """A call that a restart cuts off is made again, as `RayCluster.call` does."""
        with self._restarting:
            process = self.process
        try:
            with self._lock:
                self._connection.send((function, args))
                succeeded, result = self._connection.recv()
        except (EOFError, OSError):
            with self._restarting:
                if self.process is process:
                    raise
            return self.run(function, *args)
        if not succeeded:
            raise result
        return result

    def call(self, method, *args):
        return self.run(_call_method, method, *args)

    def bind(self, method, *args, num_returns=1, **kwargs):
        options, other = {"num_returns": num_returns}, {PARENT_CLASS_NODE_KEY: self}
        return ClassMethodNode(method, args, kwargs, options, other, self._name)._returns()

    def bind_as_declared(self, name, args, kwargs, options):
        """As Ray binds: a generator gives a stream, and `@batched` counts."""
        body, other = getattr(self._kind, name), {PARENT_CLASS_NODE_KEY: self}
        options = {"num_returns": declared_returns(body), **options}
        node = ClassMethodNode(name, args, kwargs, options, other, self._name)
        node._note_body(body)
        return node._returns()

    def restart(self):
        """Kill its process and start another, as Ray does for an actor with `max_restarts`."""
        with self._restarting:
            self.process.kill()
            with self._lock:
                self.end()
                self._start()

    def end(self):
        self.process.kill()
        self.process.join()
        self.process.close()
        self._connection.close()


def _method_traits(actor, name):
    if not callable(body := getattr(actor._kind, name, None)):
        return None
    batching = batching_of(body)
    return declared_returns(body), batching is not None and (batching.max_size, batching.max_wait)


def _adopt(name, function):
    rays = getattr(Adopters, name, None)

    def either(actor, *args):
        return (function if isinstance(actor, PlainActor) else rays)(actor, *args)

    setattr(Adopters, name, staticmethod(either))


_adopt("is_actor", lambda _: True)
_adopt("actor_name", lambda actor: actor._name)
_adopt("method_traits", _method_traits)
_adopt("bind_method", PlainActor.bind_as_declared)


class FunctionHost:
    def __init__(self, function):
        self.call = function


class PlainCluster:
    environment = ActorEnvironment()
    metric_sink = None

    def inherited_settings(self):
        return {}

    def actor_for(self, target):
        if not isinstance(target, FunctionNode):
            return target
        hosts = vars(self).setdefault("_function_hosts", {})
        if target not in hosts:
            hosts[target] = PlainActor(FunctionHost, target._body)
        return hosts[target]

    def identify(self, actor):
        return actor.id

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
        for host in vars(self).pop("_function_hosts", {}).values():
            host.end()


def compile_plain(output, **options):
    return CompiledDAG._on_cluster(PlainCluster(), output, **options)
