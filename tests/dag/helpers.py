"""What the graph tests share, apart from fixtures."""

import ctypes
import os
from contextlib import contextmanager

import pytest

from tensorwire.dag import InputNode
from tests.support.plain_cluster import compile_plain


def repeat(*values):
    """A case for `make test-long`, since a cheaper one checks the same behaviour."""
    return pytest.param(*values, marks=pytest.mark.long)


def plain_chain(*steps, **options):
    """As `chain`, on plain processes. A step is an actor and the name of its method."""
    with InputNode() as value:
        for actor, method in steps:
            value = actor.bind(method, value)
    return compile_plain(value, **options)


@contextmanager
def gil_trap(folder):
    """Gives a function that holds the GIL until the block ends. Someone must call it."""

    def hold_the_gil():
        os.close(ctypes.PyDLL(None).open(os.fsencode(path), os.O_RDONLY))

    os.mkfifo(path := folder / "pipe")
    try:
        yield hold_the_gil
    finally:
        open(path, "wb").close()
