"""Graphs on a local Ray of several nodes."""

import functools
import os
import re
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from examples import local_ray
from tensorwire.channels import CPUCommunicator
from tensorwire.dag import InputNode, allreduce
from tests.project.doctor import doctor, troubles
from tests.support import leaks, nodes, ray_workers, scripts
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.plain_cluster import PlainActor

ray = pytest.importorskip("ray")

ROOT = Path(__file__).parents[2]
SUITES = {
    "graphs": ["dag/test_results.py", "dag/test_values.py", "dag/test_asyncio.py"],
    "properties": [
        "dag/test_random_graphs.py::test_on_ray",
        "dataflow/test_random.py::test_on_ray",
    ],
    "faults": ["dag/test_errors.py", "dag/test_deaths.py", "chaos"],
    "collectives": ["accelerators/test_collectives.py"],
}


class Driver:
    """A process can join only one Ray, and pytest's has joined the one with a single node."""

    def __init__(self):
        nodes.COUNT = 3
        self._stack = ExitStack()

    def start(self):
        self._stack.enter_context(ray_workers.forking())
        self._cluster = local_ray.start_nodes(nodes.COUNT)
        self._stack.callback(self._cluster.shutdown)
        self._stack.callback(ray.shutdown)

    def stop(self):
        self._stack.close()

    def test(self, name):
        try:
            globals()[name].__wrapped__(self._cluster)
        except BaseException:
            return traceback.format_exc()


@pytest.fixture(scope="module")
def cluster():
    driver = PlainActor(Driver)
    try:
        driver.call("start")
        yield driver
    finally:
        driver.call("stop")
        driver.end()


def in_the_driver(test):
    """There, `cluster` is Ray's `Cluster` of three nodes."""

    @functools.wraps(test)
    def outside(cluster):
        if failure := cluster.call("test", test.__name__):
            pytest.fail(failure, pytrace=False)

    return outside


def worker(**options):
    return ray.remote(Worker).options(num_cpus=0, **options).remote()


@pytest.mark.long
@in_the_driver
def test_the_doctor_checks_every_node_and_link(cluster):
    def living():
        return {
            name for name, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"
        }

    before = living()
    places = doctor("--address", cluster.address)
    leaks.eventually(lambda: living() <= before)
    found = [findings for place, findings in places.items() if place.startswith("node ")]
    assert [findings["self-test"]["status"] for findings in found] == ["ok"] * 3
    assert not troubles(places["links"]), places["links"]
    assert "tested 3 of 3 pairs" in places["links"]["coverage"]["summary"]


@pytest.mark.long
@in_the_driver
def test_values_refs_and_errors_cross_nodes(cluster):
    first, second = worker(**nodes.on(1)), worker(**nodes.on(2))
    with chain(first.obey, second.echo, get_timeout=MAX_WAIT) as graph:
        assert graph.plan.hosts == (0, 1, 2)
        sent = torch.arange(500_000)
        assert torch.equal(graph.execute(sent).get(), sent)
        (ref,) = graph.execute(lambda: [ray.put("stored")]).get()
        assert ray.get(ref) == "stored"
        with pytest.raises(ZeroDivisionError):
            graph.execute(lambda: 1 / 0).get()


@pytest.mark.long
@in_the_driver
def test_random_graphs_are_right_through_a_death_a_pause_and_ctrl_c(cluster):
    from tests.chaos import faults, run

    chosen = faults.actor_is_killed, faults.actor_is_paused, faults.ctrl_c_in_execute_and_get
    assert run.run(0, range(len(chosen)), faults=chosen)["results checked"] > 20


def _node():
    return ray.get_runtime_context().get_node_id()


@pytest.mark.long
@in_the_driver
def test_a_graph_recovers_on_another_node(cluster):
    doomed = cluster.add_node(num_cpus=1, resources={"roaming": 1})
    home, roamer = worker(**nodes.on(0)), worker(resources={"roaming": 1}, max_restarts=1)
    with InputNode() as inp:
        sent = home.echo.bind(inp).with_tensor_transport("nccl")
        given = CPUCommunicator(2, [home, roamer])
        summed = allreduce.bind([sent, roamer.echo.bind(sent)], transport=given)
    with summed[1].compile(get_timeout=MAX_WAIT) as graph:
        assert "by TCP to Worker#2" in str(graph.plan) and "CPUCommunicator" in str(graph.plan)
        assert graph.execute(torch.ones(100_000)).get().sum() == 200_000
        before = ray.get(roamer.obey.remote(_node))

        cluster.remove_node(doomed, allow_graceful=False)
        with pytest.raises(ray.exceptions.ActorDiedError, match="Worker"):
            leaks.eventually(lambda: graph.execute(torch.ones(1)).get() is None)
        cluster.add_node(num_cpus=1, resources={"roaming": 1})
        graph.recover(MAX_WAIT)
        assert graph.execute(torch.ones(100_000)).get().sum() == 200_000
        assert ray.get(roamer.obey.remote(_node)) != before


@pytest.mark.long
@in_the_driver
def test_a_graphs_driver_may_be_on_any_node(cluster):
    home, remote = worker(**nodes.on(0)), worker(**nodes.on(1))

    def drive():
        with chain(home.echo, ray.get_runtime_context().current_actor.echo) as inner:
            return inner.plan.hosts, inner.execute(7).get(MAX_WAIT)

    assert ray.get(remote.obey.remote(drive)) == ((0, 1, 0), 7)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("suite", SUITES)
def test_the_same_tests_pass_with_their_actors_on_three_nodes(suite):
    command = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
    printed = scripts.run(
        *command,
        *(f"tests/{path}" for path in SUITES[suite]),
        env={**os.environ, "TENSORWIRE_TEST_NODES": "3"},
        cwd=ROOT,
        timeout=1100,
    )
    assert re.search(r"\d+ passed", printed)
