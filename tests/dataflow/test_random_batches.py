"""The random graphs of test_random.py, with every plain step batched."""

import pytest

from tensorwire.dag import CompiledDAG
from tests.hosts import rig

from .random_batches import AsyncBatches, Batches
from .random_steps import Steps
from .test_random import (  # noqa: F401
    IS_ASYNC,
    PlainAsyncSteps,
    _Cluster,
    _only_the_steps_errors_are_logged,
    exercise_all,
)


class BatchedSteps(Batches, Steps):
    pass


class BatchedAsyncSteps(AsyncBatches, PlainAsyncSteps):
    pass


@pytest.mark.parametrize(
    ("seeds", "spans_hosts"),
    [
        (range(2001, 2005), False),  # each fifth seed imports torch
        (range(3001, 3005), True),
        pytest.param(range(2005, 2100), False, marks=pytest.mark.long),
        pytest.param(range(3005, 3100), True, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_batches_change_no_result_and_no_order(plain, monkeypatch, seeds, spans_hosts):
    kinds = [BatchedAsyncSteps if is_async else BatchedSteps for is_async in IS_ASYNC]
    actors = list(map(plain, kinds))
    if spans_hosts:
        monkeypatch.setenv("TENSORWIRE_ADDRESS", rig.DRIVER)
        for actor, address in zip(actors, (rig.ONE, rig.ONE, rig.TWO, rig.DRIVER), strict=True):
            actor.run(rig.move_to, address)

    def bind(actor, method, returns, args, kwargs):
        if method.startswith(("generate", "relay")):
            returns = "streaming"
        bound = actors[actor].bind(method, *args, num_returns=returns, **kwargs)
        (bound[0] if isinstance(bound, tuple) else bound)._call._note_body(
            getattr(kinds[actor], method)
        )
        return bound

    def ask(method):
        return [actor.call(method) for actor in actors]

    def compile_graph(output, **options):
        return CompiledDAG._on_cluster(_Cluster(), output, **options)

    def check_lockstep(program, _logs):
        ran = ask("get_batches") if program.in_lockstep else []
        for steps in program.in_lockstep:
            first, *others = (ran[step.actor].get(step.traits.name) for step in steps)
            assert all(other == first for other in others), f"{steps} ran different batches"

    monkeypatch.setattr("tests.dataflow.random_checks._check_lockstep", check_lockstep)
    exercise_all(seeds, bind, ask, compile_graph=compile_graph)
    assert any(batch[2:] for own in ask("get_batches") for step in own.values() for batch in step)
