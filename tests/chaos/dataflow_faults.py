"""Faults in mid-stream. A random unordered graph shares the actors of the trial's ordered one."""

import itertools
import os
import signal
import time

from ray.exceptions import ActorDiedError, TaskCancelledError

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode
from tests.dataflow import random_checks as checks
from tests.dataflow.programs import random_program
from tests.dataflow.random_steps import Traits, items, result
from tests.support import faults, leaks
from tests.support.actors import MAX_WAIT

from .faults import after_death, fault, interrupt_within
from .trial import ACTORS, ask, ask_all

IS_ASYNC = (*[False] * ACTORS, True)


def _nothing_is_left(trial, *programs):
    checks.wait_until_finished(lambda: ask_all(trial.actors, "get_unfinished"), programs)
    return ask_all(trial.actors, "take_calls")


class Dataflow:
    """A graph that has a stream, and a step on the victim."""

    def __init__(self, trial):
        self.trial, self.graph, self._numbers = trial, None, itertools.count(1)
        while self.graph is None:
            self.program = random_program(trial.rng, str(trial.rng.getrandbits(32)), IS_ASYNC)
            if any(step.actor == trial.target and step.scope for step in self.program.steps):
                self.graph = checks.compile_program(self.program, checks.bind_on_ray(trial.actors))

    def start(self, or_fails_with=()):
        """Nobody reads yet, so the fault finds streams that are running, paused and finished."""
        numbers = itertools.islice(self._numbers, self.trial.rng.randint(2, 6))
        self.runs = [checks.Run(self.program, self.graph, n, or_fails_with) for n in numbers]
        self.trial.submit()
        time.sleep(self.trial.rng.uniform(0, 0.01))

    def check_results(self):
        checks.check_results(self.runs)
        self.trial.checked += sum(run.checked for run in self.runs)

    def finish(self):
        self.check_results()
        self.graph.drain(MAX_WAIT)
        checks.check_logs(self.program, self.runs, _nothing_is_left(self.trial, self.program))
        self.graph.teardown()


@fault(6)
def actor_is_killed_in_mid_stream(trial):
    flow, pid = Dataflow(trial), ask(trial.victim, "pid")
    flow.start(or_fails_with=ActorDiedError)
    os.kill(pid, signal.SIGKILL)
    flow.check_results()
    after_death(trial, pid)
    leaks.eventually(lambda: flow.graph.is_teardown)
    flow.graph.recover(MAX_WAIT)
    _nothing_is_left(trial, flow.program)
    flow.start()
    flow.finish()


@fault(6)
def actor_or_graph_is_paused_in_mid_stream(trial):
    flow, pid = Dataflow(trial), ask(trial.victim, "pid")
    flow.start()
    with trial.rng.choice([faults.stopped(pid), flow.graph.paused(midway=True)]):
        time.sleep(trial.rng.uniform(0, 0.05))
    flow.finish()


@fault(6)
def teardown_in_mid_stream(trial):
    flow = Dataflow(trial)
    flow.start(or_fails_with=(TaskCancelledError, ChannelClosedError))
    flow.graph.teardown()
    _nothing_is_left(trial, flow.program)
    flow.check_results()


@fault(4)
def ctrl_c_in_mid_stream(trial):
    source, step = Traits("source", count=None), Traits("step")
    with InputNode() as x:
        output = trial.bystander.call.bind(step, trial.victim.generate.bind(source, x))
    with output.compile(stream_buffer_items=trial.rng.choice([1, 64])) as graph:
        for number in range(10):
            found = []

            def read(number=number, found=found):
                with graph.execute(number) as ref:
                    for item in ref:
                        found.append(item)

            interrupt_within(10 ** trial.rng.uniform(-5, -2), read)
            expected = (result(step, (item,), {}) for item in items(source, (number,), {}))
            assert found == list(itertools.islice(expected, len(found)))
            trial.checked += 1
        graph.drain(MAX_WAIT)
        _nothing_is_left(trial)
