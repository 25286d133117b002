"""Random graphs with streams, loops and branches, against a plain interpreter."""

import asyncio
import random
import re
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from tensorwire.dag import CompiledDAG
from tensorwire.dag.runtime.cluster import ActorEnvironment
from tests.dag.helpers import repeat
from tests.hosts import rig
from tests.support.nodes import next_place
from tests.support.plain_cluster import PlainCluster

from . import random_checks as checks
from .programs import random_program
from .random_steps import AsyncSteps, Steps

IS_ASYNC = (False, True, False, True)


def exercise(seed, bind, ask, **compiling):
    """One or two graphs share the actors. `ask` calls a method of each. Returns what was done."""
    rng = random.Random(seed)
    traits = IS_ASYNC, rng.choice([6, 6, 12]), seed % 5 == 0
    programs = [random_program(rng, f"{seed}{part}", *traits) for part in rng.choice(["a", "ab"])]
    counts, runs, graphs = Counter(), [], {}
    with ExitStack() as live:
        for program in programs:
            graph = checks.compile_program(program, bind, **compiling)
            counts["refused" if graph is None else "compiled"] += 1
            if graph is not None:
                graphs[program.name] = live.enter_context(graph)
        programs = [program for program in programs if program.name in graphs]
        for numbers in (range(1, 6), range(6, 9)):  # the second round follows cancels and errors
            started = [checks.Run(p, graphs[p.name], n) for n in numbers for p in programs]
            checks.check_results(started)
            runs += started
        for graph in graphs.values():
            graph.drain(checks.PATIENCE)
        checks.wait_until_finished(lambda: ask("get_unfinished"), programs)
    logs = ask("take_calls")
    for program in programs:
        checks.check_logs(program, [run for run in runs if run.program is program], logs)
    for log, is_async in zip(logs, IS_ASYNC, strict=True):
        if not is_async:
            checks.check_one_at_a_time(programs, log)
    return counts + Counter(checked=sum(run.checked for run in runs))


def exercise_all(seeds, bind, ask, **compiling):
    counts = sum((exercise(seed, bind, ask, **compiling) for seed in seeds), Counter())
    assert counts["refused"] < counts["compiled"] / 4 and counts["checked"] > 10 * len(seeds)


@pytest.fixture(autouse=True)
def _only_the_steps_errors_are_logged(caplog):
    """Those of executions whose refs were dropped. Cancelling and leaving are not errors."""
    yield
    for record in caplog.get_records("call"):
        if record.levelname == "ERROR":
            assert re.search("StepFailed|ValueError", record.getMessage()), record.getMessage()


@pytest.fixture(scope="module")
def ray_actors(local_cluster):
    kinds = [local_cluster.remote(AsyncSteps if is_async else Steps) for is_async in IS_ASYNC]
    actors = [kind.options(**next_place()).remote() for kind in kinds]
    yield actors
    for actor in actors:
        local_cluster.kill(actor)


@pytest.mark.parametrize("seeds", [range(16), repeat(range(16, 100))], ids=str)
def test_on_ray(ray, ray_actors, seeds):
    def ask(method):
        return ray.get([getattr(actor, method).remote() for actor in ray_actors])

    exercise_all(seeds, checks.bind_on_ray(ray_actors), ask)


class HasLoop:
    """In `_Cluster`, it makes a plain process an async actor."""

    def __init__(self, *args):
        super().__init__(*args)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()


class PlainAsyncSteps(HasLoop, AsyncSteps):
    pass


class _Environment(ActorEnvironment):
    def event_loop(self, instance, method, concurrency_group):
        return getattr(instance, "loop", None)


class _Cluster(PlainCluster):
    environment = _Environment()


@pytest.mark.parametrize("seeds", [range(1000, 1016), repeat(range(1016, 1100))], ids=str)
def test_across_hosts(plain, monkeypatch, seeds):
    """Plain processes: two share a host, one has another, and one is with the driver."""
    actors = [plain(PlainAsyncSteps if is_async else Steps) for is_async in IS_ASYNC]
    monkeypatch.setenv("TENSORWIRE_ADDRESS", rig.DRIVER)
    for actor, address in zip(actors, (rig.ONE, rig.ONE, rig.TWO, rig.DRIVER), strict=True):
        actor.run(rig.move_to, address)

    def bind(actor, method, returns, args, kwargs):
        if method.startswith(("generate", "relay")):
            returns = "streaming"
        return actors[actor].bind(method, *args, num_returns=returns, **kwargs)

    exercise_all(
        seeds,
        bind,
        lambda method: [actor.call(method) for actor in actors],
        compile_graph=lambda output, **kw: CompiledDAG._on_cluster(_Cluster(), output, **kw),
    )
