"""One driver's executions reach a remote actor in the order submitted, across graphs too."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels import ChannelClosedError
from tensorwire.dag import InputNode
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

from .rig import MB, pattern, pipeline


def recording(*actors):
    """Each logs the input's number. Its padding may make it slow to cross."""
    with InputNode() as inp:
        number = inp[0]
        for actor in actors:
            number = actor.bind("record", actor.bind("apply", _first, number, inp[1]))
    return compile_plain(number)


def _first(number, _padding):
    return number


def test_a_small_execution_does_not_overtake_a_large_one(actors):
    a, neighbour, b, local = actors
    with recording(b, a) as slow, recording(a) as quick, recording(local, neighbour, a) as third:
        graphs, paddings = [slow, quick, third], [pattern(4 * MB), None, None]
        refs = [graphs[n % 3].execute(n, paddings[n % 3]) for n in range(60)]
        assert [ref.get(MAX_WAIT) for ref in refs] == list(range(60))
    assert a.call("history") == list(range(60))


def test_threads_share_graphs_while_others_come_and_go(actors):
    lock, numbers, expected = threading.Lock(), itertools.count(), {a: [] for a in actors}

    def submit(graph, members, rng):
        padding = pattern(MB) if rng.random() < 0.05 else None
        with lock:
            number = next(numbers)
            for member in members:
                expected[member].append(number)
            return number, graph.execute(number, padding)

    def use(choices, rng, count):
        for number, ref in [submit(*rng.choice(choices), rng) for _ in range(count)]:
            assert ref.get(MAX_WAIT) == number

    def work(seed):
        rng = random.Random(seed)
        for _ in range(8):
            members = rng.sample(actors, rng.randint(1, 3))
            with recording(*members) as own:
                use([*lasting, (own, members)], rng, 40)
            use(lasting, rng, 10)

    with recording(*actors) as forwards, recording(*actors[2::-1]) as backwards:
        lasting = [(forwards, actors), (backwards, actors[:3])]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    assert {actor: actor.call("history") for actor in actors} == expected


def test_unordered_threads_leave_all_actors_with_one_order(actors):
    def work(index):
        refs = [graphs[(index + n) % 2].execute((index, n), None) for n in range(200)]
        assert [ref.get(MAX_WAIT) for ref in refs] == [(index, n) for n in range(200)]

    with recording(*actors) as forwards, recording(*actors[::-1]) as backwards:
        graphs = forwards, backwards
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    first, *others = (actor.call("history") for actor in actors)
    assert others == [first] * 3
    assert [n for index, n in first if index == 0] == list(range(200))


def test_an_execution_of_a_stopped_graph_is_not_waited_for(actors, gate):
    a, _, b, _ = actors
    with pipeline(a) as survivor:
        doomed = pipeline(b, a, method="obey", teardown_timeout=0)
        never = [doomed.execute(gate), doomed.execute(1)]
        gate.wait_until_reached()
        behind = survivor.execute(2)
        doomed.teardown()
        assert behind.get(MAX_WAIT) == 2
        with pytest.raises(ChannelClosedError):
            never[1].get(MAX_WAIT)
    gate.open()
