"""One random graph on long-lived actors, with what the interpreter expects of it."""

import gc
import os
from functools import cache

import numpy as np
import ray

from tensorwire.channels import shared_empty
from tensorwire.channels._native._core import Lease
from tests.dataflow.random_steps import AsyncSteps, Steps
from tests.support import random_graphs
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.nodes import next_place
from tests.support.random_graphs import Mixer

#: Those that the ordered graph uses. One more is async.
ACTORS = 3


class Subject(Mixer, Worker, Steps):
    def __init__(self):
        Mixer.__init__(self)
        Worker.__init__(self)
        Steps.__init__(self)
        self.lent = 0
        gc.disable()  # as in an idle actor, so that a cycle that holds shared memory is a leak

    def mix(self, traits, /, *args, **kwargs):
        """Half of the arrays that it returns are made by `shared_empty`."""
        result = super().mix(traits, *args, **kwargs)
        if self.state % 2:
            return result
        return tuple(map(self.share, result)) if type(result) is tuple else self.share(result)

    def share(self, value):
        if not isinstance(value, np.ndarray):
            return value
        buffer = shared_empty(value.shape, value.dtype)
        buffer[...] = value
        self.lent += type(buffer.base) is Lease
        return buffer

    def take_lent(self):
        lent, self.lent = self.lent, 0
        return lent

    def drive(self, first, second):
        """Be the driver of a graph, and leave it busy."""
        self.graph = chain(first.echo, second.echo)
        self.held = [self.graph.execute(bytes(200_000)) for _ in range(20)]
        return os.getpid()


class AsyncSubject(Subject, AsyncSteps):
    pass


_remote = cache(ray.remote)  # or Ray would export the class again for each actor


def new_actor(kind=Subject, *args, **options):
    defaults = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 0}
    return _remote(kind).options(**defaults | next_place() | options).remote(*args)


def ask_all(actors, method):
    """Waits for an actor that is restarting."""
    calls = [getattr(actor, method).options(max_task_retries=-1).remote() for actor in actors]
    return ray.get(calls, timeout=MAX_WAIT)


def ask(actor, method):
    return ask_all([actor], method)[0]


def bind_on(actors):
    def bind(actor, returns, args, kwargs):
        return actors[actor].mix.options(num_returns=returns).bind(*args, **kwargs)

    return bind


class Trial:
    def __init__(self, actors, fleet, rng):
        """`fleet` has other actors, for the faults that strike replicas."""
        self.actors, self.fleet, self.rng = actors, fleet, rng
        self.recipe = random_graphs.random_recipe(rng, ACTORS)
        self.target = rng.choice(random_graphs.actors_of(self.recipe))
        self.checked = 0
        self._number = 0
        self.forget_state()
        self.compile()

    @property
    def victim(self):
        return self.actors[self.target]

    @property
    def bystander(self):
        return self.actors[(self.target + 1) % ACTORS]

    def compile(self, **settings):
        output, options = random_graphs.build(self.recipe, bind_on(self.actors))
        self.graph = output.compile(**options, **settings)

    def side_graph(self):
        """Shares the actors, so an order given through it falls between two executions."""
        return chain(self.victim.obey, self.bystander.echo)

    def forget_state(self):
        """After work was cut short, nobody can say how far each actor got."""
        ask_all(self.actors, "reset")
        self._mixers = [Mixer() for _ in self.actors]
        self.pending = []

    def next_arguments(self):
        self._number += 1
        return random_graphs.arguments(self.recipe, self._number)

    def expect(self, submitted):
        """Record that the latest arguments were executed. None is for refs that were lost."""
        expected = random_graphs.interpret(self.recipe, self._mixers, self._number)
        if submitted is not None:
            self.pending.append((submitted, expected))

    def submit(self, most=12):
        for _ in range(self.rng.randint(1, most)):
            args, kwargs = self.next_arguments()
            self.expect(self.graph.execute(*args, **kwargs))

    def latest_ref(self):
        submitted = self.pending[-1][0]
        return submitted[0] if isinstance(submitted, list) else submitted

    def check(self, or_fails_with=()):
        """Every result is right, or fails in the one way that the fault allows."""
        self.rng.shuffle(self.pending)
        while self.pending:
            try:
                random_graphs.check(*self.pending.pop())
            except or_fails_with:
                continue
            self.checked += 1

    def finish(self):
        """Whatever came before, the graph now works, and no step was lost or repeated."""
        self.submit()
        self.check()
        self.graph.drain(MAX_WAIT)
        self.graph.teardown()
        states = ask_all(self.actors, "get_state")
        assert states == [mixer.state for mixer in self._mixers], "an actor's state is wrong"
