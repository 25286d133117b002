"""A local Ray of several nodes. With TENSORWIRE_TEST_NODES=3 the tests' Ray is one, and their
actors are dealt round its nodes, so that the same tests cross between hosts."""

import itertools
import os

COUNT = int(os.environ.get("TENSORWIRE_TEST_NODES", "1"))
_placed = itertools.count()


def on(node):
    """The options that put an actor there. Node 0 is the driver's."""
    return {"resources": {f"node{node}": 0.001}}


def next_place():
    """Of four in a row, two share a remote node, one has another, and one is with the driver."""
    return {} if COUNT == 1 else on((1, 2, 1, 0)[next(_placed) % 4] % COUNT)
