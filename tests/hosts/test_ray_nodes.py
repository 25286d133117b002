"""Graphs on a local Ray of several nodes."""

import os
import re
from pathlib import Path

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]
SUITES = {
    "graphs": ["dag/test_results.py", "dag/test_values.py", "dag/test_asyncio.py"],
    "properties": ["dag/test_random_graphs.py::test_on_ray"],
    "faults": ["dag/test_errors.py", "dag/test_deaths.py", "chaos"],
    "collectives": ["accelerators/test_collectives.py"],
}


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


MOVING = """
    from examples import local_ray
    import ray
    import torch
    from tensorwire.channels import CPUCommunicator
    from tensorwire.dag import InputNode, allreduce
    from tests.support.actors import MAX_WAIT, Worker, chain

    cluster = local_ray.start_nodes(1)
    doomed = cluster.add_node(num_cpus=1, resources={"roaming": 1})
    worker = ray.remote(num_cpus=0)(Worker)
    home = worker.options(resources={"node0": 0.1}).remote()
    roamer = worker.options(resources={"roaming": 1}, max_restarts=1).remote()

    def node():
        return ray.get_runtime_context().get_node_id()

    with InputNode() as inp:
        sent = home.echo.bind(inp).with_tensor_transport("nccl")
        given = CPUCommunicator(2, [home, roamer])
        summed = allreduce.bind([sent, roamer.echo.bind(sent)], transport=given)
        graph = summed[1].compile(get_timeout=MAX_WAIT)
    assert "by TCP to Worker#2" in str(graph.plan) and "CPUCommunicator" not in str(graph.plan)
    assert graph.execute(torch.ones(100_000)).get().sum() == 200_000
    before = ray.get(roamer.obey.remote(node))

    cluster.remove_node(doomed, allow_graceful=False)
    try:
        while True:
            graph.execute(torch.ones(1)).get()
    except ray.exceptions.ActorDiedError as error:
        assert "Worker" in str(error)
    cluster.add_node(num_cpus=1, resources={"roaming": 1})
    graph.recover(MAX_WAIT)
    assert graph.execute(torch.ones(100_000)).get().sum() == 200_000
    assert ray.get(roamer.obey.remote(node)) != before
    graph.teardown()

    def drive():
        with chain(home.echo, ray.get_runtime_context().current_actor.echo) as inner:
            return inner.plan.hosts, inner.execute(7).get(MAX_WAIT)

    assert ray.get(roamer.obey.remote(drive)) == ((0, 1, 0), 7)
    ray.shutdown()
    cluster.shutdown()
    print("recovered")
"""


def test_a_graph_recovers_on_another_node_and_its_driver_may_be_anywhere(tmp_path):
    assert "recovered" in scripts.run(scripts.write(tmp_path, MOVING))
