"""Dead actors, kernels that raise, Ctrl-C and threads."""

import gc
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tensorwire import arrays
from tensorwire.arrays import distributed_array, split
from tensorwire.arrays.run import eager
from tensorwire.dag import CompiledDAGRef, DAGContext
from tests.arrays.test_lifetime import DATA, by_columns, by_rows, held
from tests.dag import test_interrupts
from tests.support.actors import MAX_WAIT, Gate, Worker
from tests.support.leaks import eventually

ActorDiedError = pytest.importorskip("ray.exceptions").ActorDiedError


@pytest.fixture
def spawn(local_cluster):
    started = []

    def start(**options):
        started.append(local_cluster.remote(num_cpus=0, **options)(Worker).remote())
        return started[-1]

    yield start
    for actor in started:
        local_cluster.kill(actor)


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    gate.open()


def test_every_use_of_a_killed_actor_raises_and_survivors_go_on(local_cluster, actors, spawn):
    survivor, victim = actors[0], spawn()
    x, y = by_rows([survivor, victim]), by_columns([survivor, victim])
    safe = by_rows(actors[:2])
    add = arrays.compile(lambda a, b: a + b)
    add(x, y)
    local_cluster.kill(victim)
    eventually(lambda: add.graph.is_teardown)
    uses = [x.get, x.sum, lambda: x + y, lambda: add(x, y), lambda: add(y, x), lambda: safe + x]
    for use in [*uses, lambda: by_rows([victim]), lambda: by_rows([actors[2], victim])]:
        with pytest.raises(ActorDiedError):
            use()
    np.testing.assert_array_equal(add(safe, x[:1]).get(), DATA + DATA[:1])
    np.testing.assert_array_equal(x[:4].get(), DATA[:4])
    add.teardown()
    x = y = uses = None
    gc.collect()  # Ray's own errors hold their tracebacks in cycles
    eventually(lambda: held([survivor]) == [1])


@pytest.mark.parametrize(
    "wrap", [lambda function: function, arrays.compile], ids=["eager", "compiled"]
)
def test_a_death_in_the_middle_raises_while_a_survivor_is_still_busy(
    local_cluster, actors, spawn, gate, wrap
):
    def stall(a):
        gate.pass_through()
        return a

    survivor, victim = actors[0], spawn()
    pid = local_cluster.get(victim.pid.remote())
    x, safe = by_rows([survivor, victim]), by_rows([survivor])
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(wrap(lambda a: a.T @ arrays.apply(stall, a, dtype=float)), x)
        try:
            gate.wait_until_reached()
            os.kill(pid, signal.SIGKILL)
            assert isinstance(call.exception(MAX_WAIT), ActorDiedError)
        finally:
            gate.open()
    np.testing.assert_array_equal((safe + 1).get(), DATA + 1)


@pytest.mark.long
def test_a_restarted_actor_takes_new_arrays_and_its_old_ones_raise(local_cluster, actors, spawn):
    devices = [actors[0], spawn(max_restarts=1)]
    add = arrays.compile(lambda a: a + a.T)
    old = add(by_rows(devices, DATA[:6]))
    with pytest.raises(ActorDiedError):
        old[3:].call_on_chunks(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    new = by_rows(devices, DATA[:6])
    np.testing.assert_array_equal(add(new).get(), DATA[:6] + DATA[:6].T)
    for use in (old.get, lambda: new + old, lambda: add(old)):
        with pytest.raises(ActorDiedError):
            use()


@pytest.mark.parametrize(
    "wrap", [lambda function: function, arrays.compile], ids=["eager", "compiled"]
)
def test_a_kernel_that_raises_on_one_device_leaves_everything_usable(actors, wrap):
    def picky(a):
        if a.max() > 47:
            raise ZeroDivisionError("too large for me")
        return a

    step = wrap(lambda a, b, shift: b + arrays.apply(picky, a + shift, dtype=float))
    x, y = by_rows(actors), by_columns(actors[:3])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="too large for me") as caught:
            step(x, y, 1.0)
        assert "in picky" in str(caught.value)
        np.testing.assert_array_equal(step(x, y, 0.0).get(), 2 * DATA)


def test_stop_workers_lets_an_operation_that_has_begun_finish(actors, gate):
    def stall(a):
        gate.pass_through()
        return a + 1

    x, copy = by_rows([0]), by_rows(actors[:1])
    update = arrays.compile(lambda a, out: np.copyto(out, arrays.apply(stall, a, dtype=float)))
    with ThreadPoolExecutor(2) as pool:
        try:
            call = pool.submit(update, x, copy)
            gate.wait_until_reached()
            stopping = pool.submit(arrays.stop_workers)
            assert not wait([stopping], 0.2).done
        finally:
            gate.open()
        stopping.result(MAX_WAIT)
        call.result(MAX_WAIT)
    np.testing.assert_array_equal(copy.get(), DATA + 1)


def test_only_the_error_of_an_interrupted_operation_is_logged(actors, caplog, monkeypatch):
    def fail(a):
        raise ZeroDivisionError("nobody hears this")

    def interrupt(_ref):
        raise KeyboardInterrupt

    x = by_rows(actors[:2])
    with pytest.raises(ZeroDivisionError):
        arrays.apply(lambda a: 1 // 0, x, out=x)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompiledDAGRef, "get", interrupt)
        arrays.apply(fail, x, out=x)
    np.testing.assert_array_equal(x.get(), DATA)
    eventually(lambda: (gc.collect(), "nobody hears this" in caplog.text)[1])
    assert "by zero" not in caplog.text


def test_time_outs_for_the_users_graphs_do_not_limit_operations(actors, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_GET_TIMEOUT", "0")
    assert DAGContext.get_current().get_timeout == 0
    np.testing.assert_array_equal((by_rows(actors) + by_columns(actors)).get(), 2 * DATA)


def interrupts(monkeypatch, names, action, step=1):
    """Runs `action` with Ctrl-C at each place in these modules in turn, and yields after each."""
    folder = Path(arrays.__file__).parent
    files = [str(file) for name in names.split() for file in folder.glob(f"*/{name}.py")]
    assert len(files) == len(names.split())
    monkeypatch.setattr(test_interrupts, "OURS", tuple(files))
    for at in itertools.count(0, step):
        was_interrupted = test_interrupts.interrupted(action, at, anywhere=False)
        yield
        if not was_interrupted:
            assert at > 20
            return


def add_in_place(target, terms):
    target += terms  # they are combined, then sent on, and then added


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_interrupted_update_is_done_wholly_or_not_at_all(actors, monkeypatch, is_compiled):
    devices = actors[:2]
    x = distributed_array(np.zeros((4, 2)), {devices[0]: slice(3), devices[1]: slice(1, 4)})
    terms = distributed_array(np.ones((4, 2)), dict.fromkeys(devices, ()), "sum")
    update = arrays.compile(add_in_place) if is_compiled else add_in_place
    update(x, terms)
    counts = [1]
    for _ in interrupts(monkeypatch, "eager graphs sweeper compiled", lambda: update(x, terms)):
        (count,) = np.unique(list(x.all_chunks().values()))
        counts.append(count)
    assert set(np.diff(counts)) == {0, 1}
    eventually(lambda: held(devices) == [2, 2])


def test_an_interrupted_operation_leaks_no_chunks(actors, monkeypatch):
    x, results = by_rows(actors[:2]), []
    double = arrays.compile(lambda a: a * 2)
    double(x)
    names = "eager graphs sweeper compiled script"
    for _ in interrupts(monkeypatch, names, lambda: results.extend([a := x + 1, double(a)])):
        pass
    np.testing.assert_array_equal(results[-1].get(), 2 * DATA + 2)
    results.clear()
    eventually(lambda: held(actors[:2]) == [1, 1])


def test_an_interrupted_trace_does_not_leave_the_thread_tracing(actors, monkeypatch):
    x, made = by_rows(actors[:1]), []

    def first_call():
        made.append(arrays.compile(lambda a: a))
        made[-1](x)

    for _ in interrupts(monkeypatch, "eager compiled", first_call):
        assert eager.tracing.get() is None and np.geterr()["divide"] == "warn"
        assert made == [] or made[-1](x) is x


def test_an_interrupted_first_use_leaves_no_thread_or_graph(actors, monkeypatch):
    made = []
    make = partial(arrays.from_chunks, lambda _: np.ones(2), 2, {actors[0]: ()})
    for _ in interrupts(monkeypatch, "device devices sweeper", lambda: made.append(make())):
        pass
    assert made[-1].sum().item() == 2


def test_many_threads_make_first_use_of_the_same_devices(actors):
    count = 6
    together = threading.Barrier(count)
    mix = arrays.compile(lambda a, b, c: (a + b * c).sum(axis=0))

    def work(number):
        data = DATA + number
        together.wait(MAX_WAIT)
        x = by_rows(actors[:3], data)
        y = by_columns(actors[number % 2 : 3], data)
        for step in range(15):
            x += y
            expected = data * (step + 2) + data * number
            np.testing.assert_array_equal(mix(x, y, float(number)).get(), expected.sum(axis=0))
        return x

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(work, range(count)))
    with arrays.count_traffic() as traffic:
        total = sum(results)
    assert traffic.between_devices == 0  # as the threads agree on one device for each actor
    np.testing.assert_array_equal(total.get(), 16 * sum(DATA + n for n in range(count)))
    del total
    eventually(lambda: held(actors[:3]) == [count] * 3)


def test_threads_that_update_one_array_lose_no_update(actors):
    x = arrays.zeros((4, 4), dict.fromkeys(actors[:2], ()))
    ones = arrays.ones((4, 4), split((4, 4), actors[1:3]))
    updates = [add_in_place, arrays.compile(add_in_place)] * 50
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda update: update(x, ones), updates))
    assert np.unique(list(x.all_chunks().values())) == [100]
