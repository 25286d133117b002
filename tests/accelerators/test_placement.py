"""Which transport and which group the compiler picks. It is pure, so no actors are needed."""

from dataclasses import replace

import pytest

from tensorwire.channels import CPUCommunicator
from tensorwire.channels.platform import Device, Placement
from tensorwire.dag import CompileError, InputNode, MultiOutputNode, allgather, allreduce
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tests.dag.test_compiler import step

CPU = Placement("here", "127.0.0.1", 1)
GPU0, GPU1, GPU2 = (replace(CPU, device=Device("cuda", name, True)) for name in "012")
NPU0, NPU1 = (replace(CPU, device=Device("npu", name), communicator="Hccl") for name in "01")
REGISTERED = replace(CPU, communicator="Hccl")
HOST, IPC = "tensors in shared memory", "tensors by CUDA IPC"


def plan_on(places, output, default="create"):
    """`places` has each actor's, by name."""
    flow, bindings = trace(output, None, default)
    return make_plan(flow, [CPU, *map(places.get, bindings.actors)], Sizing())


def carriers(plan, label):
    """What brings the value to each of its readers."""
    return {
        plan.party_name(reader).partition("#")[0]: (
            plan.groups[channel.type.group].name
            if hasattr(channel.type, "group")
            else str(channel.type)
        )
        for channel in plan.channels
        if channel.label == label
        for reader in channel.route.readers
    }


def edge(transport, **hint):
    with InputNode() as inp:
        return step("B", "g", step("A", "f", inp).with_tensor_transport(transport, **hint))


@pytest.mark.parametrize(
    ("writer", "reader", "auto", "named"),
    [
        (CPU, CPU, HOST, "CPUCommunicator"),
        (GPU0, GPU1, "NcclCommunicator", "NcclCommunicator"),
        (GPU0, GPU0, IPC, IPC),
        (GPU0, CPU, HOST, HOST),
        (CPU, GPU0, HOST, HOST),
        (NPU0, NPU1, "Hccl", "Hccl"),
        (NPU0, NPU0, HOST, "Hccl"),
        (REGISTERED, REGISTERED, HOST, "Hccl"),
    ],
)
def test_the_transport_follows_placement(writer, reader, auto, named):
    expected = {"auto": auto, "nccl": named, "accelerator": named, "shm": HOST}
    for transport, carrier in expected.items():
        plan = plan_on({"A": writer, "B": reader}, edge(transport))
        assert carriers(plan, "A.f") == {"B": carrier}, transport


def test_auto_stays_on_the_host_where_it_cannot_or_may_not_leave_it():
    places = {"A": GPU0, "B": GPU1}
    assert carriers(plan_on(places, edge("auto", device="cpu")), "A.f") == {"B": HOST}
    assert carriers(plan_on(places, edge("auto"), None), "A.f") == {"B": HOST}
    with pytest.warns(UserWarning, match="host memory: no CuPy"):
        plan = plan_on({"A": GPU0, "B": replace(GPU1, obstacle="no CuPy")}, edge("auto"))
    assert carriers(plan, "A.f") == {"B": HOST}


def test_each_reader_of_one_value_gets_its_own_transport():
    with InputNode() as inp:
        value = step("A", "f", inp.with_tensor_transport("nccl")).with_tensor_transport("nccl")
        output = MultiOutputNode([value, *(step(name, "g", value) for name in "ABCD")])
    plan = plan_on({"A": GPU0, "B": GPU0, "C": GPU1, "D": CPU}, output)
    assert carriers(plan, "A.f") == {"B": IPC, "C": "NcclCommunicator", "D": HOST, "driver": HOST}
    assert carriers(plan, "input") == {"A": HOST}


def pipeline(names):
    with InputNode() as value:
        for name in names:
            value = step(name, "f", value).with_tensor_transport("nccl")
    return value


def members(plan):
    return [(group.name, group.members) for group in plan.groups]


def test_edges_share_one_group_unless_nccl_would_refuse_it():
    apart = plan_on({"A": GPU0, "B": GPU1, "C": GPU2}, pipeline("ABC"))
    assert members(apart) == [("NcclCommunicator", (1, 2, 3))]
    sharing = plan_on({"A": GPU0, "B": GPU1, "C": GPU0}, pipeline("ABC"))
    assert members(sharing) == [("NcclCommunicator", (1, 2)), ("NcclCommunicator", (2, 3))]


def test_a_long_cpu_pipeline_does_not_connect_every_two_stages():
    names = [f"S{index}" for index in range(300)]
    plan = plan_on(dict.fromkeys(names, CPU), pipeline(names))
    assert {len(group.members) for group in plan.groups} == {2}


def collectives(transport=None):
    with InputNode() as inp:
        a, b = step("A", "f", inp), step("B", "f", inp)
        summed = allreduce.bind(allgather.bind([a, b], transport), transport=transport)
        return step("B", "g", summed[0].with_tensor_transport("nccl"))


def test_collectives_of_the_same_actors_share_a_group_and_edges_use_it():
    plan = plan_on({"A": GPU0, "B": GPU1}, collectives())
    assert members(plan) == [("NcclCommunicator", (1, 2))]
    assert plan.groups[0].pairs == ((1, 2),)
    assert "COLLECTIVE %3 = allreduce.SUM(%2) in group 0" in str(plan)


@pytest.mark.parametrize("other", [GPU0, CPU])
def test_a_collective_that_nccl_would_refuse_goes_through_the_host(other):
    plan = plan_on({"A": GPU0, "B": other}, collectives())
    assert members(plan) == [("CPUCommunicator", (1, 2))] and plan.groups[0].on_host


def test_a_default_communicator_serves_all_that_names_none():
    default = CPUCommunicator(2, ["B", "A"])
    plan = plan_on({"A": GPU0, "B": GPU1}, collectives(), default)
    assert members(plan) == [("CPUCommunicator", (2, 1))] and plan.groups[0].given == 0


def test_an_unneeded_default_communicator_brings_in_no_actors():
    plan = plan_on({"A": CPU, "B": CPU}, edge("shm"), CPUCommunicator(3, ["A", "B", "C"]))
    assert len(plan.actors) == 2 and not plan.groups


class TwiceZero(CPUCommunicator):
    def get_rank(self, actor):
        return 0


@pytest.mark.parametrize(
    ("output", "default", "complaint"),
    [
        (lambda: edge("nccl"), None, "default_communicator=None"),
        (collectives, None, "default_communicator=None"),
        (lambda: edge(CPUCommunicator(2, ["A", "C"])), "create", r"A\.f.*does not include B#2"),
        (collectives, CPUCommunicator(3, ["A", "B", "C"]), "among A#1, B#2, but"),
        (lambda: edge(TwiceZero(2, ["A", "B"])), "create", r"ranks 0 to 1.*\[0, 0\]"),
    ],
)
def test_a_communicator_that_does_not_fit_is_refused(output, default, complaint):
    with pytest.raises(CompileError, match=complaint):
        plan_on(dict.fromkeys("ABC", CPU), output(), default)


def test_members_that_registered_different_classes_are_refused():
    with pytest.raises(CompileError, match="A#1 has registered Hccl, and B#2 none"):
        plan_on({"A": REGISTERED, "B": CPU}, edge("nccl"))
