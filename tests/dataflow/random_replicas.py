"""Random programs whose steps run on replicas, while those join, leave and die."""

import itertools
import os
import pickle
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorwire.dag import CompileError
from tests.support.leaks import eventually

from . import random_checks as checks
from .programs import Binder, Node, Pool
from .random_batches import AsyncBatches, Batches
from .random_steps import AsyncSteps, Call, Steps


class Member(Batches, Steps):
    """It logs to a file, which outlasts it, and logs each call's start too."""

    call, keep, call_batched, keep_batched = Steps.call, Steps.keep, Batches.call, Batches.keep

    def __init__(self, journal):
        super().__init__()
        self._journal = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def pid(self):
        return os.getpid()

    @contextmanager
    def logged(self, name, execution, key):
        start = time.monotonic_ns()
        self.unfinished.append((name, execution))
        os.write(self._journal, pickle.dumps(Call(name, execution, key, start, start)))
        try:
            yield
        finally:
            call = Call(name, execution, key, start, time.monotonic_ns())
            os.write(self._journal, pickle.dumps(call))
            self.unfinished.remove((name, execution))


class AsyncMember(Member, AsyncSteps):
    call_async_batched = AsyncBatches.call_async


def take_calls(journal):
    calls = {}
    with open(journal, "r+b") as file, suppress(EOFError):
        try:
            while call := pickle.load(file):
                calls[call[:4]] = call
        finally:
            file.truncate(0)
    return list(calls.values())


def _may_be_key(key, step):
    """Whether the step can use it, and cannot then wait for the end of its own stream."""
    scope = step.outer if step.kind in ("generate", "relay") else step.scope
    streams = [*filter(None, [scope]), *(stream.scope for stream in step.iterated)]
    is_early = key.scope is None and all(key.number < min(one.origins) for one in streams)
    is_visible = key.number < step.number and step.guards[: len(key.guards)] == key.guards
    return is_visible and (is_early or key in step.args)


def replicate(program, rng, is_async):
    """Moves most steps to replicas, batches some, and gives the executions priorities."""
    program.priorities = rng.choice([(0,), (-1, 0, 0, 5)])
    odds, batch_odds = rng.choice([0.4, 0.7, 1]), rng.choice([0, 0.5])
    numbers, pools = itertools.count(), defaultdict(list)
    keys = [n for n in program.nodes if n.kind == "input" or (n.traits and n.traits.form == "int")]
    for step in program.steps:
        if any(step in steps for steps in program.in_lockstep):
            continue
        if step.kind in ("call", "keep") and rng.random() < batch_odds:
            step.method += "_batched"
        if rng.random() >= odds:
            continue
        own = pools[is_async[step.actor]]
        usable = [pool for pool in own if pool.key is None or _may_be_key(pool.key, step)]
        if not usable or rng.random() < 0.3:
            key = rng.choice([key for key in keys if _may_be_key(key, step)])
            own.append(Pool(next(numbers), is_async[step.actor], rng.choice([None, None, key])))
            usable = own[-1:]
        step.pool = rng.choice(usable)
    return program


class Fleet:
    """The actors. A program's plain steps use the first few, and any can be a replica."""

    #: What an execution fails with when its replica dies.
    death: type

    def __init__(self, folder, is_async, spares):
        self.is_async = (*is_async, *spares)
        self.journals = [Path(folder) / f"calls-{n}" for n in range(len(self.is_async))]
        self.actors = list(map(self.start, self.is_async, self.journals))
        self._first_spare = len(is_async)

    @property
    def spares(self):
        return self.actors[self._first_spare :]

    def start(self, is_async, journal):
        raise NotImplementedError

    def ask(self, actor, method):
        raise NotImplementedError

    def bind(self, actor, method, returns, args, kwargs):
        raise NotImplementedError

    def compile(self, output, **options):
        raise NotImplementedError

    def restart(self, actor):
        raise NotImplementedError

    def choose(self, rng, pool, with_spare=False):
        pairs = zip(self.actors, self.is_async, strict=True)
        fitting = [actor for actor, is_async in pairs if is_async == pool.is_async]
        chosen = rng.sample(fitting, rng.randint(1, min(3, len(fitting))))
        return list(dict.fromkeys(chosen + fitting[-1:] * with_spare))


class Replicated:
    """One program's graph. That is None if a stated rule refuses it."""

    def __init__(self, fleet, program, rng):
        self.fleet, self.program, self.rng = fleet, program, rng
        self.members = {pool: fleet.choose(rng, pool) for pool in program.pools}
        self.runs, self.is_steady, self._numbers = [], True, itertools.count(1)
        bound = Binder(program, fleet.bind, self.members)
        self._replicas, self.graph = bound.replicas, None
        try:
            self.graph = fleet.compile(bound.output, **bound.options)
        except CompileError as error:
            may_pause = checks.may_deadlock(program, error)
            if not may_pause and "use a single value as the key" not in str(error):
                raise AssertionError(f"{error}\n{program}") from error

    def set_replicas(self, pool=None, actors=None):
        pool = pool or self.rng.choice(self.program.pools)
        self.members[pool], self.is_steady = actors or self.fleet.choose(self.rng, pool), False
        self.graph.set_replicas(self._replicas[pool], self.members[pool], checks.PATIENCE)

    def victim(self):
        """A replica that has no plain step. It is made one, if there is none."""
        pool = self.rng.choice(self.program.pools)
        if set(self.members[pool]).isdisjoint(self.fleet.spares):
            self.set_replicas(pool, self.fleet.choose(self.rng, pool, with_spare=True))
        return next(actor for actor in self.members[pool] if actor in self.fleet.spares)

    def _pids(self):
        members = [*self.graph._session.roster.members.values()]
        return [member.placement.pid for member in members if not member.is_leaving]

    def _restart(self, victim):
        """Returns its new pid, once the graph has noticed."""
        old, self.is_steady = self.fleet.ask(victim, "pid"), False
        self.fleet.restart(victim)
        new = eventually(lambda: (pid := self.fleet.ask(victim, "pid")) != old and pid)
        eventually(lambda: old not in self._pids(), checks.PATIENCE)
        return new

    def _settle(self):
        """Afterwards every chooser knows the members."""
        for pool, actors in self.members.items():
            self.set_replicas(pool, actors)

    def restart(self, victim):
        """It must rejoin by itself."""
        places = self._pids().count(self.fleet.ask(victim, "pid"))
        new = self._restart(victim)
        eventually(lambda: self._pids().count(new) == places, checks.PATIENCE)
        self._settle()

    def restart_during_a_change(self):
        """The victim is joining, or others are connecting to it. The change may fail."""
        pool = self.rng.choice(self.program.pools)
        victim = self.rng.choice(self.fleet.spares)
        actors = self.fleet.choose(self.rng, pool, with_spare=True)
        with ThreadPoolExecutor(1) as thread:
            change = thread.submit(self.set_replicas, pool, actors)
            time.sleep(self.rng.uniform(0, 0.05))
            self._restart(victim)
            assert not isinstance(change.exception(), TimeoutError)
        self._settle()

    def replace(self, dead):
        """With a new actor, in the fleet and in each pool."""
        fleet, index = self.fleet, self.fleet.actors.index(dead)
        new = fleet.actors[index] = fleet.start(fleet.is_async[index], fleet.journals[index])
        for pool, actors in self.members.items():
            self.set_replicas(pool, [new if actor is dead else actor for actor in actors])

    def run(self, count, meanwhile=lambda: None, or_fails_with=()):
        """The fault finds executions that are starting, running, paused and finished."""
        numbers = itertools.islice(self._numbers, count)
        runs = [checks.Run(self.program, self.graph, n, or_fails_with) for n in numbers]
        self.runs += runs
        if self.rng.random() < 0.3:
            time.sleep(self.rng.uniform(0, 0.01))
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self._read, runs, self.rng.random() < 0.5)
            time.sleep(self.rng.choice([0, 0, 0.002]))
            meanwhile()
            reading.result()
        if not self.graph.is_teardown:
            self.graph.drain(checks.PATIENCE)

    def _read(self, runs, last_first):
        """An execution that nobody reads holds up no other, unless it has a place in a loop."""
        if last_first and not any(node.options.get("max_active") for node in self.program.nodes):
            for run in reversed(runs):
                checks.check_results([run])
        else:
            checks.check_results(runs)

    def check(self, logs):
        checks.check_logs(self.program, self.runs, logs)
        if self.is_steady:
            self._check_keys(logs)
        return Counter(
            checked=sum(run.checked for run in self.runs),
            struck=sum(run.is_struck for run in self.runs),
        )

    def _check_keys(self, logs):
        """The calls of one execution go to one replica, if their key is a single value."""
        pools = {step.traits.name: step.pool for step in self.program.steps}
        homes = defaultdict(set)
        for actor, log in enumerate(logs):
            for call in log:
                pool = pools.get(call.name)
                if pool and isinstance(pool.key, Node) and pool.key.scope is None:
                    homes[pool, call.execution].add(actor)
        assert all(len(actors) == 1 for actors in homes.values()), f"{homes}\n{self.program}"


def finish(fleet, graphs):
    """Nothing is left running, and the logs are right. Returns what was checked."""

    def unfinished():
        return [fleet.ask(actor, "get_unfinished") for actor in fleet.actors]

    checks.wait_until_finished(unfinished, [one.program for one in graphs])
    logs = list(map(take_calls, fleet.journals))
    return sum((one.check(logs) for one in graphs), Counter())
