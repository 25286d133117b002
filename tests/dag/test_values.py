"""Values through whole graphs, and the memory that they take."""

import gc
import time

import numpy as np
import pytest
import torch

from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain
from tests.support.faults import larger_than_any_machine
from tests.support.leaks import eventually

MB = 1 << 20
IDLE_SECONDS = "tensorwire.channels.transport.shm.memory.IDLE_SECONDS"


@pytest.mark.parametrize("hint", [None, "auto", "shm"])
def test_tensors_cross_with_or_without_a_hint(workers, hint):
    tensors = [
        torch.arange(6).to(torch.bfloat16),
        torch.tensor(2.5, dtype=torch.float16),
        torch.arange(6) > 2,
        torch.arange(300_000.0).view(500, 600).T,
    ]
    with InputNode() as x:
        middle = workers[0].echo.bind(x)
        output = workers[1].echo.bind(middle.with_tensor_transport(hint) if hint else middle)
    with output.compile() as graph:
        for tensor in tensors:
            bare, nested = graph.execute(tensor), graph.execute({"a": tensor, "b": [tensor]})
            assert nested.get(MAX_WAIT)["a"] is nested.get()["b"][0]
            torch.testing.assert_close((bare.get(), nested.get()["a"]), (tensor, tensor))


@pytest.mark.parametrize("size", [1 << 10, 100 << 10, MB])
def test_held_results_stay_right_and_never_block_the_graph(workers, size):
    with InputNode() as n:
        output = workers[0].apply.bind(lambda n: {"scores": np.full(size // 4, n, "f4")}, n)
    with output.compile() as graph:
        held = [graph.execute(n).get(MAX_WAIT)["scores"] for n in range(150)]
    for n, scores in enumerate(held):
        scores += 1
        assert (scores == n + 1).all()


@pytest.mark.parametrize("size", [1 << 10, 100 << 10, MB])
def test_no_reader_sees_anothers_changes(workers, size):
    def scribble(array):
        array += 1
        return int(array.sum())

    a, b, c, _ = workers
    with InputNode() as x:
        shared = a.echo.bind(x)
        first = b.apply.bind(scribble, shared)
        output = MultiOutputNode([shared, first, c.apply.bind(scribble, shared).after(first)])
    with output.compile() as graph:
        sent = np.zeros(size, np.uint8)
        refs = graph.execute(sent)
        sent[:] = 9
        assert [int(np.sum(ref.get(MAX_WAIT))) for ref in refs] == [0, size, size]


def test_constants_are_writable_snapshots(workers):
    weights = np.zeros(100_000)
    with InputNode() as x:
        output = workers[0].apply.bind(lambda w, x: np.add(w, x, out=w)[0], weights, x)
    with output.compile() as graph:
        weights[:] = 50
        assert [graph.execute(1).get(MAX_WAIT) for _ in range(2)] == [1, 2]


@pytest.mark.usefixtures("frequent_ticks")
def test_memory_follows_the_largest_message_and_falls_back(workers, monkeypatch):
    with InputNode() as blob:
        output = workers[0].apply.bind(len, blob)
    with output.compile() as graph:
        for step in range(300):
            size = 2_000_000 + 2_000 * step
            assert graph.execute(b"x" * size).get(MAX_WAIT) == size
        assert 2 * MB < leaks.shared_bytes() < 20 * MB
        monkeypatch.setattr(IDLE_SECONDS, 0.1)
        eventually(lambda: graph.execute(b"small").get(MAX_WAIT) and leaks.shared_bytes() < MB)


@pytest.mark.usefixtures("frequent_ticks")
def test_results_that_nobody_reads_give_their_memory_back(workers, monkeypatch, patch_in):
    with chain(workers[0].echo, workers[1].echo) as graph:
        graph.execute(np.ones(50 * MB, np.uint8))
        assert leaks.shared_bytes() > 50 * MB
        monkeypatch.setattr(IDLE_SECONDS, 0.1)
        for actor in workers[:2]:
            patch_in(actor, IDLE_SECONDS, 0.1)
        eventually(lambda: leaks.shared_bytes() < MB)


@pytest.mark.usefixtures("frequent_ticks")
def test_buffer_size_bytes_keeps_that_much_ready_and_limits_nothing(workers, monkeypatch):
    monkeypatch.setattr(IDLE_SECONDS, 0.1)
    with InputNode() as blob:
        output = workers[0].apply.bind(len, blob)
    with output.compile(_buffer_size_bytes=4e6) as graph:
        for size in (4_000_000, 40_000_000):
            assert graph.execute(bytes(size)).get(MAX_WAIT) == size
        eventually(lambda: leaks.shared_bytes() < 10 * MB)
        assert leaks.shared_bytes() > 4_000_000


def test_after_teardown_each_held_value_keeps_only_its_own_memory(workers):
    with chain(workers[0].echo) as graph:
        results = [graph.execute(np.full(8 * MB, n, np.uint8)).get(MAX_WAIT) for n in range(5)]
        unread = graph.execute(np.full(8 * MB, 5, np.uint8))
    results.append(unread.get())
    del unread
    while results:
        eventually(lambda: leaks.shared_bytes() // (8 * MB) == len(results))
        assert (results.pop() == len(results)).all()
    assert leaks.shared_bytes() == 0


def test_a_value_is_freed_after_its_last_step(workers):
    def make(_):
        import weakref

        array = np.zeros(8)
        return array, weakref.ref(array)

    a = workers[0]
    with InputNode() as x:
        array, weak = a.apply.options(num_returns=2).bind(make, x)
        output = a.apply.bind(lambda weak, _: weak() is None, weak, a.apply.bind(len, array))
    with output.compile() as graph:
        assert graph.execute(0).get(MAX_WAIT) is True


def test_python_memory_stays_flat(workers):
    with chain(workers[0].echo) as graph:

        def objects_after(executions):
            for n in range(executions):
                graph.execute({"dropped": n})
                graph.execute([n]).get(MAX_WAIT)
            gc.collect()
            return len(gc.get_objects()), leaks.shared_bytes()

        (objects, shared), (objects_later, shared_later) = objects_after(100), objects_after(20_000)
    assert objects_later < objects + 2000 and shared_later == shared


def test_an_idle_graph_sleeps(ray, workers):
    def steps_thread_seconds(_):
        import threading

        (thread,) = [t for t in threading.enumerate() if t.name == "tensorwire-steps"]
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))

    with chain(workers[0].echo) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
        before = ray.get(workers[0].__ray_call__.remote(steps_thread_seconds))
        time.sleep(1.1)  # past a tick of housekeeping
        assert ray.get(workers[0].__ray_call__.remote(steps_thread_seconds)) < before + 0.02


def is_stored(ray, object_id):
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    return object_id in {key.decode() if isinstance(key, bytes) else key for key in counts}


def test_references_arrive_as_themselves(ray, workers):
    a, b, c, _ = workers
    constant = ray.put("constant")
    with InputNode() as x:
        output = b.collect.bind(a.echo.bind(x), a.apply.bind(lambda: ray.put("made")), constant)
    with output.compile() as graph:
        unread = graph.execute({"ref": ray.put("sent"), "actor": c})
    (sent, made, bound), _ = unread.get()
    assert ray.get([sent["ref"], made, bound]) == ["sent", "made", "constant"]
    assert ray.get(sent["actor"].echo.remote(1)) == 1


@pytest.mark.parametrize("ending", ["killed", "torn down and killed"])
def test_an_unread_results_references_outlive_the_actor_that_sent_them(ray, spawn, workers, ending):
    """The actor keeps its copies, so Ray has not heard of any other holder from it."""
    sender, payload = spawn(), ray.put("kept")
    object_id, pid = payload.hex(), ray.get(sender.pid.remote())
    graph = chain(sender.record)
    unread = graph.execute([payload, workers[0]])
    del payload
    eventually(lambda: unread.done() and unread._entry.replies[0].references)
    graph.teardown(kill_actors=True) if ending != "killed" else ray.kill(sender)
    eventually(lambda: graph.is_teardown and pid not in leaks.family())
    ref, actor = unread.get()
    assert ray.get([ref, actor.echo.remote(1)], timeout=MAX_WAIT) == ["kept", 1]
    ref = unread = None
    eventually(lambda: gc.collect() >= 0 and not is_stored(ray, object_id))


def test_references_that_a_killed_actor_never_received_are_freed(ray, spawn, workers, gate):
    stuck, payload = spawn(), ray.put(1)
    object_id, graph = payload.hex(), chain(workers[0].echo, stuck.obey)
    graph.execute(gate), graph.execute([payload])
    del payload
    gate.wait_until_reached()
    ray.kill(stuck)
    eventually(lambda: gc.collect() >= 0 and not is_stored(ray, object_id))


@pytest.mark.parametrize("read_by", [(), (0, 2, 3)], ids=["driver", "actors"])
def test_object_refs_in_a_result_that_finds_no_memory_are_freed(ray, workers, read_by):
    """On several nodes it is the readers' hosts that refuse it, and one has two readers."""
    with InputNode() as refs:
        result = workers[1].apply.bind(lambda refs: [refs, larger_than_any_machine()], refs)
        outputs = [workers[index].apply.bind(len, result) for index in read_by]
    with MultiOutputNode(outputs or [result]).compile() as graph:
        payload = ray.put(np.ones(MB))
        object_id = payload.hex()
        with pytest.raises(MemoryError, match="are left under"):
            graph.execute([payload])[0].get(MAX_WAIT)
        assert is_stored(ray, object_id)
        del payload
        eventually(lambda: gc.collect() >= 0 and not is_stored(ray, object_id))


@pytest.mark.parametrize("fate", ["read", "dropped", "refused"])
def test_object_refs_sent_through_a_graph_are_freed(ray, workers, fate):
    with chain(workers[0].echo, workers[1].echo, max_inflight_executions=1) as graph:
        payload = ray.put(np.ones(MB))
        object_id = payload.hex()
        if fate == "refused":
            in_flight = graph.execute(0)
            with pytest.raises(ray.exceptions.RayCgraphCapacityExceeded):
                graph.execute([payload])
            assert in_flight.get(MAX_WAIT) == 0
        elif fate == "read":
            assert ray.get(graph.execute([payload]).get(MAX_WAIT)[0]).sum() == MB
        else:
            graph.execute([payload])
        assert is_stored(ray, object_id)
        del payload
        eventually(lambda: gc.collect() >= 0 and not is_stored(ray, object_id))
