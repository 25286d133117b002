"""The benchmarks run, check their own results, and keep and draw their rows. Nothing is timed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("ray")

from benchmarks import harness, messages, peers, rows, scaling
from tests.support import scripts

ROOT = Path(__file__).parents[2]
TINY = harness.Effort(rounds=1, seconds=0.001)


@pytest.mark.long
def test_workloads_add_their_rows_to_the_saved_ones(local_cluster, tmp_path):
    pytest.importorskip("torch")
    results = tmp_path / "results.json"
    rows.save(results, rows.Row("kept", "2 s", "1 s", 2), machine="another")
    flags = ("--rounds=1", "--seconds=0.001", "--results", results)
    printed = scripts.run_on(local_cluster, "benchmarks", "pipelined", *flags, "lifecycle")
    kept, *added = rows.load(results).values()
    assert kept["machine"] == "another"
    names = ["8 in flight through 2 actors", "compile, first result, teardown"]
    assert [row["name"] for row in added] == names
    for row in added:
        fields = (row[field] for field in ("name", "theirs", "ours", "ratio", "rival"))
        assert rows.line(rows.Row(*fields).cells) in printed


@pytest.mark.long
def test_streams_and_loops_run_and_the_driver_hears_nothing_of_a_turn():
    names = ("unordered", "streams", "loops", "turns", "awaited", "remote_loop")
    printed = scripts.run("-m", "benchmarks", *names, "--rounds=1", "--seconds=0.001", cwd=ROOT)
    assert len(re.findall(r"[\d.]+x \|$", printed, re.M)) == 16
    (counts,) = re.findall(r"driver in 1,000 turns .*\| +([\d,]+) \| +([\d,]+) \|", printed)
    theirs, ours = (int(count.replace(",", "")) for count in counts)
    assert ours < 500 and theirs >= 1000


@pytest.mark.long
@pytest.mark.parametrize(
    ("names", "count"), [("replicas batches uneven environments", 8), ("demo", 4), ("tokens", 6)]
)
def test_the_serving_workloads_run(names, count):
    pytest.importorskip("transformers")
    flags = ("--rounds=1", "--seconds=0.001")
    printed = scripts.run("-m", "benchmarks", *names.split(), *flags, cwd=ROOT)
    assert len(re.findall(r"[\d.]+x \|$", printed, re.M)) == count


@pytest.mark.long
def test_gradient_trees_are_timed_beside_packing_by_hand():
    printed = scripts.run(
        "-m", "benchmarks", "gradients", "--rounds=1", "--seconds=0.001", cwd=ROOT
    )
    assert len(re.findall(r"torch\.cat.*[\d.]+x \|$", printed, re.M)) == 3


@pytest.mark.long
def test_the_weights_workloads_run():
    flags = ("--rounds=1", "--seconds=0.001")
    printed = scripts.run("-m", "benchmarks", "weights", "remote_weights", *flags, cwd=ROOT)
    assert len(re.findall(r"[\d.]+x \|$", printed, re.M)) == 7


SERVES_PORTS = """
    import psutil  # Ray brings its own
    from benchmarks import serve_peer

    with serve_peer.running(serve_peer.Echo.bind()) as handle:
        assert handle.remote(7).result() == 7
        for process in psutil.Process().children(recursive=True):
            if process.name().startswith("ray::Serve"):
                print(*(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"))
"""


@pytest.mark.long
def test_serve_listens_only_on_loopback(tmp_path):
    addresses = scripts.run(scripts.write(tmp_path, scripts.OWN_RAY, SERVES_PORTS)).split()
    assert len(addresses) >= 3 and all(each.endswith("127.0.0.1") for each in addresses)


COUNT_SEGMENTS = """
    import os, socket
    from benchmarks.dataflow import segments_received

    listener = socket.create_server(("127.0.0.1", 0))
    sender, receiver = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for _ in range(7):
        sender.sendall(b"!")
        receiver.recv(1)
    for end in (sender, receiver):
        print(segments_received()[os.readlink(f"/proc/self/fd/{end.fileno()}")])
"""


def test_the_count_of_segments_sees_each_message_to_a_process():
    # In a child, because the leak check would take Ray's sockets for ours once they are counted.
    assert scripts.run_forked(COUNT_SEGMENTS).split() == ["0", "7"]


def test_a_row_replaces_only_the_one_with_its_name_and_rival(tmp_path):
    results = tmp_path / "new" / "results.json"
    for theirs, rival in ((4, "Ray"), (6, "Pipe"), (8, "Ray")):
        rows.save(results, rows.Row.of_times("echo", theirs, 2, rival), machine="this")
    ratios = {key: row["ratio"] for key, row in rows.load(results).items()}
    assert ratios == {"echo / Ray": 4, "echo / Pipe": 3}


@pytest.mark.parametrize("text", ["{", "[]", '{"name": "a project"}'])
def test_a_file_of_something_else_is_not_overwritten(tmp_path, text):
    (other := tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json"):
        rows.save(other, rows.Row("echo", "", ""), machine="this")
    assert other.read_text() == text


def test_the_tail_is_of_all_trials_and_the_median_of_their_medians():
    trials = harness.Trials([[*range(101, 201)], [*range(1, 100)], [100]])
    assert (trials.median, trials.tail) == (100, 198)


def test_a_wrong_result_stops_a_benchmark():
    with pytest.raises(AssertionError, match="expected 1, got 2"):
        harness.repeat(lambda: 2, 1, 0.001)


def test_busy_processes_cover_the_cores_and_end_even_on_an_error():
    with pytest.raises(KeyError), messages.busy_cores() as pids:
        cores = sorted(core for pid in pids for core in os.sched_getaffinity(pid))
        raise KeyError
    assert cores == sorted(os.sched_getaffinity(0))
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


@pytest.mark.long
def test_growth_sees_the_memory_of_a_message(local_cluster):
    with harness.workers(1) as actors:
        small, large = (
            scaling._memory(lambda n: scaling._bytes(actors, n), size, actors)
            for size in (2_000_000, 20_000_000)
        )
    assert large - small == pytest.approx(2 * 18_000_000, rel=0.1)  # the array, and its copy


@pytest.mark.long
def test_every_installed_peer_echoes():
    program = (
        "from benchmarks import harness, peers\n"
        "for row in peers.channels(harness.Effort(1, 0.001)): print(row.rival)"
    )
    optional = {"iceoryx2": "iceoryx2", "pyzmq": "zmq"}
    installed = [peer for peer, module in optional.items() if peers.find_spec(module)]
    assert scripts.run("-c", program, cwd=ROOT).split() == [*installed, "Pipe"]


def test_missing_peers_are_skipped_with_a_reason(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(peers, "find_spec", lambda module: None)
    monkeypatch.setattr(peers, "MONARCH_PYTHON", tmp_path / "python")
    monkeypatch.setattr(peers, "_round_trips", lambda ends, value, seconds: [1.0])
    assert [row.rival for row in (*peers.channels(TINY), *peers.monarch(TINY))] == ["Pipe"]
    printed = capsys.readouterr().err
    for peer in ("iceoryx2", "pyzmq", "Monarch"):
        assert f"Skipped {peer}: it is not installed" in printed


@pytest.mark.parametrize(
    ("flag", "message"),
    [("nothing", "no workload 'nothing'"), ("--results=README.md", "cannot read README.md")],
)
def test_bad_arguments(flag, message):
    command = [sys.executable, "-m", "benchmarks", flag]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.fixture
def chart():
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    return chart


@pytest.fixture
def results(chart, tmp_path):
    path = tmp_path / "results.json"
    for ratio, (name, _, _) in enumerate(chart.BARS, 2):
        rows.save(path, rows.Row.of_times(name, ratio * 1e-5, 1e-5), machine="this")
        rows.save(path, rows.Row.of_times(name, 1, 1e-5, ".remote()"), machine="this")
    return path


def test_the_chart_shows_each_ratio_over_ray_and_both_times(chart, results, tmp_path):
    (axes,) = chart.draw(chart.chosen_rows(results)).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(list(range(2, 11)))
    second = [text.get_text() for text in axes.texts if text.get_position()[1] == 1]
    assert second == ["Chain of 4 actors", "30.0 µs", "10.0 µs", " 3.0\N{MULTIPLICATION SIGN}"]
    pictures = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for picture in pictures:
        chart.main(["--results", str(results), "--to", str(picture)])
    assert pictures[0].read_text() == pictures[1].read_text()


def test_the_chart_refuses_missing_rows_and_mixed_machines(chart, results, tmp_path):
    flags = ["--results", str(results), "--to", str(tmp_path / "speed.svg")]
    rows.save(results, rows.Row.of_times("chain of 4", 2, 1), machine="another")
    with pytest.raises(SystemExit, match="mixes rows from another and from this"):
        chart.main(flags)
    saved = rows.load(results)
    results.write_text(json.dumps({key: saved[key] for key in saved if "tensor" not in key}))
    with pytest.raises(SystemExit, match=r"run python -m benchmarks tensors$"):
        chart.main(flags)
    assert not (tmp_path / "speed.svg").exists()
