"""Who a time-out, the stall log and `status` blame."""

import asyncio
import gc
import itertools
import os
import pickle
import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tensorwire.channels.platform import Host
from tensorwire.dag import InputNode, MultiOutputNode, allreduce
from tensorwire.dag.errors import GraphClosedError
from tensorwire.dag.runtime.driver import inquiries, observer, stalls
from tests.dag.helpers import gil_trap
from tests.dag.test_interrupts import interrupted
from tests.hosts.rig import MB, pipeline
from tests.support import scripts
from tests.support.actors import MAX_WAIT, Gate, Worker, chain
from tests.support.faults import in_a_child, stopped
from tests.support.leaks import eventually


@pytest.fixture
def long_answer_timeout(monkeypatch):
    """For tests in which every actor answers, however loaded the machine is."""
    monkeypatch.setattr(observer, "ANSWER_SECONDS", MAX_WAIT)
    monkeypatch.setattr(observer, "_HASTY_SECONDS", MAX_WAIT)


def timeout_of(wait, *args, **kwargs):
    """Not by pytest.raises, whose result would form a cycle that keeps the ref and its value."""
    try:
        wait(*args, **kwargs)
    except TimeoutError as error:
        return str(error)
    pytest.fail("it did not time out")


def blamed(message):
    return re.findall(r"^  (\S+#\d+) \(pid", message, re.MULTILINE)


def states(graph):
    return [actor.state for actor in graph.status().actors]


def culprits(graph):
    return [actor.name for actor in graph.status().culprits]


async def awaiting(ref):
    return await ref


WAITS = {
    "get": lambda ray, graph, ref: ref.get(0.05),
    "ray.get": lambda ray, graph, ref: ray.get(ref, timeout=0.05),
    "await": lambda ray, graph, ref: asyncio.run(awaiting(ref)),
    "drain": lambda ray, graph, ref: graph.drain(0.05),
    "drain_async": lambda ray, graph, ref: asyncio.run(graph.drain_async(0.05)),
    "paused": lambda ray, graph, ref: graph.paused(0.05).__enter__(),
    "execute": lambda ray, graph, ref: [graph.execute(0) for _ in range(10_000)],
    "execute_async": lambda ray, graph, ref: [
        asyncio.run(graph.execute_async(0)) for _ in range(10_000)
    ],
}


def test_every_time_out_names_the_culprit_and_not_its_victims(
    ray, workers, gate, long_answer_timeout
):
    a, b, c, _ = workers
    pid = ray.get(b.pid.remote())
    with chain(a.echo, b.obey, c.echo, get_timeout=0.05, submit_timeout=0.05) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        eventually(lambda: graph.status().actors[0].finished)
        host = re.escape(graph.status().actors[1].host)
        for name, wait in WAITS.items():
            message = timeout_of(wait, ray, graph, ref)
            assert blamed(message) == ["Worker#2"], name
            culprit = rf"\(pid {pid} on {host}\) is running Worker.obey, for [\d.]+ m?s\n"
            assert re.search(culprit, message), name
            assert re.findall(r", in (\w+)", message)[:2] == ["obey", "pass_through"], name
        status = graph.status()
        assert status.actors[2].activity == "waits for Worker.obey from Worker#2"
        assert (status.culprits[0].class_name, status.culprits[0].method) == ("Worker", "obey")
        fed, starved = status.edges[1:3]
        assert (fed.read, fed.queued, starved.written) == (1, fed.written - 1, 0)
        assert f"0 of {starved.capacity}" in repr(status)
        gate.open()
        graph.drain(MAX_WAIT)


def test_a_slow_reader_is_blamed_and_not_the_writer_that_it_blocks(
    workers, gate, tight, long_answer_timeout
):
    with chain(workers[0].obey, workers[1].obey) as graph:
        refs = [graph.execute(order) for order in [lambda: gate, *[lambda: bytes(100_000)] * 9]]
        gate.wait_until_reached()
        blocked = "waits for room to send Worker.obey to Worker#2"
        eventually(lambda: graph.status().actors[0].activity == blocked)
        assert blamed(timeout_of(refs[-1].get, 0.01)) == ["Worker#2"]
        gate.open()


def test_polling_asks_nobody_and_errors_still_pickle(
    workers, gate, monkeypatch, long_answer_timeout
):
    with chain(workers[0].obey, submit_timeout=0) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError, match="held up by") as caught:
            ref.get(0.01)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
        assert pickle.loads(pickle.dumps(status := graph.status())) == status
        asked = []
        monkeypatch.setattr(inquiries.Inquiries, "ask", lambda *args: asked.append(args) or {})
        for wait in (ref.get, graph.drain, lambda _: WAITS["execute"](None, graph, ref)):
            assert "held up" not in timeout_of(wait, 0)
        assert not asked
        gate.open()


def test_a_later_executions_slow_step_is_innocent(workers, new_gate, long_answer_timeout):
    first, second = new_gate(), new_gate()
    with chain(workers[0].obey, workers[1].obey) as graph:
        refs = graph.execute(lambda: first), graph.execute(second)
        first.wait_until_reached(), second.wait_until_reached()
        assert blamed(timeout_of(refs[0].get, 0.01)) == culprits(graph) == ["Worker#2"]
        assert sorted(blamed(timeout_of(refs[1].get, 0.01))) == ["Worker#1", "Worker#2"]
        first.open(), second.open()


def test_the_member_that_is_late_for_a_collective_is_blamed(workers, gate, long_answer_timeout):
    with InputNode() as inp:
        sums = allreduce.bind([actor.obey.bind(inp[n]) for n, actor in enumerate(workers[:3])])
    with MultiOutputNode(sums).compile() as graph:
        refs = graph.execute(np.ones(2), lambda: gate.pass_through() or np.ones(2), np.ones(2))
        eventually(lambda: states(graph) == ["communicating", "running", "communicating"])
        assert blamed(timeout_of(refs[0].get, 0.01)) == ["Worker#2"]
        gate.open()


def test_an_actor_that_is_busy_in_another_graph_says_with_what(workers, gate, long_answer_timeout):
    a, b, *_ = workers
    with chain(a.obey) as other, chain(a.echo, b.echo) as graph:
        other.execute(gate)
        gate.wait_until_reached()
        assert states(graph) == ["idle", "idle"]
        message = timeout_of(graph.execute(1).get, 0.01)
        assert blamed(message) == ["Worker#1"] and states(graph) == ["busy", "waiting"]
        assert "is running Worker.obey in another graph" in message and "pass_through" in message
        gate.open()


class Napper:
    async def nap(self, gate):
        await self.doze(gate)

    async def doze(self, gate):
        gate._reached.touch()
        while not gate._open.exists():
            await asyncio.sleep(0.02)

    async def hog(self, gate):
        gate.pass_through()


def test_an_async_step_shows_what_it_awaits_and_what_blocks_its_loop(
    spawn, new_gate, long_answer_timeout
):
    actor = spawn(Napper)
    step, before, during = new_gate(), new_gate(), new_gate()

    def functions():
        return re.findall(r", in (\w+)", timeout_of(ref.get, 0.01))

    with chain(actor.nap) as graph:
        actor.hog.remote(before)
        before.wait_until_reached()
        ref = graph.execute(step)
        eventually(lambda: functions()[:2] == ["hog", "pass_through"])
        assert "Its event loop is busy in" in graph.status().culprits[0].stack
        before.open()
        step.wait_until_reached()
        eventually(lambda: functions() == ["nap", "doze", "sleep"])
        actor.hog.remote(during)
        during.wait_until_reached()
        assert functions()[:5] == ["nap", "doze", "sleep", "hog", "pass_through"]
        during.open(), step.open()


def test_a_step_that_holds_the_gil_is_seen_from_outside(workers, tmp_path):
    with chain(workers[0].obey, workers[1].echo) as graph, gil_trap(tmp_path) as trap:
        ref = graph.execute(trap)
        eventually(
            lambda: [(a.method, a.answers) for a in graph.status().culprits] == [("obey", 0)]
        )
        message = timeout_of(ref.get, 0.01)
        assert blamed(message) == ["Worker#1"]
        assert re.search("is running Worker.obey, for .* holds the GIL", message)
        if shutil.which("py-spy"):
            assert "hold_the_gil" in eventually(lambda: graph.status().culprits[0].stack)


def test_a_paused_actor_is_seen_from_outside(ray, workers):
    a, b, c, _ = workers
    with chain(a.echo, b.echo, c.echo) as graph, stopped(ray.get(b.pid.remote())):
        ref = graph.execute(1)
        eventually(lambda: graph.status().actors[0].finished)
        message = timeout_of(ref.get, 0.01)
        assert blamed(message) == ["Worker#2"]
        assert "has yet to begin execution 0. Its process is paused" in message
        assert [edge.queued for edge in graph.status().edges] == [0, 1, 0, 0]


def test_a_writer_held_by_a_paused_readers_socket_is_not_blamed(actors, monkeypatch):
    def ask_until_someone_answers(*args):
        """Both are asked, with the real deadline. On a loaded machine the writer can miss it."""
        return eventually(lambda: ask(*args))

    ask = inquiries.Inquiries.ask
    monkeypatch.setattr(inquiries.Inquiries, "ask", ask_until_someone_answers)
    writer, _, reader, _ = actors
    with pipeline(writer, reader, method="obey") as graph:
        with stopped(reader.process.pid):
            ref = graph.execute(partial(bytes, 64 * MB))
            status = eventually(lambda: "to send" in (s := graph.status()).actors[0].activity and s)
            assert [(a.state, a.answers) for a in status.actors] == [
                ("waiting", True),
                ("unknown", False),
            ]
            message = timeout_of(ref.get, 0.2)
            assert blamed(message) == ["Worker#2"] and f"pid {reader.process.pid} on" in message
        # The reader now answers all those questions, too late, and that does no harm.
        assert len(ref.get(MAX_WAIT)) == 64 * MB
        eventually(lambda: states(graph) == ["idle", "idle"])


def test_a_paused_actor_on_another_host_is_seen_by_a_ray_task(ray, workers, gate, patch_in):
    def elsewhere(_host):
        """Ray adds the node's id, which is where the task goes."""
        return replace(placement, machine="elsewhere")

    placement = ray.get(workers[0].obey.remote(lambda: Host().placement()))
    patch_in(workers[0], "tensorwire.channels.platform.Host.placement", elsewhere)
    with chain(workers[0].obey) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        with stopped(placement.pid):
            status = eventually(lambda: (s := graph.status()).actors[0].is_paused and s)
            assert re.search(PAUSED_IN_OBEY, str(status)) and "TCP" in str(status)
            assert graph.stats().bottleneck.label == "Worker.obey"
        gate.open()
        assert ref.get(MAX_WAIT) == "passed"


PAUSED_IN_OBEY = r"held up by\n.*running Worker.obey, for .*Its process is paused"
TWO_NODES = """
    from examples import local_ray
    import ray
    from tests.support.actors import MAX_WAIT, Gate, Worker, chain
    from tests.support.faults import stopped
    from tests.support.leaks import eventually

    cluster = local_ray.start_nodes(2, num_cpus=1)
    actor = ray.remote(num_cpus=0, resources={"node1": 0.1})(Worker).remote()
    gate, pid = Gate("."), ray.get(actor.pid.remote())
    with chain(actor.obey) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        with stopped(pid):
            eventually(lambda: graph.status().actors[0].is_paused)
            print(graph.status())
            assert graph.stats().bottleneck.label == "Worker.obey"
        gate.open()
        assert ref.get(MAX_WAIT) == "passed"
    ray.shutdown()
    cluster.shutdown()
    assert graph.status().actors[0].finished == 1 and not ray.is_initialized()
"""


@pytest.mark.long
def test_a_paused_actor_on_another_node_is_seen_from_its_host(tmp_path):
    program = scripts.write(tmp_path, TWO_NODES.replace('"."', repr(str(tmp_path))))
    printed = scripts.run(program)
    assert re.search(PAUSED_IN_OBEY, printed) and "TCP" in printed


@pytest.mark.usefixtures("frequent_ticks")
def test_the_log_repeats_the_report(workers, gate, caplog, monkeypatch, long_answer_timeout):
    with chain(workers[0].obey, workers[1].echo) as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        caplog.clear()
        monkeypatch.setattr("tensorwire.channels.waiting.FIRST_WARNING_SECONDS", 0.1)
        eventually(lambda: len(caplog.messages) >= 2)
        for message in (*caplog.messages, timeout_of(ref.get, 0.01)):
            assert blamed(message) == ["Worker#1"] and "pass_through" in message
        gate.open()


def test_the_logs_intervals_double_and_begin_again_after_progress(monkeypatch):
    reports, clock = [], SimpleNamespace(now=0)

    def thread(target, args, **_):
        reports.append(args)
        return SimpleNamespace(start=lambda: target(*args))

    monkeypatch.setattr(
        "tensorwire.channels.waiting.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    monkeypatch.setattr(stalls, "threading", SimpleNamespace(Thread=thread))
    watch = stalls.StallWatch(SimpleNamespace(status=lambda: SimpleNamespace(completed=-1)))
    for clock.now in [*range(200), *range(1000, 1100)]:  # the driver was suspended meanwhile
        watch.tick(2, 0)
    for clock.now in range(1100, 1140):
        watch.tick(2, 1)
    for clock.now in range(1140, 2000):
        watch.tick(2, 2)
    assert reports == [(0, 30), (0, 60), (0, 120), (0, 1000), (1, 30)]


@pytest.mark.long
@pytest.mark.usefixtures("long_stop_timeout")
def test_status_after_a_death_recovery_and_teardown(ray, spawn, workers, long_answer_timeout):
    graph = chain(workers[0].echo, spawn(max_restarts=1).obey)
    graph.execute(1).get(MAX_WAIT)
    pid = graph.status().actors[1].pid
    with pytest.raises(ray.exceptions.ActorDiedError):
        graph.execute(lambda: os._exit(1)).get(MAX_WAIT)
    status = graph.status()
    assert states(graph) == ["stopped", "dead"] and not status.culprits
    assert f"pid {pid}" in status.ending and "has died" in str(status)
    assert "no figures could be had from Worker#2" in str(graph.stats())
    graph.recover(MAX_WAIT)
    assert states(graph) == ["idle", "idle"] and graph.status().actors[1].pid != pid
    graph.execute(1).get(MAX_WAIT)
    graph.teardown()
    status = graph.status()
    assert states(graph) == ["stopped"] * 2 and "torn down" in status.ending
    assert (status.submitted, status.completed) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_disturbs_nothing(workers, long_answer_timeout):
    def is_refused():
        for ask in (graph.status, graph.stats, graph.profile().__enter__):
            with pytest.raises(GraphClosedError, match="forked child"):
                ask()
        return True

    with chain(workers[0].echo) as graph:
        assert in_a_child(is_refused)()
        assert graph.status().actors[0].answers


def test_many_threads_may_ask_through_work_and_teardown(workers, long_answer_timeout):
    graph = chain(workers[0].echo, workers[1].echo)

    def ask():
        while (status := graph.status()).ending is None:
            assert status.completed <= status.submitted and str(status) and str(graph.stats())

    with ThreadPoolExecutor(6) as pool:
        asking = [pool.submit(ask) for _ in range(6)]
        try:
            assert list(graph.map(range(300))) == list(range(300))
        finally:
            graph.teardown()
        assert [future.result(MAX_WAIT) for future in asking] == [None] * 6


def test_ctrl_c_anywhere_in_status_leaves_it_working(workers, long_answer_timeout):
    with chain(workers[0].echo) as graph:
        for at in itertools.count():
            if not interrupted(graph.status, at, anywhere=False):
                break
            assert graph.status().actors[0].answers and graph.execute(at).get(MAX_WAIT) == at
        assert at > 20


def test_reports_and_refs_keep_neither_a_graph_nor_its_own_actors(
    ray, tmp_path, long_answer_timeout
):
    gate = Gate(tmp_path)
    with InputNode() as inp:
        output = ray.remote(Worker).bind().obey.bind(inp)
    graph = output.compile()
    gc.collect()
    gc.disable()
    try:
        with graph.profile(tmp_path / "trace.json"):
            ref = graph.execute(gate)
            gate.wait_until_reached()
            with suppress(TimeoutError):  # pytest.raises would keep its frames, in a cycle
                ref.get(0.01)
            status, stats = graph.status(), graph.stats(reset=True)
            gate.open()
        alive = weakref.ref(graph)
        del graph, output
        assert alive() is None
    finally:
        gc.enable()
    eventually(lambda: not os.path.exists(f"/proc/{status.actors[0].pid}"))
    assert ref.get(0) == "passed" and stats.bottleneck.label == "Worker.obey"


def test_an_await_times_out_while_the_loops_executor_is_full(workers, gate):
    async def main(graph):
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        hog = loop.run_in_executor(None, release.wait, MAX_WAIT)
        try:
            with pytest.raises(TimeoutError, match="did not finish"):
                await (await graph.execute_async(gate))
            assert not hog.done()
        finally:
            release.set()

    graph = chain(workers[0].obey, get_timeout=0.2)
    try:
        asyncio.run(main(graph))
    finally:
        gate.open()
        graph.teardown()
