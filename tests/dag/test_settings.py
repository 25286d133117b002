"""Options, the DAGContext and the environment."""

import asyncio
import sys

import pytest

from tensorwire.dag import (
    CapacityExceededError,
    DAGContext,
    InputNode,
    MultiOutputNode,
    ResultTimeoutError,
    SubmitTimeoutError,
    as_completed,
)
from tensorwire.dag.settings import Settings, name_options
from tests.support.actors import MAX_WAIT, chain


def resolve(*args, **options):
    return Settings.resolve(name_options(args, options), {})


@pytest.fixture
def context():
    yield DAGContext.get_current()
    vars(DAGContext.get_current()).clear()


def test_options_have_both_spellings_and_rays_positions():
    expected = Settings(submit_timeout=3, buffer_size_bytes=100, max_inflight_executions=7)
    assert resolve(submit_timeout=3, buffer_size_bytes=100, max_inflight_executions=7) == expected
    assert (
        resolve(_submit_timeout=3, _buffer_size_bytes=1e2, _max_inflight_executions=7) == expected
    )
    assert resolve(3, 100, True, 7, None, False, "create") == expected
    assert resolve() == resolve(submit_timeout=-1) == Settings()


def test_an_argument_beats_the_context_which_beats_the_environment(monkeypatch, context):
    monkeypatch.setenv("RAY_CGRAPH_get_timeout", " 4 ")
    assert resolve().get_timeout == context.get_timeout == 4
    monkeypatch.setenv("TENSORWIRE_GET_TIMEOUT", "2.5")
    assert resolve().get_timeout == 2.5
    context.get_timeout = -1
    assert resolve().get_timeout is None
    assert resolve(get_timeout=1).get_timeout == 1
    context.get_timeout = None
    assert resolve().get_timeout == 2.5


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"submit_timout": 1}, TypeError, "no option 'submit_timout'.*submit_timeout"),
        ({"submit_timeout": 1, "_submit_timeout": 2}, TypeError, "'submit_timeout' twice"),
        ({"submit_timeout": "soon"}, TypeError, "submit_timeout.*'soon'"),
        ({"get_timeout": float("nan")}, ValueError, "get_timeout"),
        ({"_buffer_size_bytes": 0}, ValueError, "buffer_size_bytes"),
        ({"max_inflight_executions": 1.5}, ValueError, "max_inflight_executions"),
        ({"max_buffered_results": True}, ValueError, "max_buffered_results"),
        ({"enable_asyncio": "yes"}, ValueError, "enable_asyncio"),
        ({"_overlap_gpu_communication": "on"}, ValueError, "overlap_gpu_communication"),
        ({"_default_communicator": object()}, ValueError, "default_communicator"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        resolve(**options)


@pytest.mark.parametrize(
    "variable",
    [
        "RAY_CGRAPH_get_timeout",
        "RAY_CGRAPH_read_iteration_timeout_s",
        "RAY_CGRAPH_overlap_gpu_communication",
        "TENSORWIRE_MAX_INFLIGHT_EXECUTIONS",
    ],
)
def test_a_malformed_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ValueError, match=f"{variable}.*'lots'"):
        resolve()


def test_a_switch_that_is_not_supported_is_warned_of(monkeypatch):
    monkeypatch.setenv("RAY_CGRAPH_ENABLE_PROFILING", "1")
    with pytest.warns(UserWarning, match="ENABLE_PROFILING"):
        resolve()


def test_the_context_refuses_typos_and_bad_values(context):
    with pytest.raises(AttributeError, match="get_timout"):
        context.get_timout = 1
    with pytest.raises(ValueError, match=r"DAGContext\.buffer_size_bytes"):
        context.buffer_size_bytes = -5


@pytest.mark.parametrize("where", ["environment", "context", "Ray's context"])
def test_get_timeout_is_read_at_compile_time(ray, workers, gate, monkeypatch, context, where):
    with monkeypatch.context() as patch:
        if where == "environment":
            patch.setenv("RAY_CGRAPH_get_timeout", "0.2")
        else:
            chosen = context if where == "context" else ray.dag.DAGContext.get_current()
            patch.setattr(chosen, "get_timeout", 0.2)
        graph = chain(workers[0].obey)
    ref = graph.execute(gate)
    with pytest.raises(ray.exceptions.RayChannelTimeoutError, match=r"0\.2 s"):
        ray.get(ref)
    gate.open()
    assert ray.get(ref, timeout=MAX_WAIT) == "passed"
    graph.teardown()


def test_submit_timeout_raises_and_submits_nothing(ray, workers, gate):
    with chain(workers[0].obey, workers[1].record, _submit_timeout=0.1) as graph:
        accepted = [graph.execute(gate)]
        with pytest.raises(ray.exceptions.RayChannelTimeoutError, match="not submitted"):
            while True:
                accepted.append(graph.execute(len(accepted)))
        gate.open()
    assert ray.get(workers[1].history.remote()) == ["passed", *range(1, len(accepted))]


def test_max_inflight_executions_counts_unread_results_as_ray_does(ray, workers):
    with chain(workers[0].echo, _max_inflight_executions=2) as graph:
        first, second = graph.execute(1), graph.execute(2)
        graph.drain()
        with pytest.raises(ray.exceptions.RayCgraphCapacityExceeded, match="max_inflight"):
            graph.execute(3)
        assert second.get() == 2  # which takes the first out of flight too
        refs = [first, graph.execute(3), graph.execute(4)]
        assert ray.get(refs) == [1, 3, 4]
        for n in range(100):
            graph.execute(n)
            graph.drain()  # a dropped ref does not count once it has finished


def test_dropped_executions_count_toward_max_inflight_until_they_finish(workers, gate):
    with chain(workers[0].obey, max_inflight_executions=3) as graph:
        for order in (gate, 1, 2):
            graph.execute(order)
        with pytest.raises(CapacityExceededError):
            graph.execute(3)
        assert graph.status().submitted == 3
        gate.open()
        graph.drain()
        assert [graph.execute(n).get() for n in range(5)] == list(range(5))


def test_an_execution_that_failed_early_holds_the_next_back_until_it_ends(workers, gate):
    with InputNode() as inp:
        output = MultiOutputNode([workers[0].obey.bind(inp[0]), workers[1].obey.bind(inp[1])])
    with output.compile(max_inflight_executions=1, submit_timeout=0.1) as graph:
        with pytest.raises(KeyError):
            graph.execute(KeyError(), gate)[0].get(MAX_WAIT)
        with pytest.raises(SubmitTimeoutError):
            graph.execute(1, 2)
        gate.open()
        graph.drain()
        assert graph.execute(1, 2)[1].get(MAX_WAIT) == 2


def test_no_room_and_a_late_result_have_their_own_classes(ray, workers, gate):
    async def fill():
        while True:
            await graph.execute_async(0)

    async def read():
        await ref

    with chain(workers[0].obey, submit_timeout=0, get_timeout=0) as graph:
        ref, seen = graph.execute(gate), []
        gate.wait_until_reached()  # or it could make room later, by taking its input
        for call in (
            lambda: asyncio.run(fill()),
            lambda: graph.execute(0),
            ref.get,
            lambda: asyncio.run(read()),
            graph.drain,
            lambda: list(as_completed([ref], 0)),
        ):
            with pytest.raises(ray.exceptions.RayChannelTimeoutError) as caught:
                call()
            seen.append(caught.type)
        assert seen == [SubmitTimeoutError] * 2 + [ResultTimeoutError] * 4
        gate.open()
        graph.drain(MAX_WAIT)


def test_max_buffered_results(ray, workers):
    with chain(workers[0].echo, _max_buffered_results=2) as graph:
        refs = [graph.execute(n) for n in range(3)]
        with pytest.raises(ray.exceptions.RayCgraphCapacityExceeded, match="max_buffered"):
            refs[2].get(MAX_WAIT)
        assert [refs[n].get(MAX_WAIT) for n in (1, 2, 0)] == [1, 2, 0]


def test_minus_one_and_maxsize_lift_a_limit(context):
    context.max_inflight_executions = context.max_buffered_results = 1
    options = {"max_inflight_executions": -1, "max_buffered_results": sys.maxsize}
    settings = Settings.resolve(options, {})
    assert (settings.max_inflight_executions, settings.max_buffered_results) == (None, 2**62)
