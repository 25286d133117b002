"""Ray's settings for torch's profiler and for NVTX."""

import json
import os
import sys

import pytest
import torch

from tensorwire.dag.runtime.worker.annotations import TORCH_FOLDER
from tests.dag.helpers import plain_chain
from tests.support.actors import MAX_WAIT, chain

TORCH, NVTX = "RAY_CGRAPH_ENABLE_TORCH_PROFILING", "RAY_CGRAPH_ENABLE_NVTX_PROFILING"


def names_in_trace(folder):
    """And removes the one trace that is there."""
    (path,) = (folder / TORCH_FOLDER).iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    path.unlink()
    return [event.get("name") for event in events]


def test_torchs_profiler_from_the_drivers_environment(ray, workers, tmp_path, monkeypatch):
    actor = workers[0]
    home = ray.get(actor.apply.remote(os.getcwd))
    ray.get(actor.apply.remote(os.chdir, tmp_path))
    monkeypatch.setenv(TORCH, "1")
    try:
        chain(actor.echo).teardown()
        assert not os.listdir(tmp_path)
        with chain(actor.obey) as graph:
            assert (
                list(graph.map([lambda: (torch.eye(2) @ torch.eye(2)).sum().item()] * 3)) == [2] * 3
            )
        names = names_in_trace(tmp_path)
        assert names.count("Worker.obey") == names.count("aten::mm") == 3
        assert names.count("reading input") == 3
        with chain(actor.echo) as outer:  # graphs that overlap share one trace
            with chain(actor.record) as inner:
                assert inner.execute(outer.execute(1).get(MAX_WAIT)).get(MAX_WAIT) == 1
            outer.execute(1).get(MAX_WAIT)
        names = names_in_trace(tmp_path)
        assert (names.count("Worker.echo"), names.count("Worker.record")) == (2, 1)
    finally:
        ray.get(actor.apply.remote(os.chdir, home))


@pytest.mark.long
def test_torchs_profiler_from_an_actors_runtime_env(ray, spawn, tmp_path, monkeypatch):
    actor = spawn(runtime_env={"env_vars": {TORCH: "1"}})
    ray.get(actor.apply.remote(os.chdir, tmp_path))
    with chain(actor.echo) as graph:
        graph.execute(1).get(MAX_WAIT)
    assert names_in_trace(tmp_path).count("Worker.echo") == 1
    monkeypatch.setenv(NVTX, "1")
    with pytest.raises(ValueError, match="exclude each other"):
        chain(actor.echo)


def note_ranges(worker):
    """No NVIDIA tool listens here, so the real package's ranges are noted on their way."""
    import nvtx

    class Noted(nvtx.annotate):
        def __init__(self, message):
            super().__init__(message)
            worker.log.append(message)

    nvtx.annotate = Noted


def block_nvtx(_worker, is_blocked):
    sys.modules.pop("nvtx", None)
    if is_blocked:
        sys.modules["nvtx"] = None


def test_nvtx_with_and_without_its_package(plain, monkeypatch):
    pytest.importorskip("nvtx")
    actor = plain()
    monkeypatch.setenv(NVTX, "1")
    actor.run(block_nvtx, True)
    with pytest.raises(ImportError, match=r"NVTX_PROFILING is set.*pip install nvtx"):
        plain_chain((actor, "echo"))
    actor.run(block_nvtx, False)
    actor.run(note_ranges)
    with plain_chain((actor, "record")) as graph:
        assert graph.execute("ran").get(MAX_WAIT) == "ran"
    log = [line for line in actor.call("history") if line != "freeing values"]
    assert log == ["reading input", "Worker.record", "ran", "writing Worker.record"]


def test_both_are_refused(workers, monkeypatch):
    monkeypatch.setenv(NVTX, "1")
    monkeypatch.setenv(TORCH, "true")
    with pytest.raises(ValueError, match=r"NVTX_PROFILING and .*TORCH_PROFILING are both set"):
        chain(workers[0].echo)
