"""Refs, and waiting for them."""

import copy
import itertools
import pickle
import random
import threading
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.dag import InputNode, MultiOutputNode, as_completed, wait
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually


def test_any_number_in_flight_read_in_any_order_and_again(ray, workers):
    with chain(workers[0].echo, workers[1].echo) as graph:
        refs = list(enumerate(graph.execute(n) for n in range(5000)))
        random.Random(0).shuffle(refs)
        assert all(ref.get(MAX_WAIT) == n for n, ref in refs)
        assert ray.get([ref for _, ref in refs]) == [n for n, _ in refs]
    assert refs[0][1].get() == refs[0][0]


def test_work_finishes_with_no_further_call_from_the_driver(ray, workers, gate):
    a, b, c, _ = workers
    with InputNode() as x:
        output = MultiOutputNode([first := a.obey.bind(x), c.record.bind(b.echo.bind(first))])
    with output.compile(max_inflight_executions=1000) as graph:
        kept = [graph.execute(gate), *(graph.execute(n) for n in range(500))]
        for n in range(400):
            graph.execute(n)  # dropping a ref does not block, though the graph is stuck
        gate.open()
        eventually(lambda: len(ray.get(c.history.remote())) == 901)
        assert ray.get(kept[-1]) == [499, 499]


def test_a_time_out_uses_nothing_up(ray, workers, gate):
    with chain(workers[0].obey) as graph:
        ref, later = graph.execute(gate), graph.execute("later")
        for timeout in (0, 0.05):
            with pytest.raises(ray.exceptions.RayChannelTimeoutError, match="execution 0"):
                ray.get(ref, timeout=timeout)
        assert not ref.done() and wait([ref, later], timeout=0.05) == ([], [ref, later])
        gate.open()
        assert (later.get(-1), ref.done(), ref.get(0)) == ("later", True, "passed")


def test_each_thread_gets_its_own_answers(workers):
    with InputNode() as x:
        output = MultiOutputNode([workers[0].echo.bind(x), workers[1].collect.bind(x)])

    def client(name):
        for batch in range(30):
            sent = [(name, batch, i) for i in range(1 + batch % 7)]
            for value, refs in zip(sent, [graph.execute(value) for value in sent], strict=True):
                assert [ref.get(MAX_WAIT) for ref in refs] == [value, ((value,), {})]

    with output.compile() as graph, ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))


def test_many_threads_may_wait_for_one_ref(workers, gate):
    with chain(workers[0].obey, workers[1].collect) as graph, ThreadPoolExecutor(8) as pool:
        ref = graph.execute(gate)
        waiters = [pool.submit(ref.get, MAX_WAIT) for _ in range(8)]
        gate.wait_until_reached()
        gate.open()
        assert {id(waiter.result()) for waiter in waiters} == {id(ref.get())}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_ref_cannot_be_copied(workers, duplicate):
    with chain(workers[0].echo) as graph, pytest.raises(ValueError, match=r"ref\.get\(\)"):
        duplicate(graph.execute(1))


def test_wait_and_as_completed_span_graphs(workers, gate):
    with chain(workers[0].obey) as slow, chain(workers[1].obey) as quick:
        stuck, fine, failed = slow.execute(gate), quick.execute(1), quick.execute(KeyError())
        assert wait([stuck, failed, fine], num_returns=2) == ([failed, fine], [stuck])
        assert wait([stuck, failed, fine]) == ([failed], [stuck, fine])
        with pytest.raises(TimeoutError, match="1 result"):
            list(as_completed([stuck, fine], timeout=0.05))
        finishing = as_completed([stuck, fine], timeout=MAX_WAIT)
        assert next(finishing) is fine
        gate.open()
        assert list(finishing) == [stuck]


def test_wait_refuses_what_ray_wait_refuses(workers):
    with chain(workers[0].echo) as graph:
        ref = graph.execute(1)
        assert wait([]) == ([], [])
        for refs, options, error, text in [
            (ref, {}, TypeError, "list of refs"),
            ([1], {}, TypeError, "not 1"),
            ([ref, ref], {}, ValueError, "twice"),
            ([ref], {"num_returns": 2}, ValueError, "num_returns"),
            ([ref], {"num_returns": 0}, ValueError, "num_returns"),
            ([ref], {"timeout": -2}, ValueError, "timeout"),
        ]:
            with pytest.raises(error, match=text):
                wait(refs, **options)


def test_map_is_ordered_and_takes_little_from_an_endless_source(workers):
    source = itertools.count()
    with chain(workers[0].echo, workers[1].echo) as graph:
        assert list(itertools.islice(graph.map(source), 1000)) == list(range(1000))
        assert next(source) <= 1008
        assert list(graph.map([])) == []


def test_map_keeps_the_pipeline_full(ray, workers, gate):
    a, b, *_ = workers
    with chain(a.record, b.obey) as graph, ThreadPoolExecutor(1) as pool:
        results = pool.submit(list, graph.map([gate, 1, 2, 3], window=4))
        eventually(lambda: len(ray.get(a.history.remote())) == 4)
        gate.open()
        assert results.result() == ["passed", 1, 2, 3]


def test_map_yields_what_came_before_an_error(workers):
    def source():
        yield from (1, 2)
        raise OSError("the source broke")

    with InputNode() as x:
        output = MultiOutputNode([workers[0].obey.bind(x)])
    with output.compile(max_inflight_executions=2) as graph:
        for inputs, error in ((source(), OSError), ([1, 2, KeyError(), 4], KeyError)):
            found = []
            with pytest.raises(error):
                found.extend(graph.map(inputs))
            assert found == [[1], [2]]


def test_drain_and_leaving_the_block_wait_for_submitted_work(ray, workers, gate):
    with chain(workers[0].obey, workers[1].record, teardown_timeout=0) as graph:
        graph.drain()
        graph.execute(gate)
        with pytest.raises(TimeoutError):
            graph.drain(timeout=0.05)
        opener = threading.Timer(0.3, gate.open)
        opener.start()
    opener.join()
    assert ray.get(workers[1].history.remote()) == ["passed"]


def test_paused_drains_and_holds_other_callers(ray, workers):
    a = workers[0]
    with chain(a.record) as graph, ThreadPoolExecutor(1) as pool:
        for n in range(100):
            graph.execute(n)
        with graph.paused():
            with graph.paused():
                held = pool.submit(graph.execute, "after")
            assert not futures.wait([held], 0.2).done
            ray.get(a.record.remote("swap"))
            with pytest.raises(RuntimeError, match="this thread has paused the graph"):
                graph.execute("would hang")
        assert held.result().get(MAX_WAIT) == "after"
    assert ray.get(a.history.remote()) == [*range(100), "swap", "after"]


def test_as_completed_keeps_no_result_that_it_has_yielded(workers):
    with chain(workers[0].echo) as graph:
        seen = []
        for ref in as_completed(graph.execute(np.ones(3)) for _ in range(30)):
            seen.append(weakref.ref(ref.get(MAX_WAIT)))
            assert [value() for value in seen[:-1]] == [None] * (len(seen) - 1)
        assert len(seen) == 30


def test_a_ref_prints_its_graphs_id(workers):
    with chain(workers[0].echo) as graph:
        ref = graph.execute(1)
        assert str(ref) == repr(ref) == f"CompiledDAGRef({graph.get_id()}, execution=0, output=0)"
