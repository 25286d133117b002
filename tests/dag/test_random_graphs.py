"""Random graphs against a plain interpreter: on Ray, and on plain processes."""

import random
from contextlib import ExitStack

import pytest

from tests.dag.helpers import repeat
from tests.support import random_graphs
from tests.support.plain_cluster import compile_plain
from tests.support.random_graphs import Mixer

ACTORS = 3


def exercise(seed, bind, compile_graph, states):
    """Several live graphs share the actors, and their executions are interleaved."""
    rng = random.Random(seed)
    recipes = [random_graphs.random_recipe(rng, ACTORS) for _ in range(rng.randint(1, 3))]
    mixers = [Mixer() for _ in range(ACTORS)]
    with ExitStack() as live:
        graphs, submitted = [], []
        for number in range(rng.choice([5, 30, 150])):
            if len(graphs) < len(recipes) and (not graphs or rng.random() < 0.3):
                output, options = random_graphs.build(recipes[len(graphs)], bind)
                graphs.append(live.enter_context(compile_graph(output, **options)))
            graph, recipe = rng.choice(list(zip(graphs, recipes, strict=False)))
            args, kwargs = random_graphs.arguments(recipe, number)
            pair = graph.execute(*args, **kwargs), random_graphs.interpret(recipe, mixers, number)
            if rng.random() < 0.8:  # the others are dropped unread
                submitted.append(pair)
            if submitted and rng.random() < 0.3:
                random_graphs.check(*rng.choice(submitted))
        rng.shuffle(submitted)
        for pair in submitted:
            random_graphs.check(*pair)
    assert states() == [mixer.state for mixer in mixers], f"seed {seed}"


@pytest.mark.parametrize("seeds", [range(8), repeat(range(8, 60))], ids=str)
def test_on_ray(ray, spawn, seeds):
    actors = [spawn(Mixer) for _ in range(ACTORS)]

    def bind(actor, returns, args, kwargs):
        return actors[actor].mix.options(num_returns=returns).bind(*args, **kwargs)

    for seed in seeds:
        ray.get([actor.reset.remote() for actor in actors])
        exercise(
            seed,
            bind,
            lambda output, **options: output.compile(**options),
            lambda: ray.get([actor.get_state.remote() for actor in actors]),
        )


@pytest.mark.parametrize("seeds", [range(1000, 1012), repeat(range(1012, 1060))], ids=str)
def test_on_plain_processes(plain, seeds):
    actors = [plain(Mixer) for _ in range(ACTORS)]

    def bind(actor, returns, args, kwargs):
        return actors[actor].bind("mix", *args, num_returns=returns, **kwargs)

    for seed in seeds:
        for actor in actors:
            actor.call("reset")
        exercise(seed, bind, compile_plain, lambda: [a.call("get_state") for a in actors])
