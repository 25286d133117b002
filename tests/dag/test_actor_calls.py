"""A step is a call of its actor like any other: one thing at a time, with the same settings."""

import asyncio
import contextvars
import decimal
import os
import signal
import sqlite3
import threading
import time
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import CPUCommunicator
from tensorwire.channels.types import SharedMemoryType
from tensorwire.dag import InputNode, MultiOutputNode, allreduce
from tensorwire.dag.compat import calls
from tensorwire.dag.runtime.worker import transfers
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually

ADVICE = "steps_on_main_thread = True"
VARIABLE = contextvars.ContextVar("variable", default="unset")
LOCAL = threading.local()


def call(ray, actor, function, *args):
    return ray.get(actor.apply.remote(function, *args), timeout=MAX_WAIT)


def is_waiting_for_the_actor(graph, position=0):
    return graph.status().actors[position].state == "busy"


def wait_for_a_call():
    eventually(lambda: calls._actor.lock.is_wanted)


# One thing at a time


class Layers(Worker):
    def __init__(self):
        self.layers = [0] * 4

    def load(self, version):
        for index in range(4):
            self.layers[index] = version
            time.sleep(0.0002)

    def forward(self, _):
        return [time.sleep(0.0002) or layer for layer in self.layers]

    def weights(self, _):
        return [SlowToPickle(self.layers, index) for index in range(4)]

    def drive(self, actor, versions):
        with chain(actor.load) as graph:
            list(graph.map(versions))


class SlowToPickle:
    def __init__(self, layers, index):
        self.layers, self.index = layers, index

    def __reduce__(self):
        time.sleep(0.0002)
        return int, (self.layers[self.index],)


def test_calls_steps_and_other_drivers_never_overlap_even_while_results_are_pickled(ray, spawn):
    model, other = spawn(Layers), spawn(Layers)
    with chain(model.forward) as forward, chain(model.weights) as weights:
        with chain(model.load) as load:
            ray.get(other.forward.remote(0))
            theirs, seen = other.drive.remote(model, range(1000, 1100)), []
            while len(seen) < 60 or not ray.wait([theirs], timeout=0)[0]:
                pending = [model.weights.remote(0), model.load.remote(len(seen))]
                steps = [forward.execute(0), load.execute(-len(seen)), weights.execute(0)]
                seen += [ray.get(pending)[0], *ray.get(steps)[::2]]
        ray.get(theirs)
    assert [layers for layers in seen if len(set(layers)) > 1] == []


def test_neither_calls_nor_steps_starve(ray, workers, gate):
    actor = workers[0]
    with chain(actor.record) as graph:
        pending = [actor.obey.remote(gate), *(actor.record.remote("call") for _ in range(20))]
        gate.wait_until_reached()
        ref = graph.execute("step")
        eventually(lambda: is_waiting_for_the_actor(graph))
        gate.open()
        ray.get(pending), ref.get(MAX_WAIT)
    assert ray.get(actor.history.remote()).index("step") == 0

    with chain(actor.obey) as first, chain(actor.record) as later:
        ray.get(actor.__ray_call__.remote(lambda instance: instance.log.clear()))
        first.execute(wait_for_a_call)
        refs = [later.execute("step") for _ in range(20)]
        eventually(lambda: first.status().actors[0].state == "running")
        ray.get(actor.record.remote("call")), ray.get(refs)
    assert ray.get(actor.history.remote()).index("call") == 0


@pytest.mark.parametrize("awaited", ["an input", "room", "a collective"])
def test_an_actor_answers_calls_while_its_execution_waits_for(ray, workers, gate, awaited):
    """As it must when the step that it waits for is calling it."""
    a, b, *_ = workers

    def call_a(value):
        gate.pass_through()
        return ray.get(a.echo.remote(value))

    with InputNode() as x:
        if awaited == "an input":
            output = a.echo.bind(b.apply.bind(call_a, a.echo.bind(x)))
        elif awaited == "room":
            narrow = a.echo.bind(x).with_type_hint(SharedMemoryType(num_shm_buffers=1))
            output = b.apply.bind(call_a, narrow)
        else:
            output = allreduce.bind([a.echo.bind(x), b.apply.bind(call_a, x)])[0]
    with output.compile(also=[]) as graph:
        refs = [graph.execute(np.full(2, n)) for n in range(4)]
        gate.wait_until_reached()
        words = {"an input": "waits for W", "room": "waits for room", "a collective": "is in"}
        eventually(lambda: words[awaited] in graph.status().actors[0].activity)
        gate.open()
        factor = 2 if awaited == "a collective" else 1
        assert [ref.get(MAX_WAIT)[0] for ref in refs] == [factor * n for n in range(4)]


@pytest.mark.parametrize("size", [2, 100_000])
def test_a_collective_that_makes_way_for_a_call_keeps_its_input(ray, workers, gate, size):
    a, b, *_ = workers
    ray.get(a.record.remote([1.0] * size))
    ray.get(a.__ray_call__.remote(lambda own: own.log.append(np.array(own.log.pop()))))
    with InputNode() as x:
        own = a.apply.bind(lambda log, _: log[0], a.history.bind(), x)
        late = b.apply.bind(lambda gate: gate.pass_through() or np.ones(size), x)
        output = MultiOutputNode(allreduce.bind([own, late]))
    with output.compile() as graph:
        refs = graph.execute(gate)
        eventually(lambda: "is in" in graph.status().actors[0].activity)
        ray.get(a.__ray_call__.remote(lambda own: own.log[0].fill(100)), timeout=MAX_WAIT)
        gate.open()
        assert [set(total) for total in ray.get(refs)] == [{2}, {2}]


class Weights(Worker):
    def __init__(self):
        import torch

        self.weights = torch.ones(2)

    def until_a_call_waits(self, gate):
        gate.pass_through()
        wait_for_a_call()
        return self.weights

    def overwrite(self):
        self.weights.fill_(100)


@pytest.mark.parametrize("user", ["a collective", "two sends", "a send after a receive"])
def test_a_call_does_not_come_between_a_step_and(ray, spawn, workers, gate, user):
    import torch

    a, (b, c, *_) = spawn(Weights), workers
    with InputNode() as x:
        late = b.apply.bind(lambda _: torch.ones(2), x) if user != "two sends" else None
        own = a.until_a_call_waits.bind(x)
        if user == "a collective":
            outputs, expected = allreduce.bind([own, late]), [[2, 2]] * 2
        elif user == "two sends":
            own = own.with_tensor_transport(CPUCommunicator(3, [a, b, c]))
            outputs, expected = [b.echo.bind(own), c.echo.bind(own)], [[1, 1]] * 2
        else:
            communicator = CPUCommunicator(2, [a, b])
            late, own = (one.with_tensor_transport(communicator) for one in (late, own))
            outputs, expected = [a.echo.bind(late), b.echo.bind(own)], [[1, 1]] * 2
    with MultiOutputNode(outputs).compile() as graph:
        refs = graph.execute(gate)
        gate.wait_until_reached()
        overwritten = a.overwrite.remote()
        gate.open()
        assert [one.tolist() for one in ray.get(refs, timeout=MAX_WAIT)] == expected
        ray.get(overwritten)


class AwaitsItsReceiver(CPUCommunicator):
    """Its `send` returns only once the actor has answered a call, as a peer may need it to."""

    def send(self, tensor, peer_rank):
        import ray

        actor = ray.get_runtime_context().current_actor
        ray.get(actor.__ray_call__.remote(lambda own: own.log[0].fill_(100)))
        super().send(tensor, peer_rank)


@pytest.mark.parametrize("drivers", [1, 2])
def test_a_transfer_that_may_wait_sends_a_copy_and_frees_the_actor(ray, spawn, workers, drivers):
    import torch

    a, (b, c, *_) = spawn(), workers
    if drivers == 2:  # which is reason enough on a GPU too
        call(ray, a, lambda: setattr(transfers, "_is_on_host", lambda _: False))
    ray.get(a.record.remote(torch.ones(2)))
    theirs = a if drivers == 2 else b
    ray.get(c.__ray_call__.remote(lambda own: own.log.append(chain(theirs.echo))))
    with InputNode() as x:
        own = a.apply.bind(lambda log, _: log[0], a.history.bind(), x)
        output = b.apply.bind(torch.sum, own.with_tensor_transport(AwaitsItsReceiver(2, [a, b])))
    try:
        with output.compile(teardown_timeout=0) as graph:
            assert graph.execute(0).get(MAX_WAIT) == 2
    finally:
        ray.get(c.__ray_call__.remote(lambda own: own.log.pop().teardown()))


def test_an_actor_with_a_max_concurrency_overlaps_calls_and_steps(ray, spawn, gate):
    actor = spawn(max_concurrency=2)
    with chain(actor.obey) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        assert call(ray, actor, str, 1) == "1"
        gate.open()
        assert ref.get(MAX_WAIT) == "passed"


def test_a_report_names_the_call_that_holds_up_a_step(ray, workers, gate):
    actor = workers[0]
    with chain(actor.echo) as graph:
        held = actor.obey.remote(gate)
        gate.wait_until_reached()
        ref = graph.execute(1)
        eventually(lambda: is_waiting_for_the_actor(graph))
        (culprit,) = graph.status().culprits
        assert culprit.activity == "is running the call Worker.obey"
        assert "in pass_through" in culprit.stack
        time.sleep(0.2)
        gate.open()
        ray.get(held), ref.get(MAX_WAIT)
        assert graph.stats().steps[0].seconds < graph.stats().seconds - 0.19


def test_a_report_names_another_drivers_step(ray, workers, gate):
    actor, driver, *_ = workers

    def drive():
        with chain(actor.obey) as graph:
            return graph.execute(gate).get()

    with chain(actor.echo) as graph:
        theirs = driver.obey.remote(drive)
        gate.wait_until_reached()
        graph.execute(1)
        eventually(lambda: is_waiting_for_the_actor(graph))
        (culprit,) = graph.status().culprits
        assert culprit.activity == "is running Worker.obey in another driver's graph"
        assert "in pass_through" in culprit.stack
        gate.open()
        assert ray.get(theirs) == "passed"


@pytest.mark.usefixtures("long_stop_timeout")
def test_teardown_does_not_wait_for_a_call_and_the_step_behind_it_never_runs(ray, workers, gate):
    actor = workers[0]
    graph = chain(actor.record, teardown_timeout=0)
    held = actor.obey.remote(gate)
    gate.wait_until_reached()
    graph.execute("never")
    eventually(lambda: is_waiting_for_the_actor(graph))
    graph.teardown()
    gate.open()
    assert ray.get(held) == "passed" and ray.get(actor.history.remote()) == []


# An actor that drives a graph which includes it


def by_polling(graph, value):
    ref = graph.execute(value)
    while not ref.done():
        pass
    return ref.get()


def by_awaiting(graph, value):
    async def ask():
        refs = [await graph.execute_async(value) for _ in range(100)]
        return await refs[-1]

    return asyncio.run(ask())


def by_overfilling(graph, value):
    return [graph.execute(value) for _ in range(200)][-1].get()


def by_draining(graph, value):
    with graph.paused():
        pass
    ref = graph.execute(value)
    graph.teardown()
    return ref.get(0)


@pytest.mark.parametrize("ask", [by_polling, by_awaiting, by_overfilling, by_draining])
def test_an_actor_can_wait_for_a_graph_that_includes_it(ray, workers, ask):
    a, b, *_ = workers

    def drive():
        with chain(a.echo, b.echo, a.echo) as graph:
            return ask(graph, 7)

    assert call(ray, a, drive) == 7


def test_only_its_own_graph_runs_during_its_call_and_only_while_that_waits(ray, workers, new_gate):
    (a, b, *_), before, during = workers, new_gate(), new_gate()

    def drive(instance):
        with chain(a.record, b.obey) as own:
            before.pass_through()
            ref = own.execute(during)
            eventually(lambda: is_waiting_for_the_actor(own))
            instance.log.append("call")
            ref.get()
            instance.log[1] = "own step"

    with chain(a.record) as graph:
        driving = a.__ray_call__.remote(drive)
        before.wait_until_reached()
        ref = graph.execute("other step")
        eventually(lambda: is_waiting_for_the_actor(graph))
        before.open()
        during.wait_until_reached()
        assert is_waiting_for_the_actor(graph)
        during.open()
        ray.get(driving), ref.get(MAX_WAIT)
    assert ray.get(a.history.remote()) == ["call", "own step", "other step"]


def test_a_step_that_would_wait_for_itself_raises(ray, workers):
    def drive(instance):
        with InputNode() as x:
            step = actor.apply.bind(lambda log, _: log[0].execute(0).get(), actor.history.bind(), x)
        with step.compile() as graph, pytest.raises(RuntimeError, match="wait for that step"):
            instance.log.append(graph)
            graph.execute(0).get()
        return instance.log.pop().is_teardown

    actor = workers[0]
    assert ray.get(actor.__ray_call__.remote(drive), timeout=MAX_WAIT)


class OnMainThread(Worker):
    steps_on_main_thread = True


class Async(Worker):
    async def execute_own(self, _):
        return await (await self.graph.execute_async(0))

    async def drive(self, actor):
        with chain(actor.execute_own, teardown_timeout=0) as self.graph:
            return await self.execute_own(0)


def test_a_step_on_an_event_loop_that_would_wait_for_itself_raises(ray, spawn):
    actor = spawn(Async)
    with pytest.raises(RuntimeError, match="wait for that step"):
        ray.get(actor.drive.remote(actor), timeout=MAX_WAIT)


def test_a_step_on_the_main_thread_can_wait_for_any_graph_but_its_actors(ray, spawn, workers):
    def execute(graphs, name):
        return graphs[0][name].execute(lambda: time.sleep(0.01) or name).get()

    def compile_both(instance):
        instance.log.append({"own": executing(), "other": chain(other.obey)})

    def executing():
        with InputNode() as x:
            step = actor.apply.bind(execute, actor.history.bind(), x)
        return step.compile()

    def through_own(name):
        call = actor.__ray_call__.remote(lambda own: own.log[0]["own"].execute(name).get())
        return ray.get(call, timeout=MAX_WAIT)

    actor, other = spawn(OnMainThread), workers[0]
    ray.get(actor.__ray_call__.remote(compile_both))
    with executing() as graph:
        for ask in (through_own, lambda name: graph.execute(name).get(MAX_WAIT)):
            assert ask("other") == "other"
            with pytest.raises(RuntimeError, match="wait for that step"):
                ask("own")
    ray.get(actor.__ray_call__.remote(lambda own: own.log[0]["other"].teardown()))


# Settings of the actor's thread


class Configurable(Worker):
    def __init__(self):
        self.local, self.undo = threading.local(), None

    def run(self, function):
        return function(self)


def observe(actor):
    import torch

    weight = vars(actor).setdefault("weight", torch.ones(1, 1, requires_grad=True))
    return {
        "variable": VARIABLE.get(),
        "locals": (dict(vars(actor.local)), dict(vars(LOCAL))),
        "decimal": str(decimal.Decimal(1) / 3),
        "numpy": np.geterr()["divide"],
        "cpus": os.sched_getaffinity(0),
        "loop": id(asyncio.get_event_loop()),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "product": (weight @ weight).dtype,
        "cache": torch.is_autocast_cache_enabled(),
        "device": torch.ones(1).device.type,
        "threads": torch.get_num_threads(),
        "denormal": torch.tensor(1e-39, device="cpu").mul(1).item() > 0,
    }


def set_the_variable(_):
    VARIABLE.set("by a step")


def settings():
    """Each gives what undoes it."""
    import torch

    def entered(manager):
        manager.__enter__()
        return partial(manager.__exit__, None, None, None)

    def swapped(setter, old, new):
        setter(new)
        return partial(setter, old)

    def local(holder):
        holder.mode = "set"
        return partial(delattr, holder, "mode")

    cpus = os.sched_getaffinity(0)
    return [
        lambda _: partial(VARIABLE.reset, VARIABLE.set("set")),
        lambda actor: local(actor.local),
        lambda _: local(LOCAL),
        lambda _: entered(decimal.localcontext(decimal.Context(prec=3))),
        lambda _: entered(np.errstate(divide="raise")),
        lambda _: swapped(partial(os.sched_setaffinity, 0), cpus, {min(cpus)}),
        lambda _: swapped(
            asyncio.set_event_loop, asyncio.get_event_loop(), asyncio.new_event_loop()
        ),
        lambda _: entered(torch.no_grad()),
        lambda _: entered(torch.inference_mode()),
        lambda _: entered(torch.autocast("cpu", torch.bfloat16, cache_enabled=False)),
        lambda _: swapped(torch.set_default_device, None, "meta"),
        lambda _: swapped(torch.set_num_threads, torch.get_num_threads(), 3),
        lambda _: swapped(torch.set_flush_denormal, False, True),
    ]


def test_steps_follow_what_calls_set_for_their_thread(ray, spawn):
    def change(position, actor):
        actor.undo = settings()[position](actor)

    def both():
        called = ray.get(actor.run.remote(observe))
        assert graph.execute(observe).get(MAX_WAIT) == called
        return called

    actor = spawn(Configurable)
    ray.get(actor.run.remote(lambda _: asyncio.set_event_loop(asyncio.new_event_loop())))
    with chain(actor.run) as graph:
        default = both()
        for position in range(len(settings())):
            ray.get(actor.run.remote(partial(change, position)))
            assert both() != default or len(default["cpus"]) == 1, position
            ray.get(actor.run.remote(lambda actor: actor.undo() and None))
            assert both() == default, position
        graph.execute(set_the_variable).get(MAX_WAIT)
        ray.get(actor.run.remote(observe))
        assert graph.execute(observe).get(MAX_WAIT)["variable"] == "by a step"


def test_steps_follow_changes_before_the_first_and_out_of_inference_mode(ray, spawn):
    def before_compiling(actor):
        import torch

        asyncio.set_event_loop(asyncio.new_event_loop())
        torch.set_flush_denormal(True)

    def before_the_first_step(actor):
        import torch

        torch.set_flush_denormal(False)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_autocast_enabled("cpu", True)
        actor.undo = torch.inference_mode()
        actor.undo.__enter__()

    actor = spawn(Configurable)
    ray.get(actor.run.remote(before_compiling))
    with chain(actor.run) as graph:
        for change in (before_the_first_step, lambda actor: actor.undo.__exit__(None, None, None)):
            ray.get(actor.run.remote(change))
            ray.get(actor.run.remote(lambda actor: vars(actor).pop("weight", None) is None))
            assert graph.execute(observe).get(MAX_WAIT) == ray.get(actor.run.remote(observe))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_under_autocast_a_step_sees_new_weights(ray, spawn, concurrency):
    def act(weight, actor):
        import torch

        layer = vars(actor).setdefault("layer", torch.nn.Linear(1, 1, bias=False))
        with torch.no_grad():
            layer.weight.fill_(weight)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=torch.is_autocast_cache_enabled()):
            return layer(torch.ones(1, 1)).item()

    def turn_off_the_cache(_):
        import torch

        torch.autocast("cpu", torch.bfloat16, cache_enabled=False).__enter__()

    def switch_on(_):
        import torch

        torch.set_autocast_enabled("cpu", True)

    actor = spawn(Configurable, max_concurrency=concurrency)
    for prepare in (switch_on, turn_off_the_cache):
        ray.get([actor.run.remote(prepare) for _ in range(4)])
        with chain(actor.run) as graph:
            assert list(graph.map(partial(act, weight) for weight in (1, 2, 3))) == [1, 2, 3]


# The main thread


class Grader(Worker):
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        signal.signal(signal.SIGVTALRM, self.time_out)

    def time_out(self, *_):
        raise TimeoutError

    def with_alarm(self, _):
        try:
            signal.signal(signal.SIGALRM, self.time_out)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            time.sleep(MAX_WAIT)
        except Exception as error:
            return type(error) is TimeoutError

    def with_earlier_handler(self, _):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while True:
                pass
        except Exception as error:
            return type(error) is TimeoutError

    def with_database(self, _):
        try:
            return self.database.execute("select 1").fetchone() == (1,)
        except Exception:
            return False

    def with_other_signal(self, _):
        return signal.signal(signal.SIGUSR1, signal.SIG_IGN) is not None


class MainThreadGrader(Grader):
    steps_on_main_thread = True


NEEDS = "with_alarm", "with_earlier_handler", "with_database", "with_other_signal"


def test_a_step_that_needs_the_main_thread_fails_with_advice_even_if_it_swallows_that(ray, spawn):
    def optional_handler():
        with pytest.raises(ValueError, match="main thread"):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return sqlite3.connect(":memory:").execute("select 1").fetchone()

    actor = spawn(Grader)
    for method in (getattr(actor, name) for name in NEEDS):
        with chain(method) as graph:
            with pytest.raises((ValueError, sqlite3.ProgrammingError), match=ADVICE):
                graph.execute(0).get(MAX_WAIT)
            assert ray.get(method.remote(0)) is True
    with chain(actor.obey) as graph:
        assert graph.execute(optional_handler).get(MAX_WAIT) == (1,)


def query_on_this_thread():
    if not hasattr(LOCAL, "database"):
        LOCAL.database = sqlite3.connect(":memory:")
    return LOCAL.database.execute("select 1").fetchone()


def test_a_connection_for_each_thread_is_not_shared(ray, spawn):
    actor = spawn(Configurable)
    assert call(ray, actor, query_on_this_thread) == (1,)
    with chain(actor.obey) as graph:
        assert graph.execute(query_on_this_thread).get(MAX_WAIT) == (1,)


def test_an_actor_can_run_its_steps_on_the_main_thread(ray, spawn, gate):
    actor = spawn(MainThreadGrader)
    for name in NEEDS:
        with chain(getattr(actor, name)) as graph:
            pending = [actor.echo.remote(n) for n in range(5)]
            assert list(graph.map(range(5))) == [True] * 5 and ray.get(pending) == [*range(5)]
    with chain(actor.obey) as graph:
        with pytest.raises(KeyError):
            graph.execute(KeyError()).get(MAX_WAIT)
        graph.execute(gate)
        gate.wait_until_reached()
        assert "in pass_through" in graph.status().culprits[0].stack
        gate.open()

    def drive():
        with chain(actor.with_database) as own:
            return own.execute(0).get()

    assert call(ray, actor, drive) is True


def test_a_concurrent_actor_has_no_main_thread_to_offer(spawn):
    with pytest.raises(ValueError, match="steps_on_main_thread, but it is async or"):
        chain(spawn(MainThreadGrader, max_concurrency=2).echo)


def test_no_step_runs_after_a_call_has_ended_the_actor(ray, spawn, gate, tmp_path):
    def leave():
        gate.pass_through()
        ray.actor.exit_actor()

    actor = spawn()
    with chain(actor.obey, teardown_timeout=0) as graph:
        actor.obey.remote(leave)
        gate.wait_until_reached()
        ref = graph.execute((tmp_path / "ran").touch)
        eventually(lambda: is_waiting_for_the_actor(graph))
        gate.open()
        with pytest.raises(ray.exceptions.ActorDiedError):
            ref.get(MAX_WAIT)
    assert not (tmp_path / "ran").exists()


class Grouped(Worker):
    def stream(self, gate):
        yield self.record("first")
        gate.pass_through()
        yield self.record("last")


def test_steps_wait_for_a_whole_stream_but_not_for_other_concurrency_groups(ray, new_gate):
    actor = ray.remote(num_cpus=0, concurrency_groups={"io": 1})(Grouped).remote()
    beside, streaming = new_gate(), new_gate()
    try:
        with chain(actor.record) as graph:
            held = actor.obey.options(concurrency_group="io").remote(beside)
            beside.wait_until_reached()
            stream = actor.stream.remote(streaming)
            streaming.wait_until_reached()
            ref = graph.execute("step")
            eventually(lambda: is_waiting_for_the_actor(graph))
            streaming.open()
            ray.get(list(stream)), ref.get(MAX_WAIT)
            assert ray.get(actor.history.remote()) == ["first", "last", "step"]
            beside.open()
            ray.get(held)
    finally:
        ray.kill(actor)


@pytest.mark.parametrize("how", ["SIGTERM", "exit_actor"])
def test_an_actor_can_end_while_a_call_waits_for_a_step(ray, spawn, gate, how):
    actor = spawn()
    pid = ray.get(actor.pid.remote())

    with chain(actor.obey, teardown_timeout=0) as graph:
        graph.execute(lambda: wait_for_a_call() or gate.pass_through())
        eventually(lambda: graph.status().actors[0].state == "running")
        actor.obey.remote(ray.actor.exit_actor if how == "exit_actor" else None)
        gate.wait_until_reached()
        os.kill(pid, signal.SIGTERM) if how == "SIGTERM" else gate.open()
        eventually(lambda: graph.is_teardown)
        with pytest.raises(ray.exceptions.ActorDiedError):
            graph.execute(0)
