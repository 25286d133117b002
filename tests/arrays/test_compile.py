"""arrays.compile."""

import contextlib
import gc
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import arrays
from tensorwire.arrays import distributed_array, split, with_halo
from tensorwire.arrays.api import compiled
from tensorwire.dag import CompiledDAG
from tests.arrays.test_lifetime import by_rows, held
from tests.support.leaks import eventually

DATA = np.random.default_rng(0).random((6, 6))
Point = namedtuple("Point", "first second")


@pytest.fixture
def x(actors):
    yield (array := by_rows(actors[:2], DATA))
    del array._chunked  # pytest holds a fixture's value until after the leak check


def heat(u, rate):
    inner = u[1:-1, 1:-1]
    inner += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner)
    return u


@pytest.mark.parametrize(
    "function",
    [
        lambda a, c, w: np.sin(a) * c + w,
        lambda a, c, w: (a - a.mean(axis=0)) / a.std() * (1 - c) ** 2,
        lambda a, c, w: a.T @ a @ (w * c)[::-1],
        lambda a, c, w: np.where(a > c, a.T, np.exp(w).sum()).max(axis=1),
        lambda a, c, w: heat(a.copy(), c)[::2].T,
    ],
)
def test_it_equals_numpy_and_the_eager_result(x, function):
    step = arrays.compile(function)
    for c, w in [(0.25, np.arange(6.0)), (0.75, np.ones(6))]:
        result, eager = step(x, c, w), function(x, c, w)
        assert_allclose(result.get(), function(DATA, c, w))
        assert_array_equal(result.get(), eager.get())
        assert (result.index_map, result.mode) == (eager.index_map, eager.mode)


def test_each_call_is_one_execution_and_updates_in_place(actors, x, monkeypatch):
    expected = DATA.copy()
    u = distributed_array(DATA, with_halo(split(DATA.shape, actors[:2]), DATA.shape))
    step, executed, execute = arrays.compile(heat), [], CompiledDAG.execute
    step(u, 0.0)
    anchors = [device.anchor for device in u._chunked.layout.devices]  # which take the garbage
    monkeypatch.setattr(CompiledDAG, "execute", lambda g, *a: executed.append(g) or execute(g, *a))
    with arrays.count_traffic() as traffic:
        for rate in (0.1, 0.2, 0.15):
            assert step(u, rate) is u
            heat(expected, rate)
    assert [graph for graph in executed if graph not in anchors] == [step.graph] * 3
    assert traffic.to_driver == 0 < traffic.between_devices
    assert_allclose(u.get(), expected)


def test_it_is_traced_once_for_each_signature(x):
    traces = []
    step = arrays.compile(lambda a, n: traces.append(n) or a * n)
    cases = [(x, 2), (x, 3), (x, True), (x, 1), (x.T, 2), (x.astype("f4"), 2)]
    cases += [(x, 0.5), (x, np.ones(6)), (x, np.ones((6, 1))), (x, np.float32(2))]
    for _ in range(2):
        for array, n in cases:
            assert_array_equal(
                step(array.copy() if array is x else array, n).get(), array.get() * n
            )
    assert_array_equal(step(x, 7.0).get(), DATA * 7)
    assert len(traces) == len(cases)


def test_too_many_signatures_warn(x, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_VERSIONS", 2)
    row = arrays.compile(lambda a, n: a[n])
    row(x, 0), row(x, 1)
    with pytest.warns(UserWarning, match="as a float"):
        assert_array_equal(row(x, slice(2, 4)).get(), DATA[2:4])


def test_containers_keywords_and_nested_functions(x):
    inner = arrays.compile(lambda a, by: a * by)

    @arrays.compile
    def outer(state, *, scale, shift=1):
        point = state["points"][0]
        return {"sum": [inner(point.first, scale) + shift], "more": Point(point.second * 2, "text")}

    for scale in (2.0, 3.0):
        result = outer({"points": [Point(x, scale)]}, shift=5, scale=scale)
        assert_array_equal(result["sum"][0].get(), DATA * scale + 5)
        assert result["more"] == Point(scale * 2, "text")


def test_keywords_are_not_mistaken_for_a_tuple_and_a_dict():
    count = arrays.compile(lambda *args, **kwargs: (len(args), len(kwargs)))
    assert [count(1, a=2), count((1,), {"a": 2})] == [(1, 1), (2, 0)]


def test_each_instance_has_its_own_method_which_does_not_keep_it(x):
    @dataclass
    class Model:
        weights: object

        @arrays.compile
        def step(self, a):
            traces.append(1)
            self.weights += a

    traces, models = [], [Model(x * 1), Model(x * 2)]
    for model in models * 2:
        model.step(x)
    assert_allclose([model.weights.get() for model in models], [DATA * 3, DATA * 4])
    assert len(traces) == 2
    graph, dropped = weakref.ref(models[0].step.graph), weakref.ref(models.pop(0))
    assert dropped() is None
    eventually(lambda: graph() is None)


def test_aliased_arguments(x):
    @arrays.compile
    def step(a, b):
        a += 1
        return a + b

    assert_allclose(step(x.copy(), x).get(), 2 * DATA + 1)
    assert_allclose(step(x, x).get(), 2 * DATA + 2)
    assert_allclose(step(x, x.T).get(), DATA + DATA.T + 4)


def test_closed_over_arrays_are_read_and_written_as_they_are_now(x):
    total = x * 0

    @arrays.compile
    def accumulate(a):
        np.add(total, a, out=total)
        return total

    assert accumulate(x) is total
    total *= 10
    assert_allclose(accumulate(x).get(), 11 * DATA)
    with pytest.raises(ValueError, match="both its argument and one that it closes over"):
        accumulate(total)


def test_returned_views_share_memory_as_they_would_eagerly(x):
    @arrays.compile
    def views(a):
        new = a + 1
        return a[1:], new, new.T

    tail, new, flipped = views(x)
    tail[...], new[0] = 0, 7
    assert_array_equal(x.get(), np.vstack([DATA[:1], np.zeros((5, 6))]))
    assert_array_equal(flipped[:, 0].get(), [7] * 6)


def test_results_share_nothing_with_constants_arguments_or_other_calls(x):
    constant, given, layout = DATA.copy(), DATA.copy(), x.index_map

    @arrays.compile
    def make(values):
        placed = [distributed_array(one, layout) for one in (constant, values, values)]
        return [*placed, arrays.zeros(DATA.shape, layout) + constant, constant + 0]

    first = make(given)
    constant += 1
    for result in first:
        result += 1
    second = make(given)
    for results, expected in [(first, DATA + 1), (second, DATA)]:
        assert_array_equal([*(one.get() for one in results[:-1]), results[-1]], [expected] * 5)
    assert_array_equal(given, DATA)


def test_floating_point_errors_follow_errstate_inside_and_outside(x):
    plain = arrays.compile(lambda a: a / 0)

    @arrays.compile
    def quiet(a, b):
        with np.errstate(divide="ignore"):
            ratio = a / 0
        return ratio, 1 / b

    with pytest.warns(RuntimeWarning, match="divide by zero"):
        plain(x)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        plain(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.isinf(quiet(x, x + 0)[0].get()).all()
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        quiet(x, x * 0)


def add_to(a, w):
    w += 1


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda a, w: a.get(), RuntimeError, r"get\(\) needs an array's values"),
        (lambda a, w: bool(a.any()), RuntimeError, "needs an array's values"),
        (lambda a, w: a.call_on_chunks(print), RuntimeError, "needs an array's values"),
        (lambda a, w: a if w[0] > 0 else -a, TypeError, "changes from call to call"),
        (add_to, TypeError, "cannot write to an ordinary array"),
        (lambda a, w: np.add.at(w, 0, 1), TypeError, "cannot write to an ordinary array"),
        (lambda a, w: np.clip(w, 0, 0, w), ValueError, "read-only"),
        (lambda a, w: np.clip(w, 0, 0, np.ones(6)), TypeError, "cannot write to an ordinary"),
        (lambda a, w: {1.0: a}.get(w[0]), TypeError, "changes from call to call"),
        (lambda a, w: arrays.apply(lambda b: b * w[0], a), TypeError, "cannot close over it"),
        (lambda a, w: SimpleNamespace(a=a + 1), TypeError, "use a tuple, list or dict"),
    ],
)
def test_what_cannot_be_traced_is_refused_and_changes_nothing(x, function, error, words):
    def step(a, w):
        a += 1
        return function(a, w)

    w = np.ones(6)
    with pytest.raises(error, match=words):
        arrays.compile(step)(x, w)
    assert_array_equal((x * w).get(), DATA)


def test_bad_arguments_are_refused(x):
    with pytest.raises(TypeError, match="cannot take a set"):
        arrays.compile(lambda a: a)({1})
    with pytest.raises(TypeError, match="changes a list or dict"):
        arrays.compile(lambda state: state.update(u=state["u"] + 1))({"u": x})


def test_what_leaks_from_a_trace_raises_when_it_is_used(x):
    leaked = []
    arrays.compile(lambda a, c: leaked.extend([a + 1, c]))(x, 1.0)
    array, number = leaked
    uses = [array.get, lambda: x + array, lambda: x * number, lambda: number * 2]
    uses.append(lambda: arrays.compile(lambda a: a + array)(x))
    uses.append(lambda: arrays.compile(lambda a: a + 1)(array))
    uses.append(lambda: arrays.compile(lambda a, c: a * number)(x, 5.0))
    for use in uses:
        with pytest.raises(RuntimeError, match=r"only (while|in a trace)"):
            use()


def test_an_error_that_the_function_catches(x):
    def tolerant(attempt):
        def step(a):
            with contextlib.suppress(Exception):
                attempt(a)
            return a + a.T

        return arrays.compile(step)

    assert_array_equal(tolerant(lambda a: a + np.ones(5))(x).get(), DATA + DATA.T)
    leaked = []
    arrays.compile(leaked.append)(x)
    for attempt in (lambda a: float(a.sum()), lambda a: a + a.T + leaked[0].T):
        with pytest.raises(RuntimeError, match="caught an error that came of being traced"):
            tolerant(attempt)(x)


def test_teardown_and_collection(actors, x):
    def closing_over(kept):
        return arrays.compile(lambda a: a + kept.T)

    step = closing_over(x + 1)
    with pytest.raises(RuntimeError, match="no graph until"):
        step.graph  # noqa: B018
    results = [step(x)]
    for stops_the_graph in (False, True):
        graph = step.graph
        (graph if stops_the_graph else step).teardown()
        results.append(step(x))
        assert graph.is_teardown and not step.graph.is_teardown
    session = step.graph._session
    del step
    gc.collect()
    eventually(lambda: session.supervisor.stopped.is_set())
    assert_allclose([one.get() for one in results], [DATA + DATA.T + 1] * 3)
    eventually(lambda: held(actors[:2]) == [4, 4])  # the results and x
