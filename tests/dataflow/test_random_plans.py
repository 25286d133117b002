"""Random graphs give the same values from their plans as from their definitions."""

import random
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import pytest

from tensorwire.dag import CompileError, InputNode, Loop, MultiOutputNode, cond

from .plans import Compiled, generator, replicas, replicate, step

INPUT = 7


def call(method, *args):
    digest = zlib.crc32(repr((method, args)).encode())
    if method.startswith("many"):
        return [digest + item for item in range(1 + digest % 3)]
    return digest if digest % 3 else 0


class Term(NamedTuple):
    node: Any
    #: Its value for an item.
    at: Callable[[int], Any]
    #: For a stream, what gives its length. Streams of one scope share it.
    length: Callable[[], int] | None = None

    def items(self):
        return [self.at(index) for index in range(self.length() if self.length else 1)]

    def value(self):
        return self.items() if self.length else self.at(0)


class Program:
    """`known` has the terms that can be used. In a loop or a branch, `fixed` is its scope."""

    def __init__(self, seed, has_replicas=False):
        self.random = random.Random(seed)
        #: All, and those that can be keys.
        self.steps, self.numbers = [], []
        #: A generator of its own, so that the program is the same with and without replicas.
        self.placing = random.Random(f"{seed}/replicas")
        odds = self.placing.choice([0.4, 0.7, 1]) * has_replicas
        replicated = [actor for actor in "ABC" if self.placing.random() < odds]
        self.replicas = {actor: self.replicas_for(actor) for actor in replicated}

    def make(self, count):
        with InputNode() as inp:
            return self.grow([Term(inp, lambda _: INPUT)], None, count, 0)

    def pick(self, known, length):
        usable = [term for term in known if term.length in (None, length)]
        chance, term = self.random.random(), self.random.choice(usable[-4:] * 2 + usable)
        if chance < 0.1:
            number = self.random.randrange(2)
            return Term(number, lambda _: number)
        if chance < 0.2:
            return Term([term.node, 1], lambda index: [term.at(index), 1], term.length)
        return term

    def replicas_for(self, actor, key=None):
        return replicas(actor, key)

    def bind(self, name, nodes, is_generator, on):
        node = (generator if is_generator else step)(name, *nodes)
        return node if on is None else replicate(node, on)

    def place(self, actor, nodes):
        """The Replicas to bind a step on, if any."""
        if actor not in self.replicas or self.placing.random() < 0.1:
            return None
        keys = [n for n in nodes if isinstance(n, InputNode) or any(n is s for s in self.numbers)]
        if keys and self.placing.random() < 0.3:
            return self.replicas_for(actor, self.placing.choice(keys))
        return self.replicas[actor]

    def call(self, args, fixed, kind="one", is_generator=False):
        method, actor = f"{kind}{len(self.steps)}", self.random.choice("ABC")
        nodes = [arg.node for arg in args]
        node = self.bind(f"{actor}.{method}", nodes, is_generator, self.place(actor, nodes))
        self.steps.append(node)
        self.numbers += [node] * (kind == "one")
        length = next((arg.length for arg in args if arg.length), fixed)
        return Term(node, cache(lambda i: call(method, *(arg.at(i) for arg in args))), length)

    def flatten(self, node, lists):
        items = cache(lambda: [item for one in lists.items() for item in one])
        return Term(node, lambda index: items()[index], lambda: len(items()))

    def grow(self, known, fixed, count, depth):
        known = list(known)
        for _ in range(count):
            known += self.add(known, fixed, depth)
        return known

    def add(self, known, fixed, depth):
        length = fixed or self.random.choice(known).length
        args = [self.pick(known, length) for _ in range(self.random.randrange(3))]
        streams = [term for term in known if term.length]
        kinds = ["step", "after", *["cond"] * (depth < 3)]
        kinds += [] if fixed else ["generator", "each", "loop", *["fold"] * 2 * bool(streams)]
        match self.random.choice(kinds):
            case "generator":
                lists = self.call(args, None, "many", is_generator=True)
                return [self.flatten(lists.node, lists)]
            case "each":
                lists = self.call(args, None, "many")
                return [self.flatten(lists.node.each(), lists)]
            case "fold":
                return [self.fold(self.random.choice(streams))]
            case "cond":
                return [self.cond(known, self.pick(known, length), fixed, depth + 1)]
            case "loop":
                return self.loop(known, depth + 1)
            case "after":
                term = self.call(args, fixed)
                term.node.after([one.node for one in known[1:][-1:]])
                return [term]
        return [self.call(args, fixed)]

    def fold(self, stream):
        match self.random.randrange(3):
            case 0:
                return Term(stream.node.collect(), lambda _: stream.items())
            case 1:
                return Term(stream.node.last(), lambda _: stream.items()[-1])
        return self.call([Term(stream.node.iterator(), lambda _: stream.items())], None)

    def cond(self, known, test, fixed, depth):
        fixed, results = fixed or test.length, []
        wants_stream = not fixed and self.random.random() < 0.4

        def branch():
            inner = self.grow(known, fixed, self.random.randrange(3), depth)
            if wants_stream and not any(term.length for term in inner):
                inner += self.loop(inner, depth)
            streams = [term for term in inner if term.length]
            results.append(self.random.choice(streams) if wants_stream else self.pick(inner, fixed))
            return results[-1].node

        node = cond(test.node, branch, branch)
        length = fixed or results[0].length
        if wants_stream and results[0].length is not results[1].length:
            length = cache(lambda: results[not test.at(0)].length())
        return Term(node, cache(lambda i: results[not test.at(i)].at(i)), length)

    def loop(self, known, depth):
        def turns():
            return next((turn + 1 for turn in range(3) if until.at(turn)), 4)

        def state(k):
            return cache(lambda turn: following[k].at(turn - 1) if turn else initial[k].at(0))

        initial = [self.pick(known, None) for _ in range(self.random.randrange(1, 4))]
        limit = self.random.choice([None, 2])
        with Loop(*(term.node for term in initial), max_turns=4, max_active=limit) as loop:
            inner = [Term(node, state(k), turns) for k, node in enumerate(loop.state)]
            inner = self.grow([*known, *inner], turns, self.random.randrange(4), depth)
            *following, until = (self.pick(inner, turns) for _ in range(len(initial) + 1))
            loop.repeat(*(term.node for term in following), until=until.node)
        return inner[len(known) :]


def check(seed, has_replicas=False):
    """Returns the plan, or why it was refused."""
    terms = Program(seed, has_replicas).make(1 + seed % 7)
    try:
        compiled = Compiled(MultiOutputNode([t.node for t in terms]), [], ordered=False)
    except CompileError as error:
        return str(error)
    assert compiled.run(INPUT, call) == [term.value() for term in terms], seed
    return compiled.plan


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 5000), marks=pytest.mark.long)]
)
def test_a_plan_computes_what_its_graph_says(seeds):
    outcomes = Counter()
    for seed in seeds:
        if isinstance(plan := check(seed), str):
            assert "pause" in plan, seed
            outcomes["refused"] += 1
        else:
            outcomes.update({scope.kind for scope in plan.dataflow.scopes})
    assert outcomes["refused"] < len(seeds) / 4
    assert all(outcomes[kind] for kind in ("generator", "each", "loop", "cond"))


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.long)]
)
def test_replicas_can_take_the_place_of_any_actor(seeds):
    outcomes = Counter()
    for seed in seeds:
        if not isinstance(plan := check(seed, has_replicas=True), str):
            outcomes.update({(pool.takes_items, pool.is_keyed) for pool in plan.dataflow.pools})
        elif "use a single value as the key" not in plan:
            assert isinstance(check(seed), str), (seed, plan)
    assert len(outcomes) == 4
