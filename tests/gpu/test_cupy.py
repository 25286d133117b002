"""CuPy arrays on hinted edges, and CuPy's device and stream in steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tensorwire.channels import testing
from tensorwire.dag import InputNode
from tensorwire.dag.runtime.worker.thread_state import ThreadFollower, ThreadState
from tests.gpu.rig import IS_REAL, nccl_among, second_gpu, start, use_cupy
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

cupy = pytest.importorskip("cupy")

GRID = np.arange(12.0).reshape(3, 4)
STREAMS = ["default", "own", "per thread"]


def prepare(actor):
    use_cupy(actor)
    actor.torch_stream = torch.cuda.current_stream()


def use_streams(actor, kind):
    """Unless they are the defaults, CuPy's and torch's can race."""
    torch.cuda.synchronize()
    torch.cuda.set_stream(actor.torch_stream if kind == "default" else torch.cuda.Stream())
    shared = {"default": cupy.cuda.Stream.null, "per thread": cupy.cuda.Stream.ptds}
    return (shared.get(kind) or cupy.cuda.Stream(non_blocking=True)).use().ptr


@pytest.fixture(scope="module", autouse=True)
def _prepared(_actors):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda actor: actor.run(prepare), _actors))


@pytest.fixture(autouse=True)
def _default_streams_afterwards(actors):
    yield
    for actor in actors:
        actor.run(use_streams, "default")


@pytest.fixture(params=["ipc", "nccl", "overlapped nccl"])
def way(request, actors):
    """The writer, the reader, the transport, and the options of `compile`."""
    if request.param == "ipc":
        return *actors[:2], "nccl", {}
    ends = actors[0], actors[2]
    return *ends, nccl_among(ends), {"overlap_gpu_communication": "overlapped" in request.param}


def compile_edge(way, make, *uses, **hint):
    writer, reader, transport, options = way
    with InputNode() as inp:
        sent = writer.bind("apply", make, inp).with_tensor_transport(transport, **hint)
        output = reader.bind("collect", *(reader.bind("apply", use, sent) for use in uses))
    return compile_plain(output, get_timeout=MAX_WAIT, **options)


def forms(grid):
    views = [grid, grid.transpose((1, 0)), grid[::-1, ::2], grid[1, 2, ...], grid[:0]]
    return views + [grid.astype(kind) for kind in (bool, "i2", "u8", "f2", "c16")]


def nested(grid):
    own = cupy.asarray(grid)
    return {"forms": forms(own), "twice": (own, own), "tensor": torch.ones(2, device="cuda")}


def describe(value):
    assert value["twice"][0] is value["twice"][1] and value["tensor"].is_cuda
    assert {type(array) for array in value["forms"]} == {cupy.ndarray}
    return [array.get() for array in value["forms"]]


def forbid_downloads(actor):
    def refuse(*_, **__):
        raise AssertionError("an array went to the host")

    actor.patch = pytest.MonkeyPatch()
    actor.patch.setattr(cupy.ndarray, "__reduce__", refuse)


def allow_downloads(actor):
    actor.patch.undo()


def test_arrays_of_any_layout_and_dtype_stay_on_the_gpu(way):
    way[0].run(forbid_downloads)
    try:
        with compile_edge(way, nested, describe) as graph:
            for grid in (GRID, GRID + 1):
                [got], _ = graph.execute(grid).get()
                for array, expected in zip(got, forms(grid), strict=True):
                    np.testing.assert_array_equal(array, expected, strict=True)
    finally:
        way[0].run(allow_downloads)


_buffers = []


def refill(number):
    _buffers[:] = _buffers or [cupy.empty(1 << 14, np.float32)]
    _buffers[0][...] = number
    return _buffers[0]


def spoil(array):
    found = array.max()
    array[...] = -1
    return found.get().item()


@pytest.mark.parametrize(
    "kind",
    [kind if kind == "own" else pytest.param(kind, marks=pytest.mark.long) for kind in STREAMS],
)
def test_a_reused_array_arrives_as_a_snapshot_for_each_user(way, kind):
    for actor in way[:2]:
        actor.run(use_streams, kind)
    with compile_edge(way, refill, spoil, spoil, static_shape=True, direct_return=True) as graph:
        refs = [graph.execute(n) for n in range(8)]
        assert [ref.get()[0] for ref in refs] == [(n, n) for n in range(8)]
    for actor in way[:2]:
        actor.run(forget_buffer)


def forget_buffer(_actor):
    torch.cuda.synchronize()
    _buffers.clear()


def counts(_actor):
    from tests.gpu import strict_cupy

    return testing.current_simulation().counts, len(strict_cupy.launches)


def upload(array):
    return cupy.asarray(array)


def shape_of(array):
    return array.shape


@pytest.mark.skipif(IS_REAL, reason="only the simulator counts copies")
@pytest.mark.parametrize("overlaps", [False, True])
def test_an_array_is_copied_once_on_each_gpu_and_nobody_waits(actors, overlaps):
    ends, options = (actors[0], actors[2]), {"overlap_gpu_communication": overlaps}
    with compile_edge((*ends, nccl_among(ends), options), upload, shape_of) as graph:
        before = [actor.run(counts) for actor in ends]
        assert graph.execute(GRID).get()[0] == (GRID.shape,)
        after = [actor.run(counts) for actor in ends]
    for (first, earlier), (last, later), expected in zip(before, after, (2, 1), strict=True):
        used = last - first
        assert later - earlier == expected  # one of the writer's is its step's
        assert used.nccl_calls == 1
        assert not (used.kernels or used.copies_to_host or used.host_synchronizations)


def test_a_static_shape_is_kept_to(actors):
    with compile_edge((*actors[:2], "nccl", {}), upload, shape_of, static_shape=True) as graph:
        graph.execute(GRID).get()
        with pytest.raises(ValueError, match=r"float64\[3, 4\].*float64\[4, 3\]"):
            graph.execute(GRID.T).get()


def stream_in_use(_):
    return cupy.cuda.get_current_stream().ptr


def test_steps_have_the_actors_stream(actors):
    first = actors[0].run(use_streams, "own")
    with InputNode() as inp:
        output = actors[0].bind("apply", stream_in_use, inp)
    with compile_plain(output, get_timeout=MAX_WAIT) as graph:
        assert graph.execute(0).get() == first != 0


def follow_each_change(_actor):
    """What the follower has begun on one stream, it finishes on the next."""
    found, array = [], cupy.empty(4, np.float32)

    def step(state, number):
        follower.follow(state)
        array[...] = number
        return stream_in_use(None)

    with ThreadPoolExecutor(1) as thread, ThreadFollower() as follower:
        for number, kind in enumerate(["own", "own", "default", "own"]):
            chosen = (
                cupy.cuda.Stream(non_blocking=True) if kind == "own" else cupy.cuda.Stream.null
            ).use()
            state = ThreadState()
            state.torch = {}  # whose waits would hide the lack of CuPy's
            found.append(chosen.ptr == thread.submit(step, state, number).result())
    return found, array.get().tolist()


def test_a_change_of_stream_is_followed_in_order(actors):
    assert actors[0].run(follow_each_change) == ([True] * 4, [3] * 4)


class TwoGpus:
    def __init__(self):
        if not IS_REAL:
            testing.simulate_gpu(0, 1)
        prepare(self)


def follow_to_the_second_gpu(_actor):
    cupy.cuda.Device(1).use()
    chosen, found = cupy.cuda.Stream().use(), []
    state = ThreadState()
    state.torch = {}  # as in an actor that has not imported it
    with ThreadPoolExecutor(1) as thread:
        thread.submit(state.run, lambda: found.append(cupy.empty(1).device.id)).result()
        return found, thread.submit(stream_in_use, None).result() == chosen.ptr


@pytest.mark.skipif(not second_gpu(), reason="needs two GPUs")
def test_the_device_is_followed():
    actor = start(TwoGpus)
    try:
        assert actor.run(follow_to_the_second_gpu) == ([1], True)
    finally:
        actor.end()


def test_a_snapshot_of_a_thread_does_not_start_cuda(monkeypatch):
    def not_initialized():
        raise RuntimeError("CUDA_ERROR_NOT_INITIALIZED")

    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", not_initialized)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: pytest.fail("it has started"))
    assert ThreadState().cupy is None
