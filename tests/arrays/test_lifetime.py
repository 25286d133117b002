"""When chunks, graphs, threads and actors go."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import distributed_array, split
from tensorwire.arrays.run import interpreter, store, sweeper
from tests.support import leaks, scripts
from tests.support.actors import MAX_WAIT, Worker
from tests.support.leaks import eventually

DATA = np.arange(48.0).reshape(8, 6)


def inside(actor, function):
    """By a plain Ray call, which tells the actor of no garbage."""
    import ray

    return ray.get(actor.__ray_call__.remote(lambda _: function()), timeout=MAX_WAIT)


def _tables():
    return [table for one in list(store._stores.values()) for table in list(one.tables.values())]


def held(actors):
    """How many arrays each actor has."""
    return [inside(actor, lambda: len(_tables())) for actor in actors]


def by_rows(actors, data=DATA):
    return distributed_array(data, split(data.shape, actors))


def by_columns(actors, data=DATA):
    return distributed_array(data, split(data.shape, actors, 1))


@pytest.fixture
def pair(actors):
    eventually(lambda: held(actors[:2]) == [0, 0])
    return actors[:2]


@pytest.fixture
def no_collector():
    """What is freed must not depend on a pass of the cycle collector."""
    gc.disable()
    yield
    gc.enable()


def test_chunks_go_with_the_last_view_and_with_no_further_call(pair, no_collector):
    kept, x = by_rows(pair), by_rows(pair)
    view = x[1:].T
    del x
    np.testing.assert_array_equal((view + 0).get(), DATA[1:].T)
    eventually(lambda: held(pair) == [2, 2])
    del view
    eventually(lambda: held(pair) == [1, 1])
    np.testing.assert_array_equal(kept.get(), DATA)


def test_the_next_operation_frees_chunks_without_the_sweeper(pair, monkeypatch):
    monkeypatch.setattr(sweeper, "_send_garbage", lambda device: None)
    x = by_rows(pair)
    for _ in range(20):
        x = x + 1
    assert held(pair) == [2, 2]
    x += 1
    assert held(pair) == [1, 1]


def test_arrays_in_cycles_are_freed(pair):
    kept, cycle = by_rows(pair), [by_rows(pair)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    eventually(lambda: held(pair) == [1, 1])
    cycle = [kept]
    cycle.append(cycle)
    del cycle, kept
    gc.collect()
    eventually(lambda: held(pair) == [0, 0])
    np.testing.assert_array_equal(by_rows(pair).get(), DATA)


def test_a_device_keeps_nothing_of_arrays_that_only_passed_it(pair, no_collector):
    left, right = (distributed_array(DATA, {actor: ()}) for actor in pair)
    for _ in range(5):
        (left + 1).reshard(right.index_map)
        by_rows(pair).sum(axis=0) + left  # has several exchanges
    eventually(lambda: held(pair) == [1, 1])


def test_failed_operations_leave_nothing(pair, no_collector):
    class Unloadable:
        def __reduce__(self):
            return int, ("cannot load",)

        def __call__(self, a, b):
            return a

    def fail_on_later_rows(a, b):
        if a.max() > 40:
            raise ValueError("too large")
        return a + b

    x, y = by_rows(pair), by_columns(pair)
    for kernel in (fail_on_later_rows, Unloadable()):
        x.copy()  # garbage, of which the failing operation tells the actors
        with pytest.raises(ValueError, match=r"too large|cannot load"):
            arrays.apply(kernel, x, y.change_mode("sum"), dtype=float)
        eventually(lambda: held(pair) == [2, 2])
    kind = interpreter.Interpreter
    for actor in pair:
        assert not inside(actor, lambda: any(type(one) is kind for one in gc.get_objects()))


def test_memory_stays_flat_in_a_compiled_loop(pair, no_collector):
    data = np.ones((256, 256))
    step = arrays.compile(lambda u, rate: (u + u.T) * rate + u.mean(axis=0) * 0)
    u = step(by_rows(pair, data), 0.5)
    inside(pair[0], tracemalloc.start)
    try:
        for _ in range(200):
            u = step(u, 0.5)
        _, peak = inside(pair[0], tracemalloc.get_traced_memory)
    finally:
        inside(pair[0], tracemalloc.stop)
    assert peak < 10 * data.nbytes and leaks.shared_bytes() < 40 * data.nbytes
    eventually(lambda: held(pair) == [1, 1])
    np.testing.assert_array_equal(u.get(), data)


def test_arrivals_wait_as_partial_updates_until_they_are_read(pair):
    def waiting():
        chunks = [chunk for table in _tables() for chunk in table.values()]
        return [len(chunk.updates) for chunk in chunks if type(chunk) is store.Placeholder]

    x = by_rows(pair)
    y = x.reshard(split(DATA.shape, pair, 1))
    x += 1
    assert [inside(actor, waiting) for actor in pair] == [[1], [1]]
    np.testing.assert_array_equal(y[:, 0].get(), DATA[:, 0])
    assert [inside(actor, waiting) for actor in pair] == [[], [1]]
    np.testing.assert_array_equal(y.get(), DATA)


def test_the_last_array_takes_our_graphs_threads_and_hold_on_the_actor(
    local_cluster, pair, no_collector
):
    actor = local_cluster.remote(num_cpus=0)(Worker).remote()
    pid = local_cluster.get(actor.pid.remote())
    x = by_rows([pair[0], actor])
    del actor
    y = arrays.compile(lambda a: a.T @ a)(x) + x[:6].T
    np.testing.assert_array_equal(y.get(), DATA.T @ DATA + DATA[:6].T)
    del x, y
    eventually(lambda: not leaks.our_threads() and not inside(pair[0], leaks.our_threads))
    eventually(lambda: not os.path.exists(f"/proc/{pid}"), 20)
    assert inside(pair[0], lambda: len(store._stores)) == 0


def test_a_loop_that_drops_every_array_does_not_compile_again(pair, monkeypatch):
    monkeypatch.setattr(sweeper, "LINGER_SECONDS", 1.0)
    anchors = {by_rows(pair)._chunked.layout.devices[0].anchor.get_id() for _ in range(20)}
    assert len(anchors) == 1


def test_nothing_wakes_while_arrays_are_idle(pair):
    x = by_rows(pair) + 1
    (thread,) = [one for one in threading.enumerate() if one.name == "tensorwire-arrays"]

    def is_still_for_a_while():
        status = Path(f"/proc/self/task/{thread.native_id}/status")
        before = status.read_text().partition("voluntary_ctxt_switches")[2]
        time.sleep(1)
        return status.read_text().endswith(before)

    eventually(is_still_for_a_while)
    np.testing.assert_array_equal(x.get(), DATA + 1)


ALMOST_DUE = """
    from types import SimpleNamespace
    from tensorwire.arrays.run import sweeper

    sweeper.time = SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda _: None)
    waiting = sweeper._Sweeper()
    waiting._lingering = {"device": 1e-9}
    for _ in range(20_000):
        sweeper._collected.put("collected")
        assert waiting._wait() == ["collected"]
        assert waiting._wait() == []
"""


def test_the_sweeper_does_not_oversleep_a_device_whose_time_is_almost_up():
    scripts.run_forked(ALMOST_DUE, timeout=MAX_WAIT)


DOOMED_DRIVER = """
    import sys
    from tensorwire import arrays

    x = arrays.ones(100_000, {ray.get_actor("array holder"): ()})
    print("ready", flush=True)
    sys.stdin.read()
"""


def test_a_detached_actor_frees_the_chunks_of_a_dead_driver(local_cluster, tmp_path):
    options = {"num_cpus": 0, "name": "array holder", "lifetime": "detached"}
    holder = local_cluster.remote(Worker).options(**options).remote()
    command = [
        sys.executable,
        scripts.write(tmp_path, scripts.joining(local_cluster), DOOMED_DRIVER),
    ]
    try:
        ours = arrays.ones(3, {holder: ()})
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
            assert b"ready\n" in driver.stdout
            assert held([holder]) == [2]
            driver.kill()
        eventually(lambda: held([holder]) == [1])
        assert ours.sum().item() == 3
    finally:
        local_cluster.kill(holder)


FORK_RESTART_EXIT = """
    import gc, os, warnings
    import pytest
    from tensorwire import arrays
    from tensorwire.dag.errors import GraphClosedError

    double = arrays.compile(lambda a: a * 2)
    x = arrays.ones(4, {0: ()})
    y = double(x)
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
    if (child := os.fork()) == 0:
        try:
            for use in (x.get, lambda: double(x)):
                with pytest.raises(GraphClosedError, match="forked child"):
                    use()
            del y
            gc.collect()
            arrays.stop_workers()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (x + y).sum().item() == 12

    ray.shutdown()
    for use in (x.get, lambda: x + 1, lambda: double(x)):
        with pytest.raises(GraphClosedError, match="ray.shutdown"):
            use()
    with pytest.raises(RuntimeError, match="call ray.init"):
        arrays.ones(4, {0: ()})
    del y
    assert x.devices == [0] and not ray.is_initialized()

    connect()
    z = double(arrays.ones(4, {0: ()}))
    assert z.sum().item() == 8
    with pytest.raises(GraphClosedError, match="ray.shutdown"):
        z + x
    print("exits with live arrays")
"""


@pytest.mark.long
@pytest.mark.parametrize("has_own_ray", [False, pytest.param(True, marks=pytest.mark.long)])
def test_fork_shutdown_a_new_ray_and_exit(local_cluster, tmp_path, has_own_ray):
    connect = scripts.OWN_RAY if has_own_ray else scripts.joining(local_cluster)
    start = f"def connect():\n{textwrap.indent(connect, '    ')}connect()\nimport ray\n"
    program = scripts.write(tmp_path, start, FORK_RESTART_EXIT)
    environment = {k: v for k, v in os.environ.items() if k != "RAY_ENABLE_AUTO_CONNECT"}
    done = subprocess.run(
        [sys.executable, program], capture_output=True, text=True, timeout=250, env=environment
    )
    assert done.returncode == 0 and "exits with live arrays" in done.stdout, done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
