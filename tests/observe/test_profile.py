"""`profile`: what a trace holds, and that one is written whatever happens in the block."""

import asyncio
import gzip
import itertools
import json
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.dag import InputNode, MultiOutputNode, allreduce
from tensorwire.dag.errors import GraphClosedError
from tensorwire.dag.observe.trace import Clock, Probe, fit_clocks
from tensorwire.dag.runtime.driver import profiling
from tests.dag.test_interrupts import interrupted
from tests.hosts.rig import ONE, move_to, pipeline
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.faults import stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor


@pytest.fixture(autouse=True)
def _every_actor_starts_in_time(monkeypatch):
    monkeypatch.setattr(profiling, "ANSWER_SECONDS", MAX_WAIT)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def nanoseconds(span):
    return round(1000 * span["ts"]), round(1000 * (span["ts"] + span.get("dur", 0)))


class Trace:
    """Loading one checks all that holds for any trace."""

    def __init__(self, path, opener=open):
        with opener(path, "rt") as file:
            events = json.load(file)["traceEvents"]
        named = [event for event in events if event["name"] == "process_name"]
        self.tracks = {event["pid"]: event["args"]["name"].split(" (pid")[0] for event in named}
        self.spans = [event for event in events if event["ph"] == "X"]
        self.threads = defaultdict(list)
        for span in sorted(self.spans, key=nanoseconds):
            assert span["ts"] >= 0 and span["dur"] > 0 and span["pid"] in self.tracks
            self.threads[span["pid"], span["tid"]].append(span)
        for spans in self.threads.values():
            for one, after in itertools.pairwise(spans):
                assert nanoseconds(one)[1] <= nanoseconds(after)[0], (one, after)
        starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
        assert starts.keys() == ends.keys()
        self.arrows = Counter(self._follow(starts[number], ends[number]) for number in starts)

    def _follow(self, start, end):
        writing, reading = self._span_around(start), self._span_around(end)
        assert start["ts"] < end["ts"] and end["bp"] == "e"
        assert (writing["cat"], reading["cat"]) == ("writing", "reading")
        assert writing["args"]["execution"] == reading["args"]["execution"]
        return self.tracks[start["pid"]], self.tracks[end["pid"]]

    def _span_around(self, point):
        at, spans = nanoseconds(point)[0], self.threads[point["pid"], point["tid"]]
        (span,) = (one for one in spans if nanoseconds(one)[0] < at < nanoseconds(one)[1])
        return span

    def of(self, track, category):
        return [s for s in self.spans if (self.tracks[s["pid"]], s["cat"]) == (track, category)]

    def executions(self, track):
        return [span["args"]["execution"] for span in self.of(track, "computing")]


def wait_until_idle(graph):
    eventually(lambda: all(actor.state == "idle" for actor in graph.status().actors))


def test_every_actor_has_a_track_and_every_edge_its_arrows(workers, path):
    a, b, c, _ = workers
    with InputNode() as inp:
        first = a.echo.bind(inp)
        hinted = b.record.bind(first).with_tensor_transport("nccl")
        output = MultiOutputNode([c.add.bind(first, hinted), first])
    with output.compile() as graph, graph.profile(path):
        list(graph.map(range(20)))
        wait_until_idle(graph)
    trace = Trace(path)
    assert list(trace.tracks.values()) == ["driver", "Worker#1", "Worker#2", "Worker#3"]
    assert trace.arrows == {(edge.writer, edge.reader): 20 for edge in graph.status().edges}
    assert len(trace.arrows) == 6
    for track, step in [("Worker#1", "echo"), ("Worker#2", "record"), ("Worker#3", "add")]:
        assert trace.executions(track) == list(range(20))
        assert {span["name"] for span in trace.of(track, "computing")} == {f"Worker.{step}"}
        for kind in ("waiting", "reading", "writing"):
            assert {span["name"] for span in trace.of(track, kind)} == {f"Worker.{step}: {kind}"}


def test_waits_for_room_and_for_a_collective_are_not_work(workers, path, tight):
    with InputNode() as inp:
        quick = workers[0].apply.bind(lambda _: np.ones(12_500), inp)
        slow = workers[1].apply.bind(lambda x: time.sleep(0.02) or x[:2], quick)
        sums = allreduce.bind([slow, workers[2].echo.bind(inp)])
    with MultiOutputNode(sums).compile() as graph:
        graph.execute(np.ones(2))[0].get(MAX_WAIT)
        with graph.profile(path):
            list(graph.map([np.ones(2)] * 30, window=30))
    trace = Trace(path)

    def total(track, *kinds):
        return sum(span["dur"] for kind in kinds for span in trace.of(track, kind))

    for track in ("Worker#1", "Worker#3"):
        assert total(track, "waiting") > total(track, "reading", "computing", "writing")
    assert total("Worker#2", "computing") >= 30 * 20_000
    assert total("Worker#1", "waiting") > 30 * 20_000 / 2


def test_it_switches_on_and_off_twice(workers, tmp_path):
    with chain(workers[0].echo) as graph:
        for name, expected in [("one.json", [3, 4]), ("two.json.gz", [8, 9])]:
            list(graph.map(range(3)))
            wait_until_idle(graph)
            with graph.profile(tmp_path / name) as profile:
                for again in (profile, graph.profile(tmp_path / "nested.json")):
                    with pytest.raises(RuntimeError, match="being profiled already"):
                        again.__enter__()
                list(graph.map(range(2)))
            trace = Trace(tmp_path / name, gzip.open if name.endswith("gz") else open)
            assert trace.executions("Worker#1") == expected
    assert sorted(os.listdir(tmp_path)) == ["one.json", "two.json.gz"]


def test_threads_and_tasks_that_were_running_before_and_go_on_after(workers, path):
    async def call(number):
        assert await (await graph.execute_async(number)) == number

    async def tasks():
        await asyncio.gather(*map(call, range(100)))

    def in_the_background():
        while not is_done:
            assert graph.execute(1).get(MAX_WAIT) == 1
            time.sleep(0.002)

    is_done = False
    with chain(workers[0].echo, workers[1].echo) as graph, ThreadPoolExecutor(3) as pool:
        background = pool.submit(in_the_background)
        try:
            with graph.profile(path):
                for future in [pool.submit(asyncio.run, tasks()) for _ in range(2)]:
                    future.result(MAX_WAIT)
        finally:
            is_done = True
        background.result(MAX_WAIT)
    arrows = Trace(path).arrows
    assert len(arrows) == 3 and min(arrows.values()) >= 200


def test_an_exception_leaves_a_trace_with_the_step_that_is_stuck(workers, gate, path):
    with chain(workers[0].obey) as graph:
        with pytest.raises(TimeoutError, match=r"Worker\.obey"), graph.profile(path):
            ref = graph.execute(gate)
            gate.wait_until_reached()
            ref.get(0.05)
        gate.open()
    (stuck,) = Trace(path).of("Worker#1", "computing")
    assert stuck["dur"] >= 50_000


@pytest.mark.usefixtures("long_stop_timeout")
def test_teardown_in_the_block_loses_nothing(workers, path):
    graph = chain(workers[0].echo, workers[1].echo)
    with graph.profile(path):
        list(graph.map(range(5)))
        graph.teardown()
    assert Trace(path).executions("Worker#2") == list(range(5))
    with pytest.raises(GraphClosedError), graph.profile(path):
        pass
    assert Trace(path).spans


@pytest.mark.long
@pytest.mark.usefixtures("long_stop_timeout")
def test_a_death_in_the_block_loses_only_that_actors_track(ray, spawn, workers, path):
    graph = chain(workers[0].echo, spawn(max_restarts=1).obey)
    with pytest.warns(UserWarning) as warned, graph.profile(path):
        with pytest.raises(ray.exceptions.ActorDiedError):
            list(graph.map([1, 2, lambda: os._exit(1)], window=1))
        graph.recover(MAX_WAIT)
    graph.teardown()
    said = " ".join(str(warning.message) for warning in warned)
    assert "nothing from Worker#2" in said and "nothing from after recover()" in said
    assert Trace(path).executions("Worker#1") == [0, 1, 2]


def test_a_paused_actor_holds_up_neither_end_of_the_block(ray, workers, path, monkeypatch):
    monkeypatch.setattr(profiling, "ANSWER_SECONDS", 0.2)
    monkeypatch.setattr(profiling, "UPLOAD_SECONDS", 0.2)
    with chain(workers[0].echo) as graph:
        with (
            stopped(ray.get(workers[0].pid.remote())),
            pytest.warns(UserWarning, match="nothing from Worker#1"),
            graph.profile(path),
        ):
            ref = graph.execute(1)
        assert len(Trace(path).of("driver", "writing")) == ref.get(MAX_WAIT) == 1


def test_max_events(workers, path):
    with chain(workers[0].echo) as graph:
        with (
            pytest.warns(UserWarning, match="ends early for Worker#1, driver, at max_events=10$"),
            graph.profile(path, max_events=10),
        ):
            assert list(graph.map(range(50))) == list(range(50))
        assert Trace(path).executions("Worker#1") in ([0, 1], [0, 1, 2])
        for bad in (0, -1, 1.5, "many"):
            with pytest.raises(ValueError, match="max_events"):
                graph.profile(path, max_events=bad)


def test_forgetting_the_with_gives_a_warning(workers, path):
    with chain(workers[0].echo) as graph, pytest.warns(UserWarning, match="`with graph.profile"):
        graph.profile(path)
    assert not path.exists()


def test_a_bad_path_fails_before_the_run(workers, tmp_path, path):
    with chain(workers[0].echo) as graph:
        for bad in (tmp_path / "missing" / "trace.json", tmp_path):
            with pytest.raises(OSError, match=str(bad)), graph.profile(bad):
                pytest.fail("the block ran")
        with graph.profile(path):
            graph.execute(1).get(MAX_WAIT)
    assert Trace(path).executions("Worker#1") == [0]


def test_an_earlier_file_is_replaced_only_by_a_whole_trace(workers, tmp_path, path, monkeypatch):
    def interrupt(_recording, file):
        file.write("{")
        raise KeyboardInterrupt

    path.write_text("earlier")
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    with chain(workers[0].echo) as graph:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), graph.profile(link):
            patch.setattr(profiling, "write_trace", interrupt)
        assert path.read_text() == "earlier"
        monkeypatch.chdir(tmp_path)
        with graph.profile("link.json"):
            monkeypatch.chdir("/")
    assert Trace(path).tracks and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["link.json", "trace.json"]


@pytest.mark.filterwarnings("ignore:a profile recorded nothing")
def test_ctrl_c_on_the_way_in_leaves_profiling_off(workers, path):
    with chain(workers[0].echo) as graph:
        for at in itertools.count():
            profile = graph.profile(path)
            if not interrupted(profile.__enter__, at, anywhere=False):
                break
        graph.execute(1).get(MAX_WAIT)
        profile.__exit__()
    assert at > 20 and Trace(path).executions("Worker#1") == [0]


def test_odd_names_stay_text(workers, path):
    name = '"},{\\ <b>模型</b>\n\x1b[31m %s {0}'
    with InputNode() as inp:
        output = workers[0].echo.options(name=name).bind(inp)
    with output.compile() as graph, graph.profile(path):
        graph.execute(1).get(MAX_WAIT)
    assert [span["name"] for span in Trace(path).of("Worker#1", "computing")] == [name]
    for report in (graph.status(), graph.stats()):
        assert "模型</b>\\n\\x1b[31m" in str(report) and "\x1b" not in str(report)


def probes(start, offset, there=10, back=10):
    return [Probe(at, at + there - offset, at + there + back) for at in (start, start + 100)]


def test_fitting_a_clock():
    assert Clock.fit() == Clock.fit([], []) == Clock.fit(probes(0, 0, 3, 90)) == Clock()
    assert Clock.fit(probes(0, 5000), [])(7) == Clock.fit([], probes(0, 5000))(7) == 5007
    lopsided = probes(0, -5000, 1, 900) + probes(1000, -5000, 900, 1)
    assert Clock.fit(lopsided)(7) == -4993
    assert Clock.fit(probes(0, 5000), probes(10**9, 5000, 10**6))(7) == 5007
    drifting = Clock.fit(probes(0, 5000), probes(10**9, 55_000))
    assert drifting(5 * 10**8) - 5 * 10**8 == pytest.approx(30_000, abs=10)


def test_neighbours_share_a_clock_unless_theirs_differ():
    rounds = {1: probes(0, 5000, 2, 80), 2: probes(0, 5000, 80, 2)}
    assert dict(fit_clocks({1: 1, 2: 1}, rounds)) == dict.fromkeys((1, 2), Clock(offset=5000))
    rounds = {1: probes(0, 5000), 2: probes(0, 9000)}
    assert [clock(0) for _, clock in sorted(fit_clocks({1: 1, 2: 1}, rounds))] == [5000, 9000]


@pytest.fixture
def skewed(tmp_path, plain_driver):
    """Two actors on one remote host, whose clock is a day ahead."""
    command = ["unshare", "--time", "--monotonic", "86400"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("time namespaces are not permitted here")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {shlex.join([*command, sys.executable])} "$@"\n'
    )
    python.chmod(0o755)
    usual = multiprocessing.spawn.get_executable()
    multiprocessing.resource_tracker.ensure_running()
    multiprocessing.set_executable(str(python))
    try:
        actors = [PlainActor(Worker, fresh=True) for _ in range(2)]
    finally:
        multiprocessing.set_executable(usual)
    try:
        if actors[0].call("obey", time.monotonic) - time.monotonic() < 80_000:
            pytest.skip("this kernel does not enter a time namespace at exec")
        for actor in actors:
            actor.run(move_to, ONE)
        yield actors
    finally:
        for actor in actors:
            actor.end()


@pytest.mark.long
@pytest.mark.usefixtures("long_stop_timeout")
def test_a_remote_hosts_clock_is_aligned(actors, skewed, path):
    graph = pipeline(*skewed, actors[3], method="obey")
    start = time.monotonic()
    with graph.profile(path):
        list(graph.map(range(20), window=1))
        graph.teardown()
    elapsed, trace = time.monotonic() - start, Trace(path)
    assert all(trace.executions(f"Worker#{n}") == list(range(20)) for n in (1, 2, 3))
    assert max(span["ts"] for span in trace.spans) < 1e6 * elapsed
    assert trace.arrows["Worker#1", "Worker#2"] == 20 and len(trace.arrows) == 4
    assert graph.stats().seconds < 2 * elapsed
