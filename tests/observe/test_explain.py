"""`explain`: each edge's transport with its reason, and each actor's schedule."""

import io
import re
from dataclasses import replace

import pytest

from tensorwire.channels import CPUCommunicator
from tensorwire.dag import InputNode
from tensorwire.dag.observe.explain import explain
from tensorwire.dag.observe.places import Place
from tests.accelerators.test_placement import (
    CPU,
    GPU0,
    GPU1,
    NPU0,
    REGISTERED,
    collectives,
    edge,
    plan_on,
)
from tests.dag.test_compiler import step
from tests.support.actors import chain

REMOTE = replace(CPU, machine="there")
SHM, GIVEN = "shared memory", CPUCommunicator(2, ["A", "B"])


def explained(output, writer=CPU, reader=CPU, default="create"):
    plan = plan_on({"A": writer, "B": reader}, output, default)
    return explain(plan, {party: Place("192.0.2.1", 100 + party) for party in range(3)})


def way_of(label, printed):
    (row,) = (line for line in printed.splitlines() if line.startswith(f"{label} "))
    *_, transport, _depth, why = re.split(" {2,}", row)
    return transport, why


@pytest.mark.filterwarnings("ignore:tensors between GPUs")
@pytest.mark.parametrize(
    ("hint", "writer", "reader", "transport", "why"),
    [
        ("shm", GPU0, GPU1, SHM, "the hint asks for host memory; same host"),
        (GIVEN, CPU, CPU, "CPUCommunicator", "the hint gives this communicator"),
        ("nccl", REGISTERED, REGISTERED, "Hccl", "this one is registered"),
        ("nccl", CPU, CPU, "CPUCommunicator", "neither actor has a GPU"),
        ("nccl", CPU, REMOTE, "CPUCommunicator", "neither actor has a GPU; different hosts"),
        ("auto", GPU0, replace(GPU1, obstacle="no CuPy"), SHM, "cannot be used: no CuPy"),
        ("auto", CPU, REMOTE, "TCP", "neither actor has an accelerator; different hosts"),
        ("auto", GPU0, CPU, SHM, "only one actor has an accelerator"),
        ("auto", GPU0, NPU0, SHM, "different kinds of accelerator"),
        ("auto", GPU0, GPU1, "NCCL", "the actors have an accelerator each"),
        ("auto", GPU0, GPU0, "CUDA IPC", "the actors share one GPU"),
        ("auto", NPU0, NPU0, SHM, "share one accelerator, but cannot share its memory"),
    ],
)
def test_reasons_from_hints_and_placement(hint, writer, reader, transport, why):
    found = way_of("A.f", explained(edge(hint), writer, reader))
    assert found[0] == transport and why in found[1]


def test_reasons_from_options():
    assert way_of("A.f", explained(edge("auto", device="cpu"), GPU0, GPU1)) == (
        SHM,
        "the hint has device='cpu'; same host",
    )
    assert way_of("A.f", explained(edge("auto"), GPU0, GPU1, None)) == (
        SHM,
        "default_communicator=None forbids creating one; same host",
    )
    assert way_of("A.f", explained(edge("nccl"), default=GIVEN)) == (
        "CPUCommunicator",
        "it is the graph's default_communicator",
    )


def test_reasons_with_no_hint_and_at_the_driver():
    with InputNode() as inp:
        output = step("B", "g", step("A", "f", inp)).with_tensor_transport("nccl")
    printed = explained(output, CPU, REMOTE)
    assert way_of("input", printed) == (SHM, "same host")
    assert way_of("A.f", printed) == ("TCP", "no tensor hint; different hosts")
    assert way_of("B.g", printed) == ("TCP", "the driver is in no communicator; different hosts")


def test_groups_and_schedules():
    _driver, _edges, groups, first, second = explained(collectives(), GPU0, GPU1).split("\n\n")
    assert groups == "group 0: NcclCommunicator of A#1, B#2"
    assert first.startswith("A#1 (pid 101 on 192.0.2.1)\n  READ     %0 <- input from driver\n")
    assert re.search(r"COMPUTE .* A\.f.*COLLECTIVE .*allreduce.*SEND +%\d -> B#2", first, re.DOTALL)
    assert re.search(r"RECEIVE .* from A#1.*COMPUTE .* B\.g.*WRITE .* driver", second, re.DOTALL)


def test_a_graph_prints_it_with_real_pids_even_after_teardown(ray, workers, capsys):
    with chain(workers[0].echo) as graph:
        graph.explain()
    graph.explain(file := io.StringIO())
    assert file.getvalue() in capsys.readouterr().out
    assert f"Worker#1 (pid {ray.get(workers[0].pid.remote())} on " in file.getvalue()
