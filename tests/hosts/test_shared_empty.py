"""`shared_empty` on edges between hosts."""

import numpy as np
import pytest

from tensorwire.channels import shared_empty
from tensorwire.channels._native._core import Lease
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

from .rig import MB, pattern

_made = []


def make(seed):
    _made.append(shared_empty(MB, np.uint8))
    _made[-1][...] = pattern(MB, seed)
    return _made[-1]


def take_made(_instance):
    """Whether it is in shared memory, and a copy of what it holds now."""
    buffer = _made.pop()
    return type(buffer.base) is Lease, buffer.copy()


def spoil(buffer):
    """Returns a copy of what it held."""
    held = buffer.copy()
    buffer[...] = 0
    return held


@pytest.mark.parametrize(
    ("places", "is_shared", "is_handed_over"),
    [(["local"], True, True), (["remote"], False, False), (["local", "remote"], True, False)],
)
def test_it_is_handed_over_only_when_no_reader_is_on_another_host(
    actors, places, is_shared, is_handed_over
):
    maker, readers = actors[0], {"local": actors[1], "remote": actors[2]}
    with InputNode() as seed:
        made = maker.bind("apply", make, seed)
        output = MultiOutputNode([readers[place].bind("apply", spoil, made) for place in places])
    with compile_plain(output) as graph:
        received = [ref.get(MAX_WAIT) for ref in graph.execute(7)]
    was_shared, left = maker.run(take_made)
    assert all((value == pattern(MB, 7)).all() for value in received)
    assert was_shared == is_shared
    assert (left == (0 if is_handed_over else pattern(MB, 7))).all()
