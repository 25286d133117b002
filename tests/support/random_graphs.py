"""Random stateful graphs, and a plain interpreter that says what they must compute.

Every step mixes its arguments into its actor's state, so a step that is skipped, repeated, run
out of order or given a wrong value changes all later results. It also edits its arguments, which
only later steps on its actor may see, and only in that actor's own results.
"""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorwire.dag import InputNode, MultiOutputNode


class StepFailed(Exception):
    pass


def digest(value):
    """Equal for equal values, whatever memory they are in."""
    if isinstance(value, np.ndarray):
        return hashlib.sha1(value.tobytes()).hexdigest()
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(digest, value)]
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items()}
    return value


def spoil(value):
    if isinstance(value, np.ndarray):
        value[-1] += 1
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)
        if isinstance(value, list):
            value.append("spoilt")
        elif isinstance(value, dict):
            value["spoilt"] = len(value)


class Mixer:
    def __init__(self):
        self.state = 0

    def reset(self):
        self.state = 0

    def get_state(self):
        return self.state

    def mix(self, traits, /, *args, **kwargs):
        name, returns, size, failure_odds = traits
        seen = repr((self.state, name, digest(args), digest(kwargs)))
        self.state = int.from_bytes(hashlib.sha1(seen.encode()).digest()[:6], "big")
        spoil((args, kwargs))
        if failure_odds and self.state % failure_odds == 0:
            raise StepFailed(name)
        values = [self.state + part for part in range(returns)]
        if size:
            values = [np.full(size // 8, value) for value in values]
        return values[0] if returns == 1 else tuple(values)


@dataclass(frozen=True)
class Use:
    """An earlier step's return value, or an input if `step` is None."""

    step: int | None
    part: Any


class Step(NamedTuple):
    actor: int
    traits: tuple
    args: tuple
    kwargs: dict
    after: tuple


class Recipe(NamedTuple):
    steps: list
    outputs: list
    is_multi: bool
    also: list
    #: Whether it is called as execute(a, b, key=c), or as execute(a).
    has_parts: bool


def random_recipe(rng, actors, most_steps=10):
    has_parts = rng.random() < 0.5
    inputs = [Use(None, key) for key in ((0, 1, "key") if has_parts else (None,))]
    values, steps = [], []

    def argument(depth=0):
        roll = rng.random()
        if roll < 0.15 and depth < 2:
            items = [argument(depth + 1) for _ in range(rng.randint(0, 3))]
            return rng.choice([list, tuple, lambda items: dict(enumerate(items))])(items)
        if roll < 0.25:
            return rng.choice([7, "text", None, 2.5])
        return rng.choice(values if values and roll < 0.8 else inputs)

    for index in range(rng.randint(1, most_steps)):
        returns = rng.choice([1, 1, 1, 2, 3])
        size = rng.choice([0, 0, 0, 0, 800, 70_000, 600_000])
        traits = (f"step{index}", returns, size, rng.choice([0, 0, 0, 0, 7]))
        args = tuple(argument() for _ in range(rng.randint(0, 3)))
        kwargs = {name: argument() for name in rng.sample("xy", rng.choice([0, 0, 1, 2]))}
        after = (rng.randrange(index),) if index and rng.random() < 0.2 else ()
        steps.append(Step(rng.randrange(actors), traits, args, kwargs, after))
        values += [Use(index, part) for part in range(returns)]
    is_multi = rng.random() < 0.6
    outputs = [rng.choice(values), *(argument() for _ in range(rng.randint(0, 3) * is_multi))]
    also = rng.sample(range(len(steps)), rng.randint(0, min(2, len(steps))))
    return Recipe(steps, outputs, is_multi, also, has_parts)


def _substitute(pattern, value_of):
    if isinstance(pattern, Use):
        return value_of(pattern)
    if isinstance(pattern, (list, tuple)):
        return type(pattern)(_substitute(item, value_of) for item in pattern)
    if isinstance(pattern, dict):
        return {key: _substitute(item, value_of) for key, item in pattern.items()}
    return pattern


def _steps_used(pattern):
    used = []
    _substitute(pattern, used.append)
    return {use.step for use in used} - {None}


def build(recipe, bind):
    """`bind(actor, returns, args, kwargs)` binds `mix`. Gives the output and the options."""
    bound = []
    with InputNode() as inp:
        parts = {key: inp[key] for key in (0, 1, "key")} if recipe.has_parts else {None: inp}

        def node_of(use):
            return parts[use.part] if use.step is None else bound[use.step][use.part]

        for step in recipe.steps:
            args, kwargs = _substitute((step.args, step.kwargs), node_of)
            nodes = bind(step.actor, step.traits[1], (step.traits, *args), kwargs)
            bound.append(nodes if isinstance(nodes, tuple) else (nodes,))
            bound[-1][0].after(*(bound[earlier] for earlier in step.after))
        outputs = _substitute(recipe.outputs, node_of)
    output = MultiOutputNode(outputs) if recipe.is_multi else outputs[0]
    return output, {"also": [bound[step] for step in recipe.also]}


def arguments(recipe, number):
    """What to give `execute`. A graph that uses no input takes nothing."""
    included = [recipe.steps[index] for index in _included(recipe)]
    used = []
    _substitute([recipe.outputs, [(step.args, step.kwargs) for step in included]], used.append)
    if all(use.step is not None for use in used):
        return (), {}
    return ((number, [number]), {"key": str(number)}) if recipe.has_parts else ((number,), {})


def _needs(step):
    return _steps_used((step.args, step.kwargs)) | set(step.after)


def _included(recipe):
    included = _steps_used(recipe.outputs) | set(recipe.also)
    for index in reversed(range(len(recipe.steps))):
        if index in included:
            included |= _needs(recipe.steps[index])
    return sorted(included)


def actors_of(recipe):
    return sorted({recipe.steps[index].actor for index in _included(recipe)})


class Failed(NamedTuple):
    """Any of these steps' errors is right: whichever reaches the driver first."""

    names: set


def interpret(recipe, mixers, number):
    """The digests of the outputs, or Failed."""
    inputs = {None: number, 0: number, 1: [number], "key": str(number)}
    results, sent, failed, halted = {}, {}, set(), set()

    def value_of(use):
        return inputs[use.part] if use.step is None else sent[use.step][use.part]

    def argument(pattern, actor):
        copies = {}

        def own(use):
            if use.step is not None and recipe.steps[use.step].actor == actor:
                return results[use.step][use.part]
            return copy.deepcopy(value_of(use), copies)

        return _substitute(pattern, own)

    for index in _included(recipe):
        step = recipe.steps[index]
        if _needs(step) <= results.keys() and step.actor not in halted:
            args = [argument(arg, step.actor) for arg in step.args]
            kwargs = {name: argument(arg, step.actor) for name, arg in step.kwargs.items()}
            try:
                returned = mixers[step.actor].mix(step.traits, *args, **kwargs)
                results[index] = returned if isinstance(returned, tuple) else (returned,)
                sent[index] = copy.deepcopy(results[index])
            except StepFailed:
                failed.add(step.traits[0])
        if index not in results:
            halted.add(step.actor)
    if failed:
        return Failed(failed)
    return [digest(_substitute(output, value_of)) for output in recipe.outputs]


def check(submitted, expected, timeout=120):
    """Compare what `execute` returned with what `interpret` did."""
    refs = submitted if isinstance(submitted, list) else [submitted]
    for index, ref in enumerate(refs):
        try:
            found = digest(ref.get(timeout))
        except StepFailed as error:
            name = getattr(error, "cause", error).args[0]
            assert isinstance(expected, Failed) and name in expected.names, (error, expected)
        else:
            assert not isinstance(expected, Failed) and found == expected[index], (found, expected)
