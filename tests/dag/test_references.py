"""ObjectRefs in results, while the driver's background Ray calls lag behind."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels.platform import current_host, ray_ref_registry
from tensorwire.dag.runtime.driver import references
from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually
from tests.support.values import peer


@pytest.fixture
def caught_up(ray):
    """Holds up the background calls until it is set."""
    event = threading.Event()
    current_host().call_in_background(lambda: event.wait(MAX_WAIT))
    yield event
    event.set()


def test_teardown_takes_over_references_before_their_sender_is_killed(
    ray, spawn, caught_up, monkeypatch
):
    """The actor keeps its copy, so Ray has not heard of any other holder from it."""
    monkeypatch.setattr(references, "FETCH_SECONDS", MAX_WAIT)
    sender = spawn()
    pid, graph = ray.get(sender.pid.remote()), chain(sender.record)
    unread = graph.execute([ray.put("kept")])
    graph.drain()
    teardown = threading.Thread(target=graph.teardown, args=(True,))
    teardown.start()
    eventually(graph._session.supervisor.stopped.is_set)
    teardown.join(0.2)
    assert teardown.is_alive()
    caught_up.set()
    teardown.join()
    eventually(lambda: pid not in leaks.family())
    assert ray.get(unread.get(), timeout=MAX_WAIT) == ["kept"]


def test_teardown_gives_up_on_references_that_cannot_be_fetched(
    ray, workers, caught_up, monkeypatch
):
    monkeypatch.setattr(references, "FETCH_SECONDS", 0.05)
    with chain(workers[0].echo) as graph:
        unread = graph.execute([ray.put("kept")])
    assert ray.get(unread.get()) == ["kept"]


def test_a_fetch_that_is_queued_does_not_keep_a_dropped_result(ray, workers, caught_up):
    with chain(workers[0].echo) as graph:
        ref = graph.execute([ray.put(1)])
        eventually(lambda: ref.done() and ref._entry.replies[0].is_wanted)
        message = weakref.ref(ref._entry.replies[0])
        ref = None
        eventually(lambda: message() is None)


def test_releases_that_queue_up_take_one_call(ray, workers, caught_up, monkeypatch):
    """With a call for each, many readers would pin objects faster than one thread frees them."""
    released, ask = [], ray_ref_registry.RayRefRegistry._ask

    def count(registry, job, method, *arguments, **options):
        if method == "release":
            released.append(len(arguments[0]))
        return ask(registry, job, method, *arguments, **options)

    monkeypatch.setattr(ray_ref_registry.RayRefRegistry, "_ask", count)
    with chain(workers[0].echo) as graph:
        for _ in range(5):
            graph.execute([ray.put(1)]).get(MAX_WAIT)
        caught_up.set()
        eventually(lambda: sum(released) >= 5)
    assert max(released) >= 5


def test_a_long_wait_for_the_helper_is_logged(ray, workers, gate, caplog, monkeypatch):
    name = f"references-{ray.get_runtime_context().get_job_id()}"
    with chain(workers[0].echo) as graph, ThreadPoolExecutor(1) as pool:
        graph.execute([ray.put(1)]).get(MAX_WAIT)
        helper = ray.get_actor(name, namespace="tensorwire")
        helper.__ray_call__.remote(lambda _: gate.pass_through())
        gate.wait_until_reached()
        monkeypatch.setattr(ray_ref_registry, "_FIRST_WARNING_SECONDS", 0.05)
        submitting = pool.submit(graph.execute, [ray.put(2)])
        eventually(lambda: "for the helper actor that keeps them" in caplog.text)
        gate.open()
        assert ray.get(submitting.result(MAX_WAIT).get(MAX_WAIT)) == [2]


def ask_for_a_background_call(*_):
    current_host().call_in_background(threading.Event().wait)
    return leaks.our_threads()


def send_a_reference(references, _held):
    current_host().ref_registry.register(references, 1, "namespace")


def test_a_forked_child_makes_no_call_on_its_parents_connections_to_ray(ray):
    with peer([ray.put(1)], "fork") as child:
        assert child(ask_for_a_background_call) == []
        with pytest.raises(RuntimeError, match="forked child cannot use its parent's Ray"):
            child(send_a_reference)
