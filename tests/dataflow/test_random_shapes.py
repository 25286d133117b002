"""The graphs of test_random_plans.py, run on replicas. They have more built-in work than steps."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.dag import CompiledDAG, CompileError, MultiOutputNode, Replicas
from tests.dag.helpers import repeat

from .random_checks import PATIENCE
from .test_random import HasLoop, _Cluster
from .test_random_plans import INPUT, Program, call


class Caller(HasLoop):
    def run(self, method, *args):
        return call(method, *args)

    def generate(self, method, *args):
        yield from call(method, *args)

    async def fold(self, method, items):
        return call(method, [item async for item in items])


class RunningProgram(Program):
    def __init__(self, seed, actors):
        self.actors = actors
        super().__init__(seed, has_replicas=True)

    def replicas_for(self, _actor, key=None):
        return Replicas(self.placing.sample(self.actors, self.placing.choice([1, 2])), key)

    def bind(self, name, nodes, is_generator, on):
        actor, label = name.split(".")
        iterates = any(getattr(node, "_operation", None) == "iterator" for node in nodes)
        method = "generate" if is_generator else "fold" if iterates else "run"
        if on is not None:
            return getattr(on, method).options(name=name).bind(label, *nodes)
        actor = self.actors["ABC".index(actor)]
        return actor.bind_as_declared(method, (label, *nodes), {}, {"name": name})


def exercise(seed, actors):
    """Returns whether it compiled."""
    rng, terms = random.Random(seed), RunningProgram(seed, actors).make(1 + seed % 7)
    output, expected = MultiOutputNode([t.node for t in terms]), [t.value() for t in terms]
    options = {"also": [], "ordered": False, "stream_buffer_items": rng.choice([1, 1, 2, 64])}
    try:
        graph = CompiledDAG._on_cluster(_Cluster(), output, **options)
    except CompileError:
        return False  # test_random_plans.py checks the reason
    with graph, ThreadPoolExecutor(5) as pool:
        executions = [graph.execute(INPUT) for _ in range(5)]
        for found in pool.map(lambda refs: [ref.get(PATIENCE) for ref in refs], executions):
            assert found == expected, seed
        for kept in rng.choices(range(len(terms)), k=6):  # the other streams are left at once
            ref = graph.execute(INPUT)[kept]
            assert ref.get(PATIENCE) == expected[kept], seed
        graph.drain(PATIENCE)
    return True


@pytest.mark.parametrize("seeds", [range(10), repeat(range(10, 100))], ids=str)
def test_built_in_work_gives_the_same_values_with_replicas(plain, seeds):
    actors = [plain(Caller) for _ in range(3)]
    assert sum(exercise(seed, actors) for seed in seeds) > len(seeds) / 2
