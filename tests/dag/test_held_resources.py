"""A compile whose actors cannot start, since an older graph holds their resources."""

import asyncio
import gc
import json
import pickle
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tensorwire.dag import InputNode, Replicas, ResourcesHeldError
from tensorwire.dag.compat import cluster, holders, resources
from tensorwire.dag.runtime.driver import notebooks
from tensorwire.dag.runtime.driver.shortages import Claim, scarce_resources
from tests.support import scripts
from tests.support.actors import MAX_WAIT, Worker
from tests.support.leaks import eventually

#: The tests' cluster has two widgets.
BOTH = {"resources": {"widget": 2}, "scheduling_strategy": "DEFAULT"}
ONE = {**BOTH, "resources": {"widget": 1}}


@pytest.fixture(autouse=True)
def prompt_looks(monkeypatch):
    monkeypatch.setattr(holders, "FIRST_LOOK_SECONDS", 0.05)


@pytest.fixture
def looks(monkeypatch):
    """Gains an item whenever a compile that waits has looked for a shortage."""
    looks, shortage = [], holders.HolderWatch._shortage

    def look(*arguments):
        looks.append(found := shortage(*arguments))
        return found

    monkeypatch.setattr(holders.HolderWatch, "_shortage", look)
    return looks


def through(*actors):
    with InputNode() as value:
        for actor in actors:
            value = actor.echo.bind(value)
    return value


def test_the_error_names_the_old_graph_and_its_advice_works(ray, spawn, workers, monkeypatch):
    old, line = through(spawn(**BOTH)).compile(name="first"), sys._getframe().f_lineno
    monkeypatch.setattr(sys.modules["__main__"], "pipeline", old, raising=False)
    output = through(spawn(**ONE))
    with through(workers[0]).compile(name="innocent"), pytest.raises(ResourcesHeldError) as raised:
        output.compile()
    assert str(raised.value) == (
        "compile would wait forever: the new actors (1 Worker) need 1 widget, but the graph "
        f"'first', compiled at {__file__}:{line}, holds 2 widget. "
        "Run `pipeline.teardown(kill_actors=True)`, and then compile again"
    )
    assert raised.value.graphs == [old] and old.execute(1).get() == 1
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args
    old.teardown(kill_actors=True)
    with output.compile() as new:
        assert new.execute(2).get() == 2


def test_replicas_count_and_a_shared_actor_is_not_to_be_killed(ray, spawn, workers):
    with through(workers[0], Replicas([spawn(**BOTH)])).compile(name="old"):
        advice = r"Run `teardown\(\)` on 'old', which is in this error's `graphs`"
        with pytest.raises(ResourcesHeldError, match=advice):
            through(workers[0], Replicas([spawn(**ONE)])).compile()


@pytest.mark.long
def test_the_bundles_of_a_placement_group_count(ray, spawn):
    group = ray.util.placement_group([{"CPU": 1}])
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)
    inside = {"num_cpus": 1, "scheduling_strategy": strategy}
    try:
        with (
            through(spawn(**inside)).compile(),
            pytest.raises(ResourcesHeldError, match=r"need 1 CPU, but .* holds 1 CPU\. "),
        ):
            through(spawn(**inside)).compile()
    finally:
        ray.util.remove_placement_group(group)


def test_an_actor_that_starts_slowly_is_no_alarm(ray, spawn, gate, looks, caplog, monkeypatch):
    class Slow(Worker):
        def __init__(self):
            gate.pass_through()
            super().__init__()

    monkeypatch.setattr(cluster, "FIRST_WARNING_SECONDS", 0.1)
    with through(spawn(**ONE)).compile(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (eventually(lambda: looks and caplog.text), gate.open()))
        through(spawn(Slow, **ONE)).compile().teardown()
    assert set(looks) == {None} and "which is still starting" in caplog.text


def test_with_an_autoscaler_it_waits_and_the_warning_names_the_holders(
    ray, spawn, caplog, monkeypatch
):
    monkeypatch.setattr(resources, "may_grow", lambda: True)
    monkeypatch.setattr(cluster, "FIRST_WARNING_SECONDS", 0.2)
    ray.get((idle := spawn(**ONE)).echo.remote(0))
    with through(spawn(**ONE)).compile(name="old"), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (eventually(lambda: "holds" in caplog.text), ray.kill(idle)))
        through(spawn(**ONE)).compile().teardown()
    assert re.search(
        r"for the actor Worker: the new actors \(1 Worker\) need 1 widget, but the graph 'old', "
        r"compiled at \S+, holds 1 widget and other actors \(1 Worker\) hold 1 widget\.",
        caplog.text,
    )


@pytest.mark.parametrize("how", ["thread", pytest.param("task", marks=pytest.mark.long)])
def test_a_program_that_runs_on_is_warned_and_may_make_room(ray, spawn, caplog, how):
    old, output = through(spawn(**BOTH)).compile(name="old"), through(spawn(**ONE))

    def make_room():
        eventually(lambda: "waits for another graph to be torn down" in caplog.text)
        old.teardown(kill_actors=True)

    with ThreadPoolExecutor(2) as pool:
        made = pool.submit(make_room)
        if how == "thread":
            pool.submit(output.compile).result(MAX_WAIT).teardown()
        else:
            asyncio.run(output.compile_async()).teardown()
        made.result()
    assert len(caplog.records) == 1 and "the graph 'old'" in caplog.text


def test_a_graph_that_is_garbage_and_a_failed_compile_are_freed(ray, monkeypatch):
    def build():
        actor = ray.remote(Worker).options(**BOTH).remote()
        return through(actor).compile()

    gc.disable()
    try:
        cycle = [build()]
        cycle.append(cycle)
        with suppress(ResourcesHeldError):
            try:
                build()
            finally:  # as a notebook does
                monkeypatch.setattr(sys, "last_traceback", sys.exc_info()[2], raising=False)
        del cycle
        build().teardown(kill_actors=True)
    finally:
        gc.enable()


def test_the_error_keeps_neither_the_old_graph_nor_itself_alive(ray, spawn):
    old = through(spawn(**BOTH)).compile()
    gc.disable()
    try:
        try:
            through(spawn(**ONE)).compile()
        except ResourcesHeldError as error:
            raised = weakref.ref(error)
            del old
            assert error.graphs == []
        assert raised() is None  # its traceback has the new actors
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["thread", "task"])
def test_a_function_of_a_cell_that_runs_in_the_background_is_only_warned(
    ray, spawn, caplog, monkeypatch, how
):
    shell = SimpleNamespace(compile=SimpleNamespace(format_code_name={"1": ("Cell", "In[1]")}.get))
    monkeypatch.setattr(notebooks, "imported", lambda _: SimpleNamespace(get_ipython=lambda: shell))
    old, cell = through(spawn(**BOTH)).compile(), {"output": through(spawn(**ONE))}
    source = "def thread(): return output.compile()\n"
    source += "async def task(): return await output.compile_async()"
    exec(compile(source, "1", "exec"), cell)
    with pytest.raises(ResourcesHeldError):
        exec(compile("import asyncio; asyncio.run(task())", "1", "exec"), cell)

    def make_room():
        try:
            eventually(lambda: "The compile at Cell In[1], line" in caplog.text)
        finally:
            old.teardown(kill_actors=True)

    with ThreadPoolExecutor(2) as pool:
        made = pool.submit(make_room)
        if how == "thread":
            pool.submit(cell["thread"]).result(MAX_WAIT).teardown()
        else:
            asyncio.run(cell["task"]()).teardown()
        made.result()


def test_clearing_the_last_traceback_leaves_a_suspended_task_running(monkeypatch):
    async def fail(held):
        raise ValueError

    async def serve(held):
        try:
            await fail(held.pop())
        except ValueError as error:  # as if it were given to a future that a cell awaits
            monkeypatch.setattr(sys, "last_traceback", error.__traceback__, raising=False)
        await asyncio.sleep(0)
        return "served"

    held = [Worker()]
    actor, task = weakref.ref(held[0]), serve(held)
    task.send(None)
    assert actor() is not None
    notebooks.clear_last_traceback(through_module=__name__)
    assert actor() is None
    with pytest.raises(StopIteration, match="served"):
        task.send(None)


@pytest.mark.parametrize(
    ("active_nodes", "expected"),
    [({f"node_{'ab' * 28}": 1}, False), ({"headgroup": 1}, True), ({}, True), (None, True)],
)
def test_only_a_cluster_that_is_known_to_be_fixed_cannot_grow(
    ray, monkeypatch, active_nodes, expected
):
    report = {"autoscaler_report": {"active_nodes": active_nodes}}
    status = None if active_nodes is None else json.dumps(report).encode()
    monkeypatch.setattr("ray._private.node.Node.is_head", lambda _: False)
    monkeypatch.setattr(resources.internal_kv, "_internal_kv_get", lambda _: status)
    assert resources.may_grow() == expected


@pytest.mark.long
def test_a_driver_that_joins_a_cluster_learns_that_it_is_fixed(ray):
    program = """
        from tensorwire.dag.compat.resources import may_grow
        from tests.support.leaks import eventually
        eventually(lambda: not may_grow())
    """
    scripts.run_forked(scripts.joining(ray) + "if True:" + program)


def claims(*amounts, node=None):
    return [Claim("Actor", each, node) for each in amounts]


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (claims({"GPU": 2}), claims({"GPU": 2}, node="a"), set()),
        (claims({"GPU": 2, "CPU": 1}, {"GPU": 2}), claims({"GPU": 1, "CPU": 1}, node="a"), {"GPU"}),
        # Two are free, but not on one node.
        (claims({"GPU": 2}), claims({"GPU": 1}, node="a") + claims({"GPU": 1}, node="b"), {"GPU"}),
        (claims({"GPU": 2}, {"GPU": 1}), claims({"GPU": 2}, node="b"), {"GPU"}),
        (claims({"GPU": 1}) + claims({"GPU": 2}, node="a"), claims({"GPU": 2}, node="b"), {"GPU"}),
        # Each is free, but on different nodes.
        (
            claims({"GPU": 1, "CPU": 1}),
            claims({"GPU": 2}, node="a") + claims({"CPU": 4}, node="b"),
            {"CPU", "GPU"},
        ),
        # It could not start on an empty cluster either.
        (claims({"GPU": 3}), claims({"GPU": 2}, node="a"), set()),
        # The others are not running, or their node is gone.
        (claims({"GPU": 2}, {"GPU": 2}), claims({"GPU": 2}) + claims({"GPU": 2}, node="c"), set()),
    ],
)
def test_which_resources_are_scarce(own, others, expected):
    totals = {"a": {"CPU": 4, "GPU": 2}, "b": {"CPU": 4, "GPU": 2}}
    assert scarce_resources(totals, own, others) == expected
