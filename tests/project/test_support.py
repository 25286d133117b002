"""The tests' own tools, where a fault would make other tests check less."""

import os
import socket
import sys
import threading

import pytest

from tensorwire.channels import Channel
from tests.support import leaks, ray_workers, scripts
from tests.support.actors import Worker
from tests.support.plain_cluster import PlainActor


def _surroundings(_instance):
    return os.environ.get("A_TESTS_OWN"), os.getcwd(), "torch" in sys.modules


def test_a_child_has_the_surroundings_of_its_start_and_not_the_fork_servers(monkeypatch, tmp_path):
    PlainActor(Worker).end()
    monkeypatch.setenv("A_TESTS_OWN", "value")
    monkeypatch.chdir(tmp_path)
    actor = PlainActor(Worker)
    try:
        assert actor.run(_surroundings) == ("value", str(tmp_path), True)
    finally:
        actor.end()


def test_a_forked_script_prints_and_fails_as_a_program_does():
    greet = "import atexit, sys\natexit.register(print, 'bye')\nprint(__name__, *sys.argv[1:])"
    assert scripts.run_forked(greet, 1, "two") == "__main__ 1 two\nbye\n"
    with pytest.raises(AssertionError, match=r"(?s)exit status 1.*ZeroDivisionError"):
        scripts.run_forked("1 / 0")
    with pytest.raises(AssertionError, match="exit status 3"):
        scripts.run_forked("raise SystemExit(3)")


def test_a_program_that_hangs_fails_with_what_it_printed():
    with pytest.raises(AssertionError, match=r"timed out.*\n42\n"):
        scripts.run("-c", "echo $((6 * 7)); exec sleep 600", python="sh", timeout=2)


def test_the_leak_check_sees_threads_descriptors_and_shared_memory():
    before, done = leaks.snapshot(), threading.Event()
    thread = threading.Thread(target=done.wait, name="stray")
    thread.start()
    eventfd = os.eventfd(0)
    assert leaks.wait_for_release(before, 0) == {"thread stray": 1, "anon_inode:[eventfd]": 1}
    with Channel():
        assert f"arena mapping in {os.getpid()}" in leaks.wait_for_release(before, 0)
    os.close(eventfd)
    done.set()
    thread.join()


def test_the_leak_check_sees_each_end_of_a_tcp_connection_even_with_no_object():
    before = leaks.snapshot()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert leaks.wait_for_release(before, 0) == {"TCP socket": 1}
        ends = [socket.create_connection(listener.getsockname()).detach()]
        ends.append(listener.accept()[0].detach())
    assert leaks.wait_for_release(before, 0) == {"TCP socket": 2}
    for end in ends:
        os.close(end)


def _hold_a_channel(instance):
    instance.channel = Channel()


def test_the_leak_check_sees_a_child_that_was_idle_at_its_last_look():
    actor = PlainActor(Worker)
    try:
        actor.call("echo", None)
        before = leaks.snapshot()
        actor.run(_hold_a_channel)
        assert f"arena mapping in {actor.process.pid}" in leaks.wait_for_release(before, 0)
    finally:
        actor.end()


@pytest.mark.long
def test_the_leak_check_sees_an_actors_memory_and_not_rays_connection_to_it(local_cluster):
    def sockets():
        return {target for target in leaks.descriptors().values() if target.startswith("socket")}

    ray, before, sockets_before = local_cluster, leaks.snapshot(), sockets()
    actor = ray.remote(Worker).remote()
    pid = ray.get(actor.pid.remote())
    assert sockets() - sockets_before and not leaks.wait_for_release(before, 0)
    ray.get(actor.__ray_call__.remote(_hold_a_channel))
    assert f"arena mapping in {pid}" in leaks.wait_for_release(before, 0)
    ray.kill(actor)


@pytest.mark.parametrize("options", [{}, ray_workers.FRESH], ids=["forked", "fresh"])
def test_an_actor_has_imported_nothing_and_ends_when_killed(local_cluster, options):
    def look():
        imported = {"torch", "tensorwire"} & set(sys.modules)
        return imported, os.getppid() != int(os.environ["RAY_RAYLET_PID"]), os.getpid()

    ray = local_cluster
    actor = ray.remote(Worker).options(**options).remote()
    imported, is_forked, pid = ray.get(actor.obey.remote(look))
    assert not imported
    assert is_forked == (not options and not os.environ.get("FRESH_RAY_WORKERS"))
    ray.kill(actor)
    leaks.eventually(lambda: pid not in leaks.family())
