"""Distributed arrays whose chunks are on GPUs, against NumPy."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tensorwire import arrays
from tensorwire.arrays import distributed_array
from tensorwire.arrays.run import graphs, sweeper
from tensorwire.channels.accelerator import pinned
from tests.gpu.rig import IS_REAL, second_gpu, start, use_cupy
from tests.support.actors import Worker
from tests.support.plain_cluster import PlainCluster

cupy = pytest.importorskip("cupy")

GRID = np.random.default_rng(0).normal(size=(7, 5)) * 4
ON_GPU = "cupy" if IS_REAL else "strict_cupy"
DTYPES = [bool, np.int8, np.int16, np.uint32, np.float16, np.float32, np.complex128]


def prepare(actor):
    use_cupy(actor)
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())  # CuPy's stays the default, so the two can race


@pytest.fixture(scope="module", autouse=True)
def plain_cluster(_actors):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda actor: actor.run(prepare), _actors))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "cluster", PlainCluster())
        patch.setattr(sweeper, "LINGER_SECONDS", 0.05)
        yield
        gc.collect()


@pytest.fixture(scope="module")
def cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        actor = start(Worker)
    actor.call("echo", None)
    yield actor
    actor.end()


@pytest.fixture
def rows(actors):
    a, b, c = actors
    return {a: slice(0, 3), b: slice(2, 5), c: slice(4, None)}


@pytest.fixture
def columns(actors):
    a, b, c = actors
    return {c: np.s_[:, ::2], a: [np.s_[:4, 1::2], np.s_[:, 4]], b: np.s_[3:, 1:4]}


def check(array, expected):
    got, expected = array.get(), np.asarray(expected)
    assert (type(got), got.shape, got.dtype) == (np.ndarray, expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        tolerance = 64 * np.finfo(expected.dtype).eps
        # A GPU adds in another order, and fuses products, so a sum near zero has its terms' error.
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=16 * tolerance)
    else:
        np.testing.assert_array_equal(got, expected)


def library_of(chunk, _index):
    return type(chunk).__module__.rpartition(".")[2]


def libraries(array):
    return {name for names in array.call_on_chunks(library_of).values() for name in names}


def weighted_sum(first, second):
    return first * 5 + second


def test_creation(rows, columns):
    made = [
        (distributed_array(GRID, columns), GRID),
        (
            distributed_array(np.asfortranarray(GRID)[::-1].astype(">f4"), rows),
            np.float32(GRID[::-1]),
        ),
        (distributed_array(np.float32(3), dict.fromkeys(rows, ())), np.float32(3)),
        (arrays.zeros((7, 5), rows, np.int16), np.zeros((7, 5), np.int16)),
        (arrays.full((7, 5), 2.5, columns, mode="sum"), np.full((7, 5), 2.5)),
        (
            arrays.from_function(weighted_sum, (7, 5), columns),
            np.arange(35).reshape(7, 5),
        ),
    ]
    for array, expected in made:
        check(array, expected)
        assert libraries(array) == {ON_GPU}


def conjugated(index):
    return torch.tensor(GRID * 1j, requires_grad=True).cuda()[index].conj()


def test_actors_supply_host_arrays_and_tensors(rows):
    check(arrays.from_chunks(GRID.__getitem__, GRID.shape, rows), GRID)
    check(arrays.from_chunks(conjugated, GRID.shape, rows, complex), GRID * -1j)


def test_elementwise(rows, columns):
    x, y = distributed_array(GRID, rows), distributed_array(np.float32(GRID[::-1]), columns)
    for formula in [
        lambda x, y: np.sin(x) * y + 2,
        lambda x, y: y * 2.5 - np.float32(1) + GRID[0],
        lambda x, y: (x > y) ^ (y.astype(np.int16) % 2 == 0),
        lambda x, y: x[::-1, 1:].T - y[:, -2::-1].T,
        lambda x, y: x[2, 3] * y[None, 6] + x[0, 0],
        lambda x, y: np.add(y, y, dtype=np.float64),
        lambda x, y: x[:0] + 1,
        lambda x, y: x.astype(np.int8) * np.int64(100),
    ]:
        check(formula(x, y), formula(GRID, np.float32(GRID[::-1])))
    check(arrays.apply(weighted_sum, x, GRID), GRID * 6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_moves_between_gpus(rows, columns, dtype):
    values = (GRID % 3 // 1).astype(dtype)
    with arrays.count_traffic() as traffic:
        moved = distributed_array(values, rows).reshard(columns)
    assert traffic.between_devices and not traffic.to_driver
    for actor, chunks in moved.all_chunks().items():
        for chunk, index in zip(chunks, moved.index_map[actor], strict=True):
            np.testing.assert_array_equal(chunk, values[index], strict=True)


def test_modes(rows, columns):
    for values in (GRID, GRID.astype(np.int16), GRID > 0):
        for mode in arrays.Mode:
            x = distributed_array(values, rows).change_mode(mode).reshard(columns)
            check(x, values)
            check(x.change_mode(arrays.REPLICA), values)


def test_reductions(columns):
    for values in (GRID, GRID.astype(np.int16) % 3, GRID > 0):
        x = distributed_array(values, columns)
        for method in ("sum", "prod", "min", "max", "mean", "all", "any"):
            for options in ({}, {"axis": -1}, {"axis": 0, "keepdims": True}, {"axis": ()}):
                check(getattr(x, method)(**options), getattr(values, method)(**options))
        check(x.sum().max() + 1, values.sum() + 1)


def test_matmul(rows, columns):
    for values in (GRID, GRID.astype(np.int32)):
        x, y = distributed_array(values, rows), distributed_array(values, columns)
        for product in [
            lambda x, y: x @ y.T,
            lambda x, y: x[::-1].T @ y[:, 0],
            lambda x, y: x[:, None] @ y.T,
        ]:
            check(product(x, y), product(values, values))


def diffuse(u, rate):
    u[1:-1] += rate * (u[:-2] + u[2:] - 2 * u[1:-1])
    return u


def test_a_compiled_stencil_keeps_its_halos_on_the_gpus(rows):
    u, expected, step = distributed_array(GRID, rows), GRID.copy(), arrays.compile(diffuse)
    with arrays.count_traffic() as traffic:
        for rate in np.linspace(0.1, 0.2, 10).tolist():
            u, expected = step(u, rate), diffuse(expected, rate)
    check(u, expected)
    assert traffic.between_devices and not traffic.to_driver
    plan = str(step.graph.plan)
    assert "tensors by CUDA IPC" in plan
    assert ("tensors by group" in plan) == bool(second_gpu())


def forbid_downloads(actor):
    def refuse(*_, **__):
        raise AssertionError("a piece went to the host")

    actor.patch = pytest.MonkeyPatch()
    actor.patch.setattr(cupy.ndarray, "get", refuse)
    actor.patch.setattr(pinned, "take", refuse)
    for name in ("cpu", "numpy", "__reduce_ex__"):
        actor.patch.setattr(type(actor.buffer), name, refuse)


def allow_downloads(actor):
    actor.patch.undo()


def test_single_operations_keep_pieces_on_the_gpus(actors, rows, columns):
    x = distributed_array(GRID, rows)
    x.reshard(columns) + x  # an IPC edge sends its first message through the host, while it tries
    for actor in actors:
        actor.run(forbid_downloads)
    try:
        moved = x.reshard(columns) + x
        with pytest.raises(AssertionError, match="went to the host"):
            moved.get()
    finally:
        for actor in actors:
            actor.run(allow_downloads)
    check(moved, GRID * 2)
    devices = sorted(x._chunked.layout.devices, key=lambda device: device.number)
    plan = str(graphs.graph_for(devices, [tuple(devices[:2])]).plan)  # it joins them all
    assert plan.count("tensors by CUDA IPC") == (2 if second_gpu() else 6)
    assert plan.count("tensors by group") == (4 if second_gpu() else 0)


def test_gpus_and_a_cpu_share_an_array(actors, cpu):
    a, _, c = actors
    x = distributed_array(GRID, {a: slice(0, 3), cpu: slice(2, 5), c: slice(4, None)})
    y = x.reshard({cpu: np.s_[:, :2], c: np.s_[:, 2:4], a: np.s_[:, 3:]})
    assert libraries(y) == {"numpy", ON_GPU}
    check((x * y).sum(axis=0) + 1, (GRID * GRID).sum(axis=0) + 1)
    check(x @ y.T, GRID @ GRID.T)
    check(arrays.compile(diffuse)(x, 0.1), diffuse(GRID.copy(), 0.1))


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", np.longdouble])
def test_a_dtype_that_cupy_lacks_is_named(rows, dtype):
    x = distributed_array(GRID, rows)
    for make in (
        lambda: distributed_array(np.zeros(7, dtype), rows),
        lambda: arrays.zeros(7, rows, dtype),
    ):
        with pytest.raises(ValueError, match="Unsupported dtype") as caught:
            make()
        assert str(np.dtype(dtype)) in str(caught.value)
    check(x, GRID)


def test_writing_in_place(rows, columns):
    def change(x, y):
        x += y
        x[1:] = x[:-1]
        x[::2, 1] = 7
        np.multiply(x, 2, out=x, where=y > 0)
        np.copyto(x, -1.5, where=GRID < -3)
        np.add(1, 2, out=x[0])
        return x

    for mode in ("replica", "sum"):
        changed = change(distributed_array(GRID, rows, mode), distributed_array(GRID, columns))
        check(changed, change(GRID.copy(), GRID))


def test_numpys_functions(rows, columns):
    x, y = distributed_array(GRID, rows), distributed_array(GRID[::-1], columns)
    for formula in [
        lambda x, y: np.where(x > 0, y, 0.5),
        lambda x, y: np.where(True, x, y),
        lambda x, y: np.clip(x, -1, None),
        lambda x, y: np.clip(0.5, x, x + 1),
        lambda x, y: np.round(x, 1),
        lambda x, y: np.isclose(x, y),
        lambda x, y: np.real(x) + np.imag(x) + np.imag(x * 1j),
    ]:
        check(formula(x, y), formula(GRID, GRID[::-1]))


def test_ufuncs_take_numpys_options_and_give_two_results(rows):
    x = distributed_array(GRID, rows)
    for formula in [
        lambda x: np.less(x, 1.5, dtype=bool),
        lambda x: np.abs(x * 1j, dtype=np.float64),
        lambda x: np.multiply(x, 3, signature="ff->f"),
        lambda x: np.add(x, np.float64(1.5), dtype=np.int16, casting="unsafe"),
        lambda x: np.divmod(x, 2)[1],
        lambda x: np.frexp(x)[1],
    ]:
        check(formula(x), formula(GRID))
    with pytest.raises(TypeError, match="CuPy has no spacing"):
        np.spacing(x)


def test_a_negative_zero_keeps_its_sign(rows):
    x = arrays.full(7, -0.0, rows)
    assert np.signbit(x.get()).all() and np.signbit(x.change_mode("sum").get()).all()
    np.copyto(masked := arrays.ones(7, rows), -0.0, where=np.ones(7, bool))
    assert np.signbit(masked.get()).all()


def test_an_elementwise_kernel(rows, columns):
    x, y = distributed_array(GRID, rows), distributed_array(GRID[::-1], columns)
    kernel = cupy.ElementwiseKernel("T x, T y, T a", "T z, bool w", "z = a * x + y; w = x > y")
    total, is_larger = kernel(x, y, 2)
    check(total, 2 * GRID + GRID[::-1])
    check(is_larger, GRID[::-1] < GRID)
    check(kernel(x, x, 2)[0], 3 * GRID)
    check(cupy.sin(x), np.sin(GRID))


def test_an_elementwise_kernel_reads_the_output_that_it_is_given(rows, columns):
    accumulate = cupy.ElementwiseKernel("T x", "U z", "z += x")
    for mode in ("replica", "sum"):
        total = distributed_array(np.float32(GRID), columns, mode)
        assert accumulate(distributed_array(GRID, rows), total) is total
        check(total, np.float32(GRID * 2))
