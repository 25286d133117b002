"""Collectives whose first member compares the headers."""

import numpy as np
import pytest

import tensorwire.dag as tw
from tensorwire.dag import InputNode, MultiOutputNode
from tensorwire.dag.compiler.plan import MAX_DIRECT_HEADERS
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

from .rig import ONE, TWO, actors_on, move_to

SIZE = MAX_DIRECT_HEADERS + 1


@pytest.fixture(scope="module")
def _members():
    members = actors_on(*[ONE] * SIZE)
    yield members
    for member in members:
        member.end()


def bring(orders, rank):
    order = orders.get(rank, 3)
    if isinstance(order, Exception):
        raise order
    return None if order is None else np.full(order, rank + 1.0)


def compile_collective(members, bind):
    with InputNode() as orders:
        brought = [member.bind("apply", bring, orders, r) for r, member in enumerate(members)]
        return compile_plain(MultiOutputNode(bind(brought)))


def results(graph, orders):
    return [ref.get(MAX_WAIT).tolist() for ref in graph.execute(orders)]


@pytest.mark.parametrize("hosts", [[ONE], [ONE, TWO]], ids=["one remote host", "two hosts"])
def test_an_allreduce_with_failures_and_mismatches(plain_driver, _members, hosts):
    for rank, member in enumerate(_members):
        member.run(move_to, hosts[rank % len(hosts)])
    sums = [[SIZE * (SIZE + 1) / 2] * 3] * SIZE
    with compile_collective(_members, tw.allreduce.bind) as graph:
        for ranks in ([0], [1], [SIZE - 1], range(SIZE)):
            assert results(graph, {}) == sums
            with pytest.raises(KeyError, match="absent"):
                results(graph, dict.fromkeys(ranks, KeyError("absent")))
        for rank in (0, 1, SIZE - 1):
            with pytest.raises(ValueError, match=r"same shapes.*float64\[4\]"):
                results(graph, {rank: 4})
            assert results(graph, {}) == sums


def test_a_broadcast_to_members_that_bring_nothing(plain_driver, _members):
    for member in _members:
        member.run(move_to, ONE)
    with compile_collective(_members, lambda nodes: tw.broadcast.bind(nodes, root=2)) as graph:
        assert results(graph, dict.fromkeys(range(SIZE)) | {2: 5}) == [[3.0] * 5] * SIZE


def bring_tree(odd, rank):
    gradient = np.full(4 if rank == odd else 3, rank + 1.0)
    return None if rank == 2 else {"count": rank, "w": gradient, "large": np.ones(200_000)}


def test_trees_in_a_group_on_two_hosts(plain_driver, _members):
    for rank, member in enumerate(_members):
        member.run(move_to, (ONE, TWO)[rank % 2])
    with InputNode() as odd:
        trees = [member.bind("apply", bring_tree, odd, r) for r, member in enumerate(_members)]
        output = MultiOutputNode(tw.allreduce.bind(trees))
    total = sum(range(SIZE))
    wanted = {"count": total - 2, "w": np.full(3, total + SIZE - 3), "large": SIZE - 1}
    named = r"at \['w'\] \S+ has float64\[3\], \S+ has None and \S+#6 has float64\[4\]"
    with compile_plain(output) as graph:
        with pytest.raises(ValueError, match=named):
            graph.execute(5)[0].get(MAX_WAIT)
        for ref in graph.execute(None):
            np.testing.assert_equal(ref.get(MAX_WAIT), wanted)
