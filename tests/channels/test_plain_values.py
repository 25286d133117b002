"""The C core's short way for small values agrees with pickle."""

import enum
import pickle
from collections import OrderedDict, namedtuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorwire.channels.shm import _core
from tests.native.rig import Ring

ATOMS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(max_size=300)
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(ATOMS, inner)
    ),
)


@settings(max_examples=1000)
@given(VALUES)
@example((2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63), -0.0))
@example(["x" * 255, b"y" * 200])
def test_pickle_loads_what_it_writes(value):
    if (message := _core.dump_plain(value)) is not None:
        assert repr(pickle.loads(message)) == repr(value)


def test_it_takes_common_values():
    for value in (None, True, 5, -(2**40), 1.5, "text", b"x", (1, [2]), {"a": [1], "b": (2, "c")}):
        assert pickle.loads(_core.dump_plain(value)) == value


def test_it_leaves_whatever_would_lose_its_type_or_identity():
    shared, ring, holder = [], [], ([],)
    ring.append(ring)
    subclasses = enum.IntEnum("Kind", "ONE").ONE, namedtuple("Pair", "a b")(1, 2), OrderedDict()
    too_large = 2**63, "x" * 256, [0] * 100, eval("(" * 9 + ")," * 8 + ")")
    for value in ([shared, shared], ring, (holder, holder), *subclasses, *too_large, "\ud800"):
        assert _core.dump_plain(value) is None


@pytest.mark.parametrize("value", [None, True, False, 0, -1, 2**31 - 1, -(2**31), -0.0, 1e300])
def test_a_number_is_read_without_the_unpacker(value):
    slots = [value, "empty"]
    with Ring() as ring:
        _core.writing(ring.writer, pytest.fail, 0, pytest.fail)(slots)
        _core.reading(ring.reader, pytest.fail, 1, pytest.fail)(slots)
    assert repr(slots[1]) == repr(value)


def test_an_action_refuses_a_list_without_its_slots():
    action = _core.calling(max, (0, 3), 1, type(None), _core.Latch(), pytest.fail)
    with pytest.raises(TypeError, match="all of its slots"):
        action([1, 2, 3])
    slots = [1, 0, 0, 4]
    action(slots)
    assert slots == [1, 4, 0, 4]
