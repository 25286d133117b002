"""Teardown, several graphs on one actor, and what a graph leaves as it was."""

import contextvars
import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import leaks, scripts
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually


@pytest.mark.usefixtures("long_stop_timeout")
def test_actors_keep_their_state_and_the_same_nodes_compile_again(ray, workers):
    with InputNode() as x:
        output = workers[0].record.bind(x)
    ids = set()
    for n in range(3):
        graph = output.experimental_compile()
        ids.add(graph.get_id())
        assert not graph.is_teardown and ray.get(graph.execute(n)) == n
        ray.get(workers[0].record.remote("beside"))
        graph.teardown()
        graph.teardown()
        assert graph.is_teardown and leaks.shared_bytes() == 0
        with pytest.raises(ray.exceptions.RayChannelError, match="torn down"):
            graph.execute(n)
    assert ray.get(workers[0].history.remote()) == [0, "beside", 1, "beside", 2, "beside"]
    assert len(ids) == 3


def test_teardown_gives_up_on_a_stuck_step(ray, workers, gate):
    a, b, *_ = workers
    next_graph = chain(a.record)  # now, as compiling is a call, and would wait for the step
    of_next_graph = leaks.shared_bytes()
    graph = chain(a.obey, a.record, b.record, teardown_timeout=0.2)
    finished = graph.execute("finished")
    stuck = graph.execute(gate)
    gate.wait_until_reached()
    eventually(finished.done)

    def fill():
        while True:
            graph.execute("queued")

    with ThreadPoolExecutor(5) as pool:
        waiters = [pool.submit(stuck.get), pool.submit(fill), pool.submit(graph.drain)]
        for teardown in [pool.submit(graph.teardown) for _ in range(2)]:
            teardown.result(MAX_WAIT)
        for waiter in waiters:
            with pytest.raises(ChannelClosedError, match="torn down"):
                waiter.result(MAX_WAIT)
    assert finished.get() == "finished"
    eventually(lambda: 0 < leaks.shared_bytes() <= of_next_graph)
    with next_graph:
        ref = next_graph.execute("next")
        assert not ref.done()  # steps never overlap, so it queues behind the stuck one
        gate.open()
        assert ref.get(MAX_WAIT) == "next"
    with pytest.raises(ChannelClosedError):
        stuck.get()
    assert ray.get([a.history.remote(), b.history.remote()]) == [["finished", "next"], ["finished"]]


def test_results_survive_a_teardown_that_gives_up_on_an_actor(workers, gate):
    """The stuck actor still maps the arena when its connection to the driver closes."""
    a, b, *_ = workers
    with InputNode() as inp:
        shared = a.echo.bind(inp[0])
        stuck = b.apply.bind(lambda _, gate: gate and gate.pass_through(), shared, inp[1])
        graph = MultiOutputNode([shared, stuck]).compile(teardown_timeout=0)
    held = graph.execute(np.ones(1 << 18), None)[0].get(MAX_WAIT)
    graph.execute(np.ones(1 << 18), gate)
    gate.wait_until_reached()
    graph.teardown()
    gate.open()
    with chain(b.echo) as after:
        after.execute(0)
    assert held.sum() == 1 << 18


def test_an_error_in_the_block_does_not_wait_for_submitted_work(workers, gate):
    with pytest.raises(KeyError), chain(workers[0].obey) as graph:
        graph.execute(gate)
        raise KeyError
    assert graph.is_teardown


def test_kill_actors(ray, spawn):
    actor = spawn()
    chain(actor.echo).teardown(kill_actors=True)
    with pytest.raises(ray.exceptions.RayActorError):
        while True:
            ray.get(actor.echo.remote(1))


def test_a_collected_graph_finishes_its_work_and_then_goes(workers, gate):
    ref = chain(workers[0].obey).execute(gate)
    gc.collect()  # returns, though the step is stuck
    gate.wait_until_reached()
    gate.open()
    assert ref.get(MAX_WAIT) == "passed"
    eventually(lambda: leaks.shared_bytes() == 0)


@pytest.mark.long
@pytest.mark.parametrize("end", ["teardown", "collection"])
def test_a_graph_keeps_its_actors_alive_for_as_long_as_it_runs(ray, end):
    gc.disable()  # no cycle may be what holds the handle
    try:
        graph = chain(ray.remote(Worker).remote().obey)
        ref = graph.execute(os.getpid)
        pid = ref.get(MAX_WAIT)
        assert graph.execute(1).get(MAX_WAIT) == 1
        if end == "teardown":
            graph.teardown()
        else:
            del graph
        eventually(lambda: pid not in leaks.family())
    finally:
        gc.enable()


@pytest.mark.long
def test_a_hundred_cycles_leave_nothing_in_the_driver_or_the_actors(ray, workers):
    def census(_):
        gc.collect()
        return leaks.our_kinds(), leaks.our_threads(), len(gc.get_objects())

    def after(cycles):
        for _ in range(cycles):
            with chain(workers[0].echo, workers[1].echo) as graph:
                assert len(graph.execute(bytes(200_000)).get(MAX_WAIT)) == 200_000

        def take():
            found = [census(None), *ray.get([a.__ray_call__.remote(census) for a in workers[:2]])]
            return found if not any(threads for _, threads, _ in found) else None

        return eventually(take)

    for (kinds, _, objects), (kinds_later, _, later) in zip(after(3), after(100), strict=True):
        assert kinds_later == kinds and later < objects + 100


def test_executions_keep_their_order_across_graphs(ray, workers, gate):
    """The first graph reaches the shared actor only by way of another, which is held up."""
    shared, upstream, *_ = workers
    with chain(upstream.obey, shared.record) as slow:
        slow.execute("alone").get(MAX_WAIT)
        slow.execute(gate)
        with chain(shared.record) as quick:
            for n in range(20):
                (slow if n % 3 else quick).execute(n)
            gate.open()
        slow.execute("alone again")
    assert ray.get(shared.history.remote()) == ["alone", "passed", *range(20), "alone again"]


def test_graphs_that_cross_two_actors_in_opposite_directions(ray, workers):
    a, b, *_ = workers

    def client(graph):
        refs = [graph.execute((id(graph), n)) for n in range(500)]
        return [ref.get(MAX_WAIT)[1] for ref in refs]

    with chain(a.record, b.record) as one, chain(b.record, a.record) as other:
        pool = ThreadPoolExecutor(2)
        assert list(pool.map(client, (one, other))) == [list(range(500))] * 2
        pool.shutdown()
    assert ray.get(a.history.remote()) == ray.get(b.history.remote())


def test_tearing_down_one_graph_releases_those_queued_behind_it(workers, gate):
    shared, upstream, *_ = workers
    blocked = chain(upstream.obey, shared.echo, teardown_timeout=0)
    with chain(shared.echo) as other:
        blocked.execute(gate)
        ref = other.execute("behind")
        blocked.teardown()
        assert ref.get(MAX_WAIT) == "behind"


class Driver:
    def start(self, first, second):
        import ray

        self.graph = chain(first.echo, (second or ray.get_runtime_context().current_actor).echo)

    def echo(self, value):
        return "own", value

    def ask(self, value):
        import ray

        return ray.get(self.graph.execute(value))

    def stop(self):
        self.graph.teardown()


def test_actors_are_drivers_too_and_may_share_actors(ray, spawn, workers):
    a, b, *_ = workers
    drivers = [spawn(Driver), spawn(Driver)]
    ray.get([drivers[0].start.remote(a, b), drivers[1].start.remote(a, None)])
    with chain(a.echo, drivers[0].ask) as outer:  # a step that drives a graph on the same actor
        asked = [driver.ask.remote(n) for n in range(3) for driver in drivers]
        assert ray.get(asked) == [0, ("own", 0), 1, ("own", 1), 2, ("own", 2)]
        assert outer.execute("nested").get(MAX_WAIT) == "nested"
    ray.get([driver.stop.remote() for driver in drivers])


def test_another_driver_process_shares_an_actor(ray, workers, tmp_path):
    actor = workers[0]
    program = """
        from tests.support.actors import chain
        with chain(ray.get_actor("worker-0").record) as graph:
            print(ray.get(graph.execute("theirs")))
    """
    with chain(actor.record) as graph:
        graph.execute("before").get(MAX_WAIT)
        assert "theirs" in scripts.run_forked(
            scripts.write(tmp_path, scripts.joining(ray), program)
        )
        graph.execute("after")
    assert ray.get(actor.history.remote()) == ["before", "theirs", "after"]


def test_what_the_constructor_set_for_its_thread_holds_in_steps(ray, spawn):
    class Configured:
        def __init__(self):
            import torch

            self.variable = contextvars.ContextVar("variable", default="unset")
            self.variable.set("set")
            torch.set_grad_enabled(False)
            torch.set_default_device("meta")
            torch.set_num_threads(3)

        def observe(self, _):
            import torch

            actor_id = ray.get_runtime_context().get_actor_id()
            modes = torch.is_grad_enabled(), torch.ones(1).device.type, torch.get_num_threads()
            return self.variable.get(), *modes, actor_id

        def thread(self, _):
            return threading.get_ident()

    actor = spawn(Configured)
    with InputNode() as x:
        output = MultiOutputNode([actor.observe.bind(x), actor.thread.bind(x)])
    with output.compile() as graph, chain(actor.thread) as other:
        observed, thread = ray.get(graph.execute(0))
        assert observed == ("set", False, "meta", 3, actor._actor_id.hex())
        assert ray.get(other.execute(0)) == thread


def test_no_serializer_is_installed_and_torch_is_not_imported(ray, spawn):
    def inspect(_):
        import sys

        return "torch" in sys.modules, set(map(repr, ray.cloudpickle.CloudPickler.dispatch))

    actor = spawn()
    before = ray.get(actor.__ray_call__.remote(inspect))
    with InputNode() as x, actor.echo.bind(x).with_tensor_transport().compile() as graph:
        assert graph.execute([1]).get(MAX_WAIT) == [1]
        assert ray.get(actor.__ray_call__.remote(inspect)) == before and not before[0]
        with pytest.raises(TypeError, match="compile there"):
            pickle.dumps(graph)
