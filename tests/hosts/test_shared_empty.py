"""`shared_empty` on edges between hosts."""

import numpy as np
import pytest

from tensorwire.channels import shared_empty
from tensorwire.channels._native._core import Lease
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support.actors import MAX_WAIT
from tests.support.places import place_of
from tests.support.plain_cluster import compile_plain

from .rig import MB, pattern


def make(seed):
    buffer = shared_empty(MB, np.uint8)
    buffer[...] = pattern(MB, seed)
    return buffer, type(buffer.base) is Lease, place_of(buffer)


def inspect(made):
    """Adds whether it is the very memory that was made."""
    buffer, is_shared, place = made
    return buffer, is_shared, is_shared and place_of(buffer) == place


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
        output = MultiOutputNode([readers[place].bind("apply", inspect, made) for place in places])
    with compile_plain(output) as graph:
        received = [ref.get(MAX_WAIT) for ref in graph.execute(7)]
    for value, *found in received:
        assert (value == pattern(MB, 7)).all() and found == [is_shared, is_handed_over]
