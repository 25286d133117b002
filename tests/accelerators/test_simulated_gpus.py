"""Graphs written for CUDA and NCCL, unchanged, on Ray actors with simulated GPUs. Here the
mocks are asked what was done, and made to fail."""

import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorwire.channels import AcceleratorContext, ChannelBrokenError
from tensorwire.channels.platform import current_host
from tensorwire.channels.testing import current_simulation, simulated_gpus
from tensorwire.channels.transport.device import manifest
from tensorwire.channels.transport.device.communicator import Arrival
from tensorwire.dag import ActorUnusableError, InputNode, MultiOutputNode, allreduce
from tests.accelerators.test_collectives import count_as_stuck_sooner, wait_until_usable
from tests.accelerators.test_edges import edge
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.leaks import eventually
from tests.support.rays_communicator import CALLS, Rendezvous, instance, take_calls

IDLE_SECONDS = "tensorwire.channels.transport.shm.memory.IDLE_SECONDS"


class Stage(Worker):
    def make(self, size):
        return torch.ones(size, device="cuda")

    def total(self, tensor):
        assert tensor.is_cuda
        return tensor.sum().item()


@pytest.fixture(scope="module")
def _pool(local_cluster):
    with simulated_gpus() as gpus:
        stage = local_cluster.remote(Stage)
        actors = [stage.options(num_gpus=share).remote() for share in (1, 1, 0.5, 0.5)]
        local_cluster.get([actor.pid.remote() for actor in actors])
        yield gpus, actors
        for actor in actors:
            local_cluster.kill(actor)


@pytest.fixture
def ask(ray):
    """Runs a function of an actor's simulation there."""
    return lambda actor, question: ray.get(
        actor.apply.remote(lambda: question(current_simulation()))
    )


def reset(simulation):
    simulation.nccl.faults.release()
    simulation.runtime.faults.__init__()
    simulation.nccl.calls.clear()
    simulation.runtime.calls.clear()
    simulation.slow_queries = 3


@pytest.fixture
def stages(ray, _pool, ask):
    """Two with a GPU each, and two that share one."""
    gpus, actors = _pool
    for actor in actors:
        ask(actor, reset)
    yield actors
    assert gpus.violations(clear=True) == []


def pipeline(writer, reader, **options):
    with InputNode() as size:
        output = reader.total.bind(writer.make.bind(size).with_tensor_transport())
    return output.compile(get_timeout=MAX_WAIT, **options)


def transfers(simulation):
    return [call for call in simulation.nccl.calls if call.name in ("send", "recv")]


def test_auto_picks_nccl_and_warms_the_edge_at_compile_time(stages, ask):
    assert ask(stages[0], lambda _: AcceleratorContext.get().accelerator_count) == 1
    with pipeline(*stages[:2]) as graph:
        assert "NcclCommunicator of Stage#1, Stage#2" in str(graph.plan)
        assert [[call.name for call in ask(s, transfers)] for s in stages[:2]] == [
            ["send"],
            ["recv"],
        ]
        assert graph.execute(7).get() == 7
        assert [ask(stage, transfers)[1].count for stage in stages[:2]] == [28, 28]
    for stage in stages[:2]:
        eventually(lambda s=stage: ask(s, lambda sim: sim.nccl.calls[-1].name) == "abort")


@pytest.mark.parametrize("overlap", [False, True])
def test_overlap_uses_streams_of_its_own_and_nothing_synchronizes_a_device(stages, ask, overlap):
    with pipeline(*stages[:2], _overlap_gpu_communication=overlap) as graph:
        assert list(graph.map(range(1, 30))) == list(range(1, 30))
    for stage in stages[:2]:
        assert {call.stream != 0 for call in ask(stage, transfers)[1:]} == {overlap}
        assert ask(stage, lambda simulation: simulation.device_synchronizations) == 0


def test_the_mocks_would_catch_a_missing_wait_on_an_edge(_pool, stages, ask):
    def forget_to_wait(simulation):
        simulation.finish, Arrival.finish = Arrival.finish, lambda self: self.tensors[0]

    ask(stages[1], forget_to_wait)
    try:
        with (
            pipeline(*stages[:2], overlap_gpu_communication=True) as graph,
            pytest.raises(Exception, match="unordered read"),
        ):
            graph.execute(3).get()
    finally:
        ask(stages[1], lambda simulation: setattr(Arrival, "finish", simulation.finish))
    assert _pool[0].violations(clear=True)


def copies(simulation):
    return sum(call.name == "memcpyAsync" for call in simulation.runtime.calls)


def device_memory(simulation):
    return len(simulation.runtime.allocations()) + len(simulation.runtime.mappings())


def test_ipc_reuses_its_buffers_and_returns_them_when_idle_and_at_teardown(stages, ask, patch_in):
    with pipeline(*stages[2:]) as graph:
        assert graph.execute(1).get() == 1
        assert list(graph.map([1000] * 50, window=20)) == [1000] * 50
        assert [ask(stage, copies) for stage in stages[2:]] == [50, 50]
        assert 1 <= ask(stages[2], device_memory) <= 4
        for stage in stages[2:]:
            patch_in(stage, IDLE_SECONDS, 0.1)
        eventually(lambda: not any(ask(stage, device_memory) for stage in stages[2:]))
        for stage in stages[2:]:  # so that only the teardown can free the next one
            patch_in(stage, IDLE_SECONDS, MAX_WAIT)
        assert graph.execute(5).get() == 5 and ask(stages[3], copies) == 51
    eventually(lambda: not any(ask(stage, device_memory) for stage in stages[2:]))
    assert not ask(stages[2], transfers)


def test_an_ipc_writer_answers_calls_while_its_readers_stream_is_stuck(ray, stages, ask):
    """That stream may be waiting to send to the actor that calls."""
    writer, reader = stages[2:]
    with InputNode() as size:
        output = reader.apply.bind(len, writer.make.bind(size).with_tensor_transport())
    with output.compile(get_timeout=MAX_WAIT) as graph:
        assert graph.execute(1).get() == 1
        ask(reader, lambda _: torch.cuda.current_stream().hold())
        try:
            refs = [graph.execute(size) for size in range(1, 9)]
            eventually(lambda: ask(writer, copies) == 4)
            for _ in range(5):
                ray.get(writer.pid.remote(), timeout=MAX_WAIT)
        finally:
            ask(reader, lambda _: torch.cuda.current_stream().release())
        assert ray.get(refs) == list(range(1, 9))


@pytest.mark.parametrize(("side", "fault"), [(3, "deny_ipc_open"), (2, "fail_malloc")])
def test_ipc_falls_back_to_the_host_and_loses_nothing(stages, ask, side, fault):
    ask(stages[side], lambda simulation: setattr(simulation.runtime.faults, fault, True))
    with pipeline(*stages[2:]) as graph:
        assert [graph.execute(size).get() for size in (0, 1, 50_000, 2)] == [0, 1, 50_000, 2]
    assert ask(stages[3], copies) == 0


def test_ipc_takes_the_host_for_a_message_that_the_gpu_has_no_room_for(stages, ask):
    with pipeline(*stages[2:]) as graph:
        assert graph.execute(1).get() == 1
        ask(stages[2], lambda simulation: setattr(simulation.runtime.faults, "fail_malloc", True))
        assert [graph.execute(size).get() for size in (1_000_000, 2)] == [1_000_000, 2]
    assert ask(stages[3], copies) == 1


def test_an_asynchronous_error_ends_the_graph_and_no_unfinished_value_gets_out(stages, ask):
    def fail_the_next_transfer(simulation):
        def fail():  # on a thread, as no call runs while the step waits for its stream
            eventually(lambda: len(transfers(simulation)) == 2)
            simulation.nccl.faults.async_error = 6

        simulation.nccl.faults.hold_streams = True
        threading.Thread(target=fail, daemon=True).start()

    with pipeline(*stages[:2]) as graph:
        ask(stages[1], fail_the_next_transfer)
        ref = graph.execute(3)
        with pytest.raises(ChannelBrokenError, match="REMOTE_ERROR"):
            ref.get()
    ask(stages[1], reset)
    with pipeline(*stages[:2]) as graph:
        assert graph.execute(3).get() == 3


def summing(actors):
    with InputNode() as size:
        summed = allreduce.bind([actor.make.bind(size) for actor in actors])
        output = MultiOutputNode([a.total.bind(x) for a, x in zip(actors, summed, strict=True)])
    return output.compile(get_timeout=MAX_WAIT)


def test_compiling_beside_running_and_compiling_graphs_does_not_deadlock_nccl(ray, stages):
    done = threading.Event()

    def compile_some():
        for _ in range(8):
            with summing(stages[:2]) as graph:
                assert ray.get(graph.execute(1)) == [2, 2]

    def keep_running(graph):
        while not done.is_set():
            assert all(total == [4, 4] for total in graph.map([2] * 8))

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(compile_some) for _ in range(2)]:
            future.result()
        with summing(stages[:2]) as busy:
            running = pool.submit(keep_running, busy)
            try:
                compile_some()
                compile_some()
            finally:
                done.set()
            running.result()


def sticking(marker):
    """It makes the file once a call is stuck. The actor cannot be asked then, as it is busy."""

    def stick(simulation):
        def tell():
            eventually(lambda: simulation.nccl.faults.stuck)
            marker.touch()

        simulation.nccl.faults.stick()
        threading.Thread(target=tell, daemon=True).start()

    return stick


def test_a_death_inside_nccl_releases_the_other_member(ray, stages, spawn, ask, tmp_path):
    victim = spawn(Stage, num_gpus=1)
    pid = ray.get(victim.pid.remote())
    with summing([stages[0], victim]) as graph:
        ask(victim, sticking(marker := tmp_path / "stuck"))
        ref = graph.execute(2)[0]
        eventually(marker.exists)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ray.exceptions.ActorDiedError, match=f"pid {pid}"):
            ref.get()
    with summing(stages[:2]) as graph:
        assert ray.get(graph.execute(2)) == [4, 4]


@pytest.mark.long
def test_a_member_that_stays_inside_nccl_is_unusable_and_alive(
    ray, stages, spawn, ask, tmp_path, monkeypatch
):
    monkeypatch.setenv("TENSORWIRE_TEARDOWN_TIMEOUT", "0")
    stuck = spawn(Stage, num_gpus=1)
    ray.get(stuck.obey.remote(count_as_stuck_sooner))
    graph = summing([stages[0], stuck])
    ask(stuck, sticking(marker := tmp_path / "stuck"))
    graph.execute(2)
    eventually(marker.exists)
    graph.teardown()
    with pytest.raises(ActorUnusableError, match="stuck inside a communicator"):
        summing([stages[0], stuck])
    with chain(stages[0].echo) as released:
        assert released.execute(1).get(MAX_WAIT) == ray.get(stuck.echo.remote(1))
    ask(stuck, reset)
    wait_until_usable(stuck)


class NotesItsDevice(Rendezvous):
    def destroy(self):
        CALLS.append(("device", torch.cuda.current_device()))
        super().destroy()


def test_a_communicator_is_destroyed_with_its_device_current(ray, stages, spawn):
    def is_destroyed():
        calls.extend(ray.get(actor.apply.remote(take_calls)))
        return ("destroy",) in calls

    actor, calls = spawn(Worker, num_gpus=2), []
    ray.get(actor.obey.remote(lambda: torch.cuda.set_device(1)))
    edge(actor, stages[0], instance([actor, stages[0]], NotesItsDevice)).teardown()
    eventually(is_destroyed)
    assert ("device", 1) in calls


def test_ipc_carries_dtypes_that_numpy_cannot_name(stages):
    def packed_floats():
        return torch.arange(4, dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2)

    with edge(*stages[2:], "auto") as graph:
        assert "CUDA IPC" in str(graph.plan)
        for _ in range(2):  # through the host, and then by IPC
            got = graph.execute(packed_floats).get()
            assert got.dtype == torch.float4_e2m1fn_x2
            assert got.view(torch.uint8).tolist() == [0, 1, 2, 3]


def test_ipc_is_tried_again_when_its_first_message_was_not_sent(ray, stages, ask):
    def fail_next_message():
        def assemble(*_):
            manifest.assemble = original
            raise MemoryError("no room")

        original, manifest.assemble = manifest.assemble, assemble

    with edge(*stages[2:], "auto") as graph:
        ray.get(stages[2].apply.remote(fail_next_message))
        with pytest.raises(MemoryError):
            graph.execute(lambda: torch.ones(2, device="cuda")).get()
        for _ in range(2):
            assert graph.execute(lambda: torch.ones(2, device="cuda")).get().tolist() == [1, 1]
        assert ask(stages[3], copies) == 1


def test_an_actor_that_chose_its_own_gpu_takes_tensors_on_an_unhinted_edge(ray, stages, spawn):
    def choose_a_gpu():
        os.environ["CUDA_VISIBLE_DEVICES"] = f"GPU-{uuid.uuid4()}"
        host = current_host()  # Ray has no resource for the simulated device, as it has for CUDA
        host.assigned_devices = lambda _: type(host).assigned_devices(host, "cuda")

    reader = spawn(Worker, num_gpus=1)
    ray.get(reader.apply.remote(choose_a_gpu))
    with InputNode() as inp:
        output = reader.apply.bind(lambda tensor: tensor.is_cuda, stages[2].obey.bind(inp))
    with output.compile(get_timeout=MAX_WAIT) as graph:
        assert graph.execute(lambda: torch.ones(2, device="cuda")).get() is True


@pytest.mark.parametrize("pair", [slice(0, 2), slice(2, 4)], ids=["NCCL", "IPC"])
def test_each_step_gets_its_own_copy_of_a_tensor_from_another_actor(ray, stages, pair):
    def bump(tensor):
        return tensor.device.type, tensor.add_(1).sum().item()

    writer, reader = stages[pair]
    with InputNode() as size:
        sent = writer.make.bind(size).with_tensor_transport()
        output = MultiOutputNode([reader.apply.bind(bump, sent) for _ in range(3)])
    with output.compile(get_timeout=MAX_WAIT, overlap_gpu_communication=True) as graph:
        for size in (4, 5):
            found = ray.get(graph.execute(size))
            assert found[0][0] != "cpu" and found == [(found[0][0], 2 * size)] * 3


@pytest.mark.parametrize("transport", ["auto", "shm"])
def test_an_expanded_tensor_on_a_gpu_arrives_expanded(stages, transport):
    with InputNode() as size:
        made = stages[0].apply.bind(lambda n: torch.ones(n, device="cuda").expand(3, n), size)
        made.with_tensor_transport(transport)
        output = stages[1].apply.bind(lambda t: (t.is_cuda, t.stride(), t.sum().item()), made)
    with output.compile(get_timeout=MAX_WAIT) as graph:
        assert graph.execute(4).get() == (True, (0, 1), 12)
