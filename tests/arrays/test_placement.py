"""Devices of every kind: the user's actors, numbered workers, many of them, and remote ones."""

import asyncio
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorwire import arrays
from tensorwire.arrays import split
from tensorwire.arrays.run import graphs
from tensorwire.dag import InputNode
from tensorwire.dag.errors import GraphClosedError
from tests.arrays.test_lifetime import DATA, by_columns, by_rows
from tests.support import scripts
from tests.support.actors import MAX_WAIT, Gate, Worker
from tests.support.leaks import eventually


class Asynchronous:
    async def supply(self, index, scale):
        await asyncio.sleep(0)
        return DATA[index] * scale

    def supply_plainly(self, index, scale):
        return DATA[index] * scale

    async def loop_of_a_call(self, *_):
        return id(asyncio.get_running_loop())

    def total(self, chunk, index):
        return chunk.sum(), id(asyncio.get_running_loop())


class Driver(Worker):
    def drive(self, devices):
        x, y = by_rows(devices), by_columns(devices)
        return (x + y).get(), arrays.compile(lambda a, b: a.T @ b)(x, y).get()


def test_an_async_actors_methods_run_on_its_loop(local_cluster):
    actor = local_cluster.remote(num_cpus=0)(Asynchronous).remote()
    loop = local_cluster.get(actor.loop_of_a_call.remote())
    for method in ("supply", "supply_plainly"):
        x = arrays.from_chunks(method, DATA.shape, {actor: [slice(4), slice(4, 8)]}, args=(2,))
        assert_array_equal(x.get(), 2 * DATA)
    assert x.call_on_chunks("loop_of_a_call") == {actor: [loop, loop]}
    assert x[:4].call_on_chunks("total") == {actor: [(2 * DATA[:4].sum(), loop)]}
    with pytest.raises(AttributeError, match="missing"):
        x.call_on_chunks("missing")
    local_cluster.kill(actor)


def test_a_threaded_actor_that_is_busy_and_in_a_users_graph(local_cluster, actors, tmp_path):
    actor, gate = (
        local_cluster.remote(num_cpus=0, max_concurrency=2)(Worker).remote(),
        Gate(tmp_path),
    )
    busy = actor.obey.remote(gate)
    gate.wait_until_reached()
    with InputNode() as given:
        output = actor.record.bind(given)
    with output.compile() as graph:
        x = by_rows([actor, actors[0]])
        for number in range(3):
            graph.execute(number)
            x += x[::-1]
            graph.execute("after")
    assert_array_equal(x.get(), 4 * (DATA + DATA[::-1]))
    assert x[0].call_on_chunks("collect", 5)[actor][0][0][1:] == ((slice(0, 6, 1),), 5)
    assert local_cluster.get(actor.history.remote()) == [0, "after", 1, "after", 2, "after"]
    gate.open()
    assert local_cluster.get(busy) == "passed"
    local_cluster.kill(actor)


def test_a_driver_that_is_an_actor_and_one_of_its_own_devices(local_cluster, actors):
    driver = local_cluster.remote(num_cpus=0)(Driver).remote()
    ours = by_rows([actors[0], driver])
    for devices in (actors[:2], [driver, actors[0]]):
        added, multiplied = local_cluster.get(driver.drive.remote(devices), timeout=MAX_WAIT)
        assert_array_equal(added, 2 * DATA)
        assert_array_equal(multiplied, DATA.T @ DATA)
    assert_array_equal(ours.get(), DATA)
    local_cluster.kill(driver)


@pytest.mark.long
def test_numbered_workers_are_started_once_and_can_be_stopped(actors):
    def pids(array):
        return {key: pid for key, (pid,) in array.call_on_chunks(lambda *_: os.getpid()).items()}

    try:
        x, safe = by_rows([0, np.int64(7), actors[0]]), by_rows(actors[:1])
        first = pids(x)
        assert len(set(first.values())) == 3 and pids(by_columns([7])) == {7: first[7]}
        arrays.stop_workers()
        with pytest.raises(GraphClosedError, match=r"device 0, which stop_workers\(\) has ended"):
            x.get()
        eventually(lambda: not any(os.path.exists(f"/proc/{first[key]}") for key in (0, 7)))
        assert_array_equal((by_rows([0]) + safe).get(), 2 * DATA)
    finally:
        arrays.stop_workers()


def test_a_numbered_worker_takes_that_gpu_of_the_cluster(local_cluster, monkeypatch):
    first, *others = local_cluster.nodes()
    nodes = [{**first, "Resources": {"GPU": 2}}, *others]
    monkeypatch.setattr(local_cluster, "nodes", lambda: nodes)
    with pytest.raises(ValueError, match="no device 2: the cluster has GPUs 0 to 1"):
        arrays.zeros(1, {2: ()})
    try:
        seen = by_rows([1]).call_on_chunks(lambda *_: os.environ["CUDA_VISIBLE_DEVICES"])
    finally:
        arrays.stop_workers()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    assert seen == {1: [visible.split(",")[1] if visible else "1"]}


@pytest.mark.parametrize(("key", "error"), [(-1, ValueError), (True, TypeError), ("a", TypeError)])
def test_a_key_that_is_no_device_is_refused(key, error):
    with pytest.raises(error, match="device"):
        arrays.zeros(2, {key: ()})


def test_many_devices_get_graphs_for_each_pattern_and_old_ones_are_evicted(actors, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_FULLY_JOINED", 2)
    monkeypatch.setattr(graphs, "MAX_SHARED_GRAPHS", 2)
    data = np.arange(80_000.0).reshape(4, -1)  # so that arrivals stay in their graph's memory
    x, moved, sessions = by_rows(actors, data), [], set()
    for step in (1, 2, 3, 1):
        moved.append(x.reshard(split(data.shape, actors[step:] + actors[:step])))
        assert len(graphs._shared) <= 2
        assert len(next(reversed(graphs._shared))[1]) == 4  # and not all 12 pairs
        sessions |= {graph._session for graph in graphs._shared.values()}
    eventually(lambda: sum(not session.supervisor.stopped.is_set() for session in sessions) == 2)
    assert len(sessions) == 5
    assert_array_equal((sum(moved) - x.mean(axis=0)).get(), 4 * data - data.mean(axis=0))


SEVERAL_NODES = """
    from examples import local_ray
    import os
    import numpy as np
    import pytest
    import ray
    from tensorwire import arrays
    from tests.arrays.test_lifetime import by_columns, by_rows, held
    from tests.support.actors import Worker
    from tests.support.leaks import eventually

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    cluster = local_ray.start_nodes(1, num_cpus=1)
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = "15,13"
        remote = cluster.add_node(num_cpus=0, num_gpus=2)
        local = ray.remote(resources={"node0": 0.1})(Worker).remote()

        def place(*_):
            return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

        with pytest.raises(ValueError, match="no device 2: the cluster has GPUs 0 to 1"):
            arrays.zeros(1, {2: ()})
        data = np.random.default_rng(0).random((300, 300))
        x, y = by_rows([local, 0, 1], data), by_columns([1, local], data)
        places = x[100:].call_on_chunks(place)
        assert places == {0: [(remote.node_id, "15")], 1: [(remote.node_id, "13")]}, places
        assert ray.available_resources()["GPU"] == 2

        def step(a, b):
            a += b.T
            return (a @ b).sum(axis=0)

        expected, compiled = data.copy(), arrays.compile(step)
        for function in (step, compiled, step, compiled):
            np.testing.assert_allclose(function(x, y).get(), step(expected, data))
        assert "by TCP" in str(compiled.graph.plan)
        eventually(lambda: held([local]) == [2])

        cluster.remove_node(remote, allow_graceful=False)
        with pytest.raises(ray.exceptions.ActorDiedError):
            eventually(lambda: compiled(x, y) is None)
        np.testing.assert_allclose(y[:, 150:].get(), data[:, 150:])
        print("done")
    finally:
        ray.shutdown()
        cluster.shutdown()
"""


@pytest.mark.long
def test_workers_on_the_declared_gpus_of_another_node(tmp_path):
    pytest.importorskip("ray")
    assert "done" in scripts.run(scripts.write(tmp_path, SEVERAL_NODES))
