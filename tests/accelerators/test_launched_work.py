"""NCCL calls return before their work is done. Here the simulated GPUs fall far behind their
hosts, and the graphs and named groups on them go on, or stop."""

import gc
import os
import signal
from concurrent import futures

import pytest
import torch

from tensorwire.channels import ChannelBrokenError, ChannelClosedError
from tensorwire.channels import collective as col
from tensorwire.channels.collective import groups
from tensorwire.channels.communicators.nccl import handle as nccl_handle
from tensorwire.channels.testing import current_simulation, simulated_gpus
from tensorwire.dag import Replicas, allreduce, alltoall
from tests.accelerators.test_dataflow import GpuStage
from tests.accelerators.test_simulated_gpus import reset
from tests.collective.members import on, start
from tests.communicators.members import begin
from tests.dag.helpers import repeat
from tests.dataflow.stages import compiled
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually

NCCL = "tensorwire.channels.communicators.nccl"
#: Several times as long as the abort waits in these tests.
MOMENT = 0.3


class Learner(GpuStage):
    def begin(self):
        reset(simulation := current_simulation())
        self.weights, self.before = torch.zeros(4, device="cuda"), simulation.counts

    def counts(self):
        return current_simulation().counts - self.before

    def fall_behind(self):
        current_simulation().nccl.faults.hold_streams = True

    def catch_up(self):
        current_simulation().nccl.faults.release()

    def step(self, gradient):
        self.weights += gradient

    def learned(self):
        return self.weights.tolist()

    def pending(self):
        return sum(len(handle.pending) for handle in list(nccl_handle._live))

    def make_many(self, count):
        return {f"layer{n}": torch.full((2,), n, device="cuda") for n in range(count)}

    def keep(self, value):
        self.kept = value

    def add_up_kept(self):
        return sum(tensor.sum().item() for tensor in self.kept.values())

    def reduce_and_step(self, name):
        col.allreduce(gradient := self.make(1), name)
        self.step(gradient)


@pytest.fixture(scope="module")
def _pool(local_cluster):
    with simulated_gpus() as gpus:
        actors = [local_cluster.remote(Learner).options(num_gpus=1).remote() for _ in range(2)]
        yield gpus, actors
        for actor in actors:
            local_cluster.kill(actor)


@pytest.fixture
def each(ray):
    return lambda actors, method, *args: ray.get(
        [getattr(actor, method).remote(*args) for actor in actors], timeout=MAX_WAIT
    )


@pytest.fixture
def both(_pool, each, patch_in):
    gpus, actors = _pool
    each(actors, "begin")
    for actor in actors:
        patch_in(actor, f"{NCCL}.handle.DRAIN_SECONDS", 0.05)
        patch_in(actor, f"{NCCL}.handle.LINGER_SECONDS", 0.01)
    yield actors
    each(actors, "catch_up")
    eventually(lambda: each(actors, "pending") == [0, 0])
    assert gpus.violations(clear=True) == []


@pytest.fixture
def victim(both, spawn, each):
    each([actor := spawn(Learner, num_gpus=1)], "begin")
    return actor


def sending(actors, **options):
    writer, reader = actors
    build = lambda n: reader.step.bind(writer.make.bind(n).with_tensor_transport())  # noqa: E731
    return compiled(build, **options)


def reducing(actors, **options):
    def build(number):
        sums = allreduce.bind([actor.make.bind(number) for actor in actors])
        return [actor.step.bind(total) for actor, total in zip(actors, sums, strict=True)]

    return compiled(build, **options)


def run(graph, *inputs):
    _kept = graph.execute(*inputs)
    graph.drain(MAX_WAIT)


def is_waiting(future):
    return not futures.wait([future], MOMENT).done


def begin_and_wait(function, *args):
    """It must not return yet."""
    future = begin(function, *args)
    assert is_waiting(future)
    return future


def aborted(actors, each):
    return [counts.nccl_aborted for counts in each(actors, "counts")]


GRAPHS = [(reducing, True), (sending, False), repeat(reducing, False)]


@pytest.mark.parametrize(("build", "ordered"), [*GRAPHS, repeat(sending, True)])
def test_teardown_waits_for_the_gpus(both, each, caplog, build, ordered):
    graph = build(both, ordered=ordered, teardown_timeout=0.05)
    each(both[1:], "fall_behind")
    run(graph, 3)
    torn_down = begin_and_wait(graph.teardown)
    each(both, "catch_up")
    torn_down.result(MAX_WAIT)
    assert each(both[1:], "learned") == [[6 if build is reducing else 3] * 4]
    assert aborted(both, each) == [0, 0] and not caplog.records


def test_teardown_waits_for_a_replicas_lane(both, each, caplog):
    def build(number):
        return Replicas(both[1:]).step.bind(both[0].make.bind(number).with_tensor_transport())

    graph = compiled(build)
    each(both[:1], "fall_behind")
    run(graph, 3)
    torn_down = begin_and_wait(graph.teardown)
    each(both, "catch_up")
    torn_down.result(MAX_WAIT)
    assert aborted(both, each) == [0, 0] and not caplog.records


def test_a_graph_that_is_collected_waits_too(both, each, monkeypatch):
    monkeypatch.setattr("tensorwire.channels.control.reactor.TICK_SECONDS", 0.05)
    graph = reducing(both)
    each(both, "fall_behind")
    run(graph, 3)
    stopped = graph._session.supervisor.stopped
    del graph
    gc.collect()
    assert not stopped.wait(MOMENT)
    each(both, "catch_up")
    assert stopped.wait(MAX_WAIT)
    assert each(both, "learned") == [[6] * 4] * 2


def test_a_death_ends_the_wait_and_the_driver_hears_of_the_abort(both, victim, each, caplog):
    pair = both[0], victim
    graph, (pid,) = reducing(pair), each([victim], "pid")
    each(pair, "fall_behind")
    run(graph, 3)
    torn_down = begin_and_wait(graph.teardown)
    os.kill(pid, signal.SIGKILL)
    torn_down.result(MAX_WAIT)
    assert caplog.text.count("aborted unfinished NCCL work (allreduce)") == 1
    assert aborted(pair[:1], each) == [1]


def test_the_driver_hears_of_an_abort_that_outlasts_the_stop(
    both, each, caplog, patch_in, monkeypatch
):
    monkeypatch.setattr("tensorwire.dag.runtime.driver.supervisor.STOP_SECONDS", MOMENT)
    patch_in(both[1], f"{NCCL}.handle.DRAIN_SECONDS", 2 * MOMENT)
    with pytest.raises(KeyError), sending(both) as graph:
        each(both[1:], "fall_behind")
        run(graph, 3)
        raise KeyError
    (record,) = caplog.records
    assert "(recv from rank 0)" in record.message and "restore its state" in record.message


@pytest.fixture(params=[("MAX_CALLS", 3), repeat(("MAX_BYTES", 3 * 16))])
def room_for_three(request, both, patch_in):
    for actor in both:
        patch_in(actor, f"{NCCL}.pending.{request.param[0]}", request.param[1])


@pytest.mark.parametrize(("build", "ordered"), [*GRAPHS, (sending, True)])
@pytest.mark.parametrize("overlap", [False, repeat(True)])
def test_hosts_wait_for_room_and_their_actors_go_on(
    both, each, room_for_three, build, ordered, overlap
):
    options = {"overlap_gpu_communication": overlap, "max_inflight_executions": 1}
    with build(both, ordered=ordered, **options) as graph:
        each(both, "fall_behind")
        ran = begin_and_wait(lambda: [run(graph, 1) for _ in range(10)])
        eventually(lambda: min(each(both, "pending")) > 1)
        assert max(each(both, "pending")) <= 3
        if not ordered:
            with compiled(
                lambda x: both[1].echo.bind(both[0].echo.bind(x)), ordered=False
            ) as other:
                assert other.execute(5).get() == 5
        each(both, "catch_up")
        ran.result(MAX_WAIT)
    assert each(both[1:], "learned") == [[20 if build is reducing else 10] * 4]


def test_one_long_execution_waits_for_room_too(both, each, room_for_three):
    def build(number):
        made = [both[0].make.bind(number).with_tensor_transport() for _ in range(10)]
        return [both[1].step.bind(tensor) for tensor in made]

    with compiled(build) as graph:
        each(both, "fall_behind")
        ran = begin_and_wait(run, graph, 1)
        eventually(lambda: each(both, "pending") == [3, 3])
        each(both, "catch_up")
        ran.result(MAX_WAIT)
    assert each(both[1:], "learned") == [[10] * 4]


@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"overlap_gpu_communication": True}])
def test_a_message_is_one_launch_however_many_tensors_it_has(both, each, options):
    def build(count):
        return both[1].keep.bind(both[0].make_many.bind(count).with_tensor_transport())

    with compiled(build, **options) as graph:
        run(graph, 1)
        before = each(both, "counts")
        run(graph, 40)
        for now, then in zip(each(both, "counts"), before, strict=True):
            used = now - then
            assert (used.nccl_calls, used.nccl_launches, used.nccl_groups) == (40, 1, 1)
            # With overlap, a second event orders the two streams.
            assert used.events == 1 + ("overlap_gpu_communication" in options)
            assert used.host_synchronizations == 0
        assert each(both[1:], "add_up_kept") == [40 * 39]


def test_no_call_of_a_warmed_graph_has_to_connect(both, each):
    def build(size):
        made = [actor.make.bind(1, size) for actor in both]
        results = alltoall.bind(allreduce.bind(made))
        return [actor.mean.bind(one) for actor, one in zip(both, results, strict=True)]

    with compiled(build) as graph:
        warmed = [counts.nccl_connections for counts in each(both, "counts")]
        for size in (2, 1 << 15, 1 << 19):
            assert [ref.get() for ref in graph.execute(size)] == [2, 2]
        assert [counts.nccl_connections for counts in each(both, "counts")] == warmed


@pytest.fixture
def group(request, each):
    """Makes one, whose GPUs are behind."""
    name = request.node.name

    def create(actors):
        col.create_collective_group(actors, 2, [0, 1], "nccl", name)
        each(actors, "reduce_and_step", name)
        each(actors, "learned")
        each(actors, "fall_behind")
        return name

    return create


def catch_up_soon(_rank):
    """On a thread, as the actor will be busy."""
    faults = current_simulation().nccl.faults
    begin(lambda: (is_waiting(futures.Future()), faults.release()))


@pytest.mark.parametrize("by", ["the driver", "each member"])
def test_destroying_a_group_waits_for_the_gpus(both, each, group, caplog, monkeypatch, by):
    monkeypatch.setattr("tensorwire.channels.collective.groups._CONFIRM_SECONDS", MOMENT / 2)
    each(both, "reduce_and_step", name := group(both))
    each(both[1:], "catch_up")  # so it leaves first
    on(both[:1], catch_up_soon)
    if by == "each member":
        on(both, lambda _: col.destroy_collective_group(name))
    col.destroy_collective_group(name)
    assert each(both, "learned") == [[4] * 4] * 2
    assert aborted(both, each) == [0, 0] and not caplog.records


@pytest.mark.parametrize("by", ["the driver", "each member"])
def test_a_call_that_no_peer_will_make_is_aborted_and_reported(ray, both, each, group, caplog, by):
    each(both[:1], "reduce_and_step", name := group(both))
    words = r"\(allreduce\).*rank 1 has left without making the same calls"
    if by == "each member":
        first, second = start(both, lambda _: col.destroy_collective_group(name))
        with pytest.raises(ChannelBrokenError, match=words):
            ray.get(first, timeout=MAX_WAIT)
        ray.get(second, timeout=MAX_WAIT)
    col.destroy_collective_group(name)
    assert ("rank 1 has left without" in caplog.text) == (by == "the driver")
    assert aborted(both, each) == [1, 0]


def leave(_rank, name):
    col.destroy_collective_group(name)


def await_leaving(_rank, name):
    peer = groups.known_membership(name).pairing._peers[1]
    eventually(lambda: peer.final_counts is not None)


def test_a_collective_is_refused_once_a_peer_has_left_without_it(both, each, group):
    on(both[1:], leave, name := group(both))
    on(both[:1], await_leaving, name)
    with pytest.raises(ChannelClosedError, match="rank 1 has left"):
        each(both[:1], "reduce_and_step", name)
    col.destroy_collective_group(name)
    assert aborted(both, each) == [0, 0]


def test_a_member_that_stays_aborts_a_call_that_its_peer_has_left_without(
    both, each, group, patch_in
):
    patch_in(both[0], "tensorwire.channels.collective.membership._WATCH_SECONDS", 0.02)
    each(both[:1], "reduce_and_step", name := group(both))
    on(both[1:], leave, name)
    eventually(lambda: aborted(both, each) == [1, 0])
    with pytest.raises(ChannelBrokenError, match="rank 1 has left without making the same calls"):
        on(both[:1], leave, name)
    col.destroy_collective_group(name)


def test_a_send_that_is_refused_aborts_no_earlier_call(both, each, group):
    def send(_rank):
        with pytest.raises(ChannelClosedError):
            col.send(torch.ones(1, device="cuda"), 1, name)

    name = group(both)
    each(both[1:], "catch_up")
    each(both, "reduce_and_step", name)
    on(both[1:], leave, name)
    on(both[:1], await_leaving, name)
    on(both[:1], send)
    on(both[:1], catch_up_soon)
    col.destroy_collective_group(name)
    assert each(both, "learned") == [[4] * 4] * 2


def test_a_death_ends_a_members_wait_to_leave(ray, both, victim, each, group):
    each(both[:1], "reduce_and_step", name := group([both[0], victim]))
    (left,) = start(both[:1], lambda _: col.destroy_collective_group(name))
    assert is_waiting(left.future())
    ray.kill(victim)
    with pytest.raises(ChannelBrokenError, match=r"rank 1 has (ended|died)"):
        ray.get(left, timeout=MAX_WAIT)
    col.destroy_collective_group(name)
