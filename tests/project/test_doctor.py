"""The real `tensorwire doctor`, on machines and clusters that are broken on purpose."""

import itertools
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

import tensorwire.channels
from tensorwire.cli.cluster import pairs
from tests.support import leaks, scripts

from .doctor import (
    NO_RAY,
    NO_TORCH,
    TENSORWIRE,
    command,
    doctor,
    environment,
    expect,
    local,
    modules,
    troubles,
)


def test_a_good_machine_passes_with_no_ray_started(tmp_path):
    tripwire = """
        import os, sys
        def watch(event, args):
            starts_ray = event == "subprocess.Popen" and "gcs_server" in str(args)
            if starts_ray or (event == "socket.connect" and isinstance(args[1], tuple)):
                os.abort()
        sys.addaudithook(watch)
    """
    (tmp_path / "work").mkdir()
    decoy = "raise SystemExit('the current folder was imported')"
    work = modules(tmp_path / "work", numpy=decoy, signal=decoy, multiprocessing=decoy)
    env = environment(modules(tmp_path, sitecustomize=tripwire), TENSORWIRE_GET_TIMEOUT="0")
    found = local(env=env, cwd=work)
    assert "failed" not in troubles(found).values(), found
    for check, name in (("Ray", "ray"), ("NumPy", "numpy"), ("torch", "torch")):
        assert found[check]["data"]["version"] == version(name)
    expect(found["variables"], "ok", "TENSORWIRE_GET_TIMEOUT=0")
    figures = found["self-test"]["data"]
    assert figures["round_trip_seconds"] > 0 and figures["bytes_per_second"] > 0


def test_low_limits_and_bad_variables_are_named(tmp_path):
    env = environment(
        modules(tmp_path, sitecustomize=NO_TORCH),
        TENSORWIRE_GET_TIMEOUT="5",
        RAY_CGRAPH_get_timeout="soon",
        TENSORWIRE_PORT_RANGE="9-1",
        TENSORWIRE_PEER_TIMOUT="5",
        RAY_CGRAPH_ENABLE_PROFILING="1",
        NCCL_COMM_BLOCKING="0",
    )
    found = local(env=env, before=f"ulimit -n 64 -f 1024 -v {2**36}")
    expect(found["descriptors"], "failed", "64 (ulimit -n)")
    expect(found["file size"], "failed", "1 MB", "ulimit -f unlimited")
    expect(found["address space"], "warning", "ulimit -v unlimited")
    expect(found["self-test"], "failed", "ulimit -f")
    expect(found["variables"], "failed", "RAY_CGRAPH_get_timeout", "'9-1'", "graph.profile()")
    expect(found["variables"], "failed", "did you mean TENSORWIRE_PEER_TIMEOUT?")
    assert "NCCL_COMM_BLOCKING=0" in found["NCCL"]["summary"]


@pytest.mark.parametrize("core", ["missing", "corrupt"])
def test_a_bad_core_and_an_old_ray_are_told_apart(tmp_path, core):
    source = Path(tensorwire.channels.__file__).parent
    copy = tmp_path / "tensorwire" / "channels"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    if core == "corrupt":
        (copy / "_native" / "_core.so").write_text("not a library")
    modules(tmp_path, sitecustomize=NO_TORCH, ray="__version__ = '2.9.0'")
    found = local(env=environment(tmp_path))
    expect(found["C core"], "failed", str(copy / "_native"), "Reinstall")
    expect(found["Ray"], "failed", "2.9.0", "ray>=2.50,<3")
    assert found["self-test"]["status"] == "skipped" and found["memory"]["data"]["available_bytes"]


@pytest.mark.long
def test_whatever_crashes_exits_or_hangs_is_a_finding(tmp_path):
    modules(
        tmp_path,
        numpy="import ctypes\nprint('about to fall', flush=True)\nctypes.string_at(0)",
        ray="import os\nos._exit(3)",
        torch="import ctypes\nctypes.PyDLL(None).sleep(600)",
    )
    tokenless = environment(RAY_AUTH_MODE="disabled")  # or Ray gives up before it dials
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        visit = pool.submit(doctor, "--address", address, "--timeout", "8", env=tokenless)
        found = local("--timeout", "8", env=environment(tmp_path))
    expect(visit.result()["cluster"]["connection"], "failed", address, "no answer within 8 s")
    expect(found["NumPy"], "failed", "Segmentation fault", "about to fall")
    expect(found["Ray"], "failed", "status 3")
    expect(found["torch"], "failed", "no answer within 8 s")
    assert found["C core"]["status"] == found["memfd"]["status"] == "ok" and "self-test" in found


DRIVER = """
    #include <string.h>
    int cuInit(unsigned flags) { return 0; }
    int cuDeviceGetCount(int *count) { *count = 2; return 0; }
    int cuDeviceGet(int *device, int index) { *device = index; return 0; }
    int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Mock"); return 0; }
    int cuDriverGetVersion(int *version) { *version = 13010; return 0; }
"""
CUPY = """
    import sys
    from types import SimpleNamespace as Names
    __version__ = "14.0"
    runtime, driver = Names(getDeviceCount=lambda: 2), Names(get_build_version=lambda: 13000)
    cuda = sys.modules["cupy.cuda"] = Names(runtime=runtime, driver=driver)
    sys.modules["cupy.cuda.nccl"] = Names(available={}, get_version=lambda: 23207)
"""


CUDA_12_TORCH = """
    from types import SimpleNamespace as Names
    __version__, version, cuda = "2.8.0", Names(cuda="12.8"), Names(is_available=lambda: True)
"""
SHM = """
import os
os.statvfs = lambda _: os.statvfs_result((1, 1, {0}, {0}, {0}, 0, 0, 0, 0, 255))
"""


def test_what_a_gpu_lacks_is_a_warning(tmp_path):
    source = scripts.write(tmp_path, DRIVER, name="driver.c")
    scripts.run("-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source, python="cc")
    cpu_torch = "__version__ = '2.13.0+cpu'\nclass version: cuda = None"
    hide_ray = "import sys\nsys.modules['ray'] = sys.modules['numpy'] = None\n"
    modules(tmp_path, torch=cpu_torch, sitecustomize=hide_ray + "sys.modules['cupy'] = None")
    env = environment(tmp_path, LD_LIBRARY_PATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    found = local(env=env)
    expect(found["GPUs"], "ok", "2 x Mock", "13.1")
    expect(found["torch"], "warning", "without CUDA")
    expect(found["CuPy"], "warning", "not installed", "cupy-cuda12x or cupy-cuda13x")
    expect(found["NCCL"], "warning", "without CuPy")
    modules(tmp_path, sitecustomize=hide_ray + SHM.format(64 << 20), cupy=CUPY.format(False))
    found = local(env=env)
    expect(found["NCCL"], "warning", "cannot find", "torch, which brings NCCL")
    expect(found["/dev/shm"], "warning", "64 MB", "--shm-size")
    modules(tmp_path, sitecustomize=hide_ray + SHM.format(1 << 30), cupy=CUPY.format(True))
    found = local(env=env)
    expect(found["NCCL"], "ok", "2.32.7")
    assert found["CuPy"]["status"] == found["/dev/shm"]["status"] == "ok"
    expect(local(env={**env, "NCCL_COMM_BLOCKING": "0"})["NCCL"], "failed", "Unset")
    modules(tmp_path, torch=CUDA_12_TORCH)
    for major in (12, 13):
        (tmp_path / f"nvidia_nccl_cu{major}-2.27.7.dist-info").mkdir()
    found = local(env=env)
    expect(found["CuPy"], "warning", "for CUDA 13", "pip install cupy-cuda12x")
    expect(found["NCCL"], "warning", "overwritten", "uninstall nvidia-nccl-cu12 nvidia-nccl-cu13")


@pytest.mark.long
def test_warnings_alone_pass_and_any_locale_can_show_them(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    env = environment(modules(tmp_path, sitecustomize=NO_TORCH), **ascii_only)
    done = command("doctor", env={**env, "TENSORWIRE_\N{SNOWMAN}\x1b[2J": "1"})
    assert done.returncode == 0 and done.stdout.isascii() and "\x1b" not in done.stdout
    assert "is not a setting" in done.stdout and "-> Correct or unset" in done.stdout
    assert "round trip" in done.stdout and done.stdout.endswith(" 0 failed\n")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_declined(tmp_path, no_color):
    env = environment(modules(tmp_path, sitecustomize=NO_RAY), NO_COLOR=no_color, TERM="xterm")
    ours, theirs = pty.openpty()
    shown = b""
    with (
        open(ours, "rb", 0) as screen,
        subprocess.Popen([TENSORWIRE, "doctor"], stdout=theirs, env=env),
    ):
        os.close(theirs)
        with suppress(OSError):
            while data := screen.read(4096):
                shown += data
    assert b"pip install ray" in shown and (b"\x1b[31mfailed" in shown) == (b"\x1b" in shown)
    assert (b"\x1b" in shown) == (not no_color)


def has_ended(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_it_and_its_check_quietly(tmp_path, number):
    mark = tmp_path / "pid"
    hang = f"import os, time\nopen({str(mark)!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)"
    with subprocess.Popen(
        [TENSORWIRE, "doctor"],
        env=environment(modules(tmp_path, numpy=hang)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pid = leaks.eventually(lambda: mark.exists() and mark.read_text())
        process.send_signal(number)
        assert (process.communicate()[1], process.returncode) == (b"", -number)
    leaks.eventually(lambda: has_ended(pid))


@pytest.mark.parametrize("words", [["doctor"], ["doctor", "--json"], ["--help"]])
def test_a_closed_pipe_ends_it_quietly(tmp_path, words):
    reader, writer = os.pipe()
    os.close(reader)
    env = environment(modules(tmp_path, sitecustomize=NO_RAY), PYTHONUNBUFFERED="")
    with open(writer, "w") as pipe:
        done = subprocess.run([TENSORWIRE, *words], stdout=pipe, stderr=subprocess.PIPE, env=env)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 2, "check this machine"),
        (["nurse"], 2, "invalid choice"),
        (["doctor", "--help"], 0, "--max-links"),
        (["doctor", "--timeout", "nan"], 2, "positive number"),
        (["doctor", "--max-links", "-1"], 2, "whole number"),
        (["doctor", "--address", "local"], 2, "running cluster"),
        (["doctor", "--address", ""], 2, "running cluster"),
        (["doctor", "--address", "auto"], 2, "RAY_ADDRESS must be"),
        (["doctor", "--address", "ray://127.0.0.1:0"], 2, "Ray Client"),
    ],
)
def test_usage(tmp_path, words, status, text):
    env = environment(modules(tmp_path, sitecustomize=NO_RAY), RAY_ADDRESS="local")
    done = command(*words, env=env)
    assert done.returncode == status and text in (done.stderr if status else done.stdout)


def test_it_runs_as_a_module_with_neither_ray_nor_the_core(tmp_path):
    modules(tmp_path, sitecustomize=NO_RAY + "sys.modules['tensorwire.channels'] = None")
    printed = scripts.run("-m", "tensorwire.cli", "--version", env=environment(tmp_path))
    assert printed == f"tensorwire {version('tensorwire')}\n"


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_each_pair_comes_once_and_every_node_early(count):
    assert sorted(pairs(count)) == list(itertools.combinations(range(count), 2))
    early = itertools.islice(pairs(count), 2 * count)
    assert {second for first, second in early if first == 0} == set(range(1, count))


def test_a_closed_port_fails():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{sock.getsockname()[1]}"
        refused = doctor("--address", address)["cluster"]
        expect(refused["connection"], "failed", address, "refused")


CLUSTER = """
    from examples import local_ray
    import os, sys, ray

    cluster = local_ray.start_nodes(3, num_cpus=0)
    try:
        for folder in sys.argv[1:]:
            os.environ["PYTHONPATH"] = folder
            cluster.add_node(num_cpus=0)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            states = [actor["State"] for actor in ray._private.state.actors().values()]
            print(len(states), len(states) - states.count("DEAD"), flush=True)
    finally:
        ray.shutdown()
        cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Five nodes with no CPU to spare. One has no tensorwire, and one another version."""
    good, lacking, other = (tmp_path_factory.mktemp("node") for _ in range(3))
    modules(good, sitecustomize=NO_TORCH)
    modules(lacking, sitecustomize=NO_TORCH + "sys.modules['tensorwire'] = None")
    modules(other, sitecustomize=NO_TORCH)
    (other / "tensorwire-9.9.dist-info").mkdir()
    (other / "tensorwire-9.9.dist-info" / "METADATA").write_text("Name: tensorwire\nVersion: 9.9\n")
    words = [sys.executable, scripts.write(good, CLUSTER), lacking, other]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=environment(good), cwd=lacking.parent, **pipes) as process:
        process.address = process.stdout.readline().strip()
        yield process


def count_actors(cluster):
    """All that there have been, and those that are alive."""
    print(file=cluster.stdin, flush=True)
    return tuple(map(int, cluster.stdout.readline().split()))


@pytest.fixture(scope="module")
def visits(cluster, tmp_path_factory):
    """Two doctors at once, as one of them mostly waits for a port."""
    away = tmp_path_factory.mktemp("away")  # Ray's workers would find the checkout's metadata
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor() as pool:
        port = taken.getsockname()[1]
        env = environment(TENSORWIRE_PORT_RANGE=f"{port}-{port}", RAY_ADDRESS=cluster.address)
        words = "doctor", "--address", "auto", "--max-links", "1"
        portless = pool.submit(command, *words, env=env, cwd=away)
        return doctor("--address", cluster.address, cwd=away), portless.result(), port


@pytest.mark.long
def test_every_node_and_link_of_a_cluster_is_checked(visits):
    places, _, _ = visits
    nodes = [found for place, found in places.items() if place.startswith("node ")]
    assert len(nodes) == 5 and len({tuple(found) for found in nodes}) == 1
    summaries = sorted(found["tensorwire"]["summary"] for found in nodes)
    ours = version("tensorwire")
    assert summaries == [*[ours] * 3, f"9.9, and the driver has {ours}", "not installed"]
    assert sorted(found["self-test"]["status"] for found in nodes) == ["ok"] * 3 + ["skipped"] * 2
    assert all(found["descriptors"]["data"]["soft"] for found in nodes)
    expect(places["links"].pop("coverage"), "ok", "tested 3 of 10 pairs", "left out 2 nodes")
    assert not troubles(places["links"]), places["links"]
    links = [link["data"] for link in places["links"].values()]
    assert len({frozenset(link["nodes"]) for link in links}) == 3
    assert all(link["round_trip_seconds"] > 0 and link["bytes_per_second"] > 0 for link in links)


@pytest.mark.long
def test_a_link_with_no_free_port_is_named_and_links_are_bounded(visits):
    _, done, port = visits
    (link,) = [line for line in done.stdout.splitlines() if " <-> " in line]
    assert done.returncode == 1 and link.startswith("  failed") and link.count("127.0.0.1 (") == 2
    assert f"every port from {port} to {port} is in use" in link
    assert "tested 1 of 10 pairs" in done.stdout and "--max-links is 1" in done.stdout


@pytest.mark.long
def test_no_actor_is_left_behind(cluster, visits):
    leaks.eventually(lambda: count_actors(cluster) == (5, 0))
