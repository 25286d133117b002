"""Each fault strikes a trial that has executions in flight, and checks what must then happen."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from ray.exceptions import ActorDiedError, RayTaskError, TaskCancelledError

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode
from tests.support import faults, leaks, random_graphs, scripts
from tests.support.actors import MAX_WAIT, Gate, chain
from tests.support.random_graphs import StepFailed

from .trial import ask, new_actor

FAULTS = {}


def fault(weight):
    def register(function):
        FAULTS[function] = weight
        return function

    return register


def after_death(trial, old_pid, is_for_good=False):
    with contextlib.suppress(ActorDiedError):
        trial.submit()
    trial.check(or_fails_with=ActorDiedError)
    leaks.eventually(lambda: trial.graph.is_teardown)
    leaks.eventually(lambda: old_pid not in leaks.family())
    with pytest.raises(ActorDiedError, match=f"pid {old_pid}"):
        trial.submit()
    if is_for_good:
        trial.actors[trial.target] = new_actor()
    if is_for_good or trial.rng.random() < 0.3:
        trial.graph.teardown()
        trial.compile()
    else:
        trial.graph.recover(MAX_WAIT)
    trial.forget_state()


@fault(6)
def actor_is_killed(trial):
    pid = ask(trial.victim, "pid")
    trial.submit(40)
    if trial.rng.random() < 0.7:
        os.kill(pid, signal.SIGKILL)
    else:
        ray.kill(trial.victim, no_restart=False)
    after_death(trial, pid)


def _node_of(actor):
    return ray.get(actor.obey.remote(lambda: ray.get_runtime_context().get_node_id()))


@fault(4)
def actor_dies_in_a_step_or_a_write(trial):
    order = trial.rng.choice([faults.crash, faults.fatal_to_copy, faults.exit_actor])
    pid, side = ask(trial.victim, "pid"), trial.side_graph()
    trial.submit()
    # The kernel copies to a socket, and fails the call at a page that it cannot read.
    survives = order is faults.fatal_to_copy and _node_of(trial.victim) != _node_of(trial.bystander)
    with pytest.raises(ActorDiedError, match="Bad address" if survives else f"pid {pid}"):
        side.execute(order).get(MAX_WAIT)
    if not survives:
        after_death(trial, pid, is_for_good=order is faults.exit_actor)


@fault(2)
def another_driver_is_killed(trial):
    driver = new_actor(max_restarts=0)
    os.kill(ray.get(driver.drive.remote(trial.victim, trial.bystander)), signal.SIGKILL)


@fault(1)
def another_driver_exits(trial):
    name = f"chaos-{os.urandom(4).hex()}"
    registry = new_actor(name=name, max_restarts=0)
    ray.get(registry.record.remote([trial.victim, trial.bystander]))
    program = f"""
        from tests.support.actors import chain
        ((first, second),) = ray.get(ray.get_actor({name!r}).history.remote())
        graph = chain(first.echo, second.echo)
        refs = [graph.execute(bytes(200_000)) for _ in range(20)]
        {trial.rng.choice(["pass", "ray.shutdown()"])}
    """
    with tempfile.TemporaryDirectory() as folder:
        scripts.run(scripts.write(folder, scripts.joining(ray), program))
    ray.kill(registry)


@fault(6)
def actor_is_paused(trial):
    with faults.stopped(ask(trial.victim, "pid")):
        trial.submit(3)
        with pytest.raises(TimeoutError):
            trial.graph.drain(trial.rng.uniform(0, 0.3))


@fault(4)
def actor_is_slow_or_holds_the_gil(trial):
    library, micros = trial.rng.choice([ctypes.CDLL, ctypes.PyDLL]), trial.rng.randint(0, 400_000)
    with trial.side_graph() as side:
        side.execute(lambda: library(None).usleep(micros))
        trial.submit()
        with contextlib.suppress(TimeoutError, StepFailed):
            trial.latest_ref().get(0.01)


@faults.no_collections()
def interrupt_within(seconds, action):
    """A real signal, at whichever instruction the clock picks."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        action()
        time.sleep(MAX_WAIT)
    except KeyboardInterrupt:
        return
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    raise AssertionError("an interrupt was swallowed")


@fault(8)
def ctrl_c_in_execute_and_get(trial):
    result_table = trial.graph._session.result_table
    for _ in range(20):
        (args, kwargs), before, submitted = trial.next_arguments(), result_table.submitted, []

        def execute_and_get(args=args, kwargs=kwargs, submitted=submitted):
            submitted.append(refs := trial.graph.execute(*args, **kwargs))
            try:  # noqa: SIM105 (suppress would drop the error in Python code, under the timer)
                (refs[0] if isinstance(refs, list) else refs).get()
            except StepFailed:
                pass

        interrupt_within(10 ** trial.rng.uniform(-5.5, -3), execute_and_get)
        if result_table.submitted > before:
            trial.expect(submitted[0] if submitted else None)


@fault(4)
def ctrl_c_in_compile_or_teardown(trial):
    graphs = []

    def cycle():
        graphs.append(trial.side_graph())
        graphs[0].teardown()

    interrupt_within(trial.rng.uniform(1e-4, 0.02), cycle)
    for graph in graphs:
        graph.teardown()


@fault(4)
def an_execution_is_cancelled(trial):
    trial.submit()
    trial.latest_ref().cancel()
    with contextlib.suppress(TaskCancelledError):
        random_graphs.check(*trial.pending.pop())
    trial.check()
    trial.graph.drain(MAX_WAIT)
    trial.forget_state()


class Awkward(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}", threading.Lock())


def _raise_awkward():
    raise Awkward(code=1)


@fault(8)
def a_value_or_an_error_is_awkward(trial):
    orders = [lambda: threading.Lock(), faults.Unloadable, _raise_awkward, lambda: sys.exit(1)]
    with InputNode() as order:
        pair = trial.victim.obey.options(num_returns=2).bind(order)
    with trial.side_graph() as side, pair[0].compile() as miscounted:
        refs = [side.execute(trial.rng.choice(orders)), miscounted.execute((1, 2, 3))]
        with pytest.raises(TypeError):
            side.execute(threading.Lock())
        trial.submit()
        for ref in refs:
            with pytest.raises(RayTaskError, match=r"Subject\.obey"):
                ref.get(MAX_WAIT)
        assert side.execute(1).get(MAX_WAIT) == 1


@fault(6)
def teardown_while_a_step_is_stuck(trial):
    trial.graph.teardown()
    trial.check()
    trial.compile(teardown_timeout=0.2)
    with tempfile.TemporaryDirectory() as folder, trial.side_graph() as side:
        side.execute(gate := Gate(folder))
        gate.wait_until_reached()
        trial.submit(3)
        with ThreadPoolExecutor(3) as pool:
            waiter = pool.submit(trial.graph.drain)
            for teardown in [pool.submit(trial.graph.teardown) for _ in range(2)]:
                teardown.result(MAX_WAIT)
            assert isinstance(waiter.exception(MAX_WAIT), ChannelClosedError)
        trial.check(or_fails_with=ChannelClosedError)
        gate.open()
    trial.compile()
    trial.forget_state()


@fault(3)
def the_graph_is_collected(trial):
    supervisor = trial.graph._session.supervisor
    trial.graph = None
    gc.collect()
    trial.check()
    assert supervisor.stopped.wait(MAX_WAIT)
    trial.compile()


@fault(4)
def a_compilation_fails_half_way(trial):
    with InputNode() as x:
        output = trial.bystander.collect.bind(trial.victim.echo.bind(x), faults.Unloadable())
    with pytest.raises(ValueError, match="not a number"):
        output.compile()


class Stillborn:
    def __init__(self):
        raise KeyError("in the constructor")

    def echo(self, value):
        return value


@fault(1)
def an_actor_fails_to_start(trial):
    with pytest.raises(ActorDiedError, match="in the constructor"):
        chain(trial.victim.echo, ray.remote(Stillborn).remote().echo)


@fault(4)
def memory_runs_out(trial):
    with trial.side_graph() as side:
        ref = side.execute(faults.larger_than_any_machine)
        with pytest.raises(MemoryError, match="are left under"):
            side.execute(faults.larger_than_any_machine())
        trial.submit()
        with pytest.raises(MemoryError, match="are left under"):
            ref.get(MAX_WAIT)


@fault(4)
def descriptors_run_out(trial):
    with faults.out_of_descriptors(ask(trial.victim, "pid")):
        trial.submit()
        trial.graph.drain(MAX_WAIT)


def _survives_a_fork(array, churn):
    finish = faults.in_a_child(lambda: (array == 7).all())
    array[:] = 0
    churn()
    return finish()


@fault(6)
def a_process_forks(trial):
    array = np.full(faults.MB, 7, np.uint8)
    with InputNode() as x:
        in_actor = trial.victim.apply.bind(_survives_a_fork, x, lambda: None)
    with in_actor.compile() as forking, trial.side_graph() as side:
        assert forking.execute(array).get(MAX_WAIT)
        assert _survives_a_fork(side.execute(array).get(MAX_WAIT), trial.submit)
