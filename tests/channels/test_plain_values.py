"""The C core's short way for small values agrees with pickle."""

import enum
import gc
import math
import pickle
import tracemalloc
from collections import OrderedDict, namedtuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorwire.channels import Channel
from tensorwire.channels._native import _core
from tests.native.rig import Ring, read_in_c

ATOMS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(max_size=300)
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(ATOMS, inner)
    ),
)


@settings(max_examples=200)
@given(VALUES)
@example((2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63), -0.0))
@example(["x" * 255, b"y" * 200])
def test_pickle_loads_what_it_writes(value):
    if (message := _core.dump_plain(value)) is not None:
        assert repr(pickle.loads(message)) == repr(value) == repr(read_in_c(message))


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_pickle_is_left_to_pickle_or_read_as_it_would(data):
    message = bytearray(_core.dump_plain((1, [2.5, None, 2**40], {"key": (b"x", True)})))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(message) - 1))
        message[at : at + 1] = data.draw(st.sampled_from([b"", b"(", b"t", b"d", b"\xff", b"\0"]))
    if (found := read_in_c(bytes(message))) is not NotImplemented:
        assert repr(found) == repr(pickle.loads(message))


@pytest.mark.long
@settings(max_examples=1000)
@given(VALUES, st.data())
def test_both_hold_for_many_more_values(value, data):
    test_pickle_loads_what_it_writes.hypothesis.inner_test(value)
    test_a_damaged_pickle_is_left_to_pickle_or_read_as_it_would.hypothesis.inner_test(data)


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


def test_a_repeated_tuple_that_holds_nan_still_equals_itself():
    key = (math.nan,)
    with Channel() as channel:
        channel.write(({key: "found"}, key))
        table, key = channel.read()
    assert table.get(key) == "found"


def test_values_of_every_length_around_a_slots_room():
    messages = [_core.dump_plain([bytes(255), "x" * length, 2**40]) for length in range(256)]
    fitting = list(filter(None, messages))
    assert [len(read_in_c(message)[1]) for message in fitting] == list(range(len(fitting)))
    assert len(fitting[-1]) == 480


def test_a_pickle_that_is_cut_short_is_left_to_pickle():
    message = _core.dump_plain((2**40, 2.5, {"key": [b"x" * 100, 1]}))
    assert all(read_in_c(message[:end]) is NotImplemented for end in range(len(message)))


def test_no_way_through_an_action_leaks():
    def halve(value):
        return [len(value) / 2]

    def otherwise(slots, error, unsent=None):
        slots[1] = error

    def growth():
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(300):
            write = _core.writing(ring.writer, pickle.dumps, 0, otherwise)
            read = _core.reading(ring.reader, pickle.loads, 1, otherwise)
            call = _core.calling(halve, (1,), 0, (set, set), _core.Latch(), otherwise)
            for slots in ([{"key": (2.5, [b"bytes", 2**40])}, None], [{1}, None], [2.5, None]):
                for action in (write, read, call):
                    action(slots)
            write([(item for item in ()), None])
            _core.writing(ring.writer, lambda _: [None] * 100, 0, otherwise)([{1}, None])
            for damaged in (b"(C\2ab", b"(C\2abd.", b"((lC\2abd.", b"C\2ab"):
                ring.writer.send(b"\x80\5" + damaged)
                read([None, None])
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before

    with Ring() as ring:
        tracemalloc.start()
        try:
            assert min(growth(), growth()) < 300 * 16
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("value", [None, True, False, 0, -1, 2**31 - 1, -(2**31), -0.0, 1e300])
def test_a_number_is_read_without_the_unpacker(value):
    slots = [value, "empty"]
    with Ring() as ring:
        _core.writing(ring.writer, pytest.fail, 0, pytest.fail)(slots)
        _core.reading(ring.reader, pytest.fail, 1, pytest.fail)(slots)
    assert repr(slots[1]) == repr(value)


def test_an_action_refuses_a_list_without_its_slots():
    action = _core.calling(max, (0, 3), 1, (set, set), _core.Latch(), pytest.fail)
    with pytest.raises(TypeError, match="all of its slots"):
        action([1, 2, 3])
    slots = [1, 0, 0, 4]
    action(slots)
    assert slots == [1, 4, 0, 4]


def test_tensors_in_a_tuple_arrive_as_they_would_by_the_pickler():
    torch = pytest.importorskip("torch")
    one, grid, items = torch.ones(3), torch.arange(6).reshape(2, 3), []
    with Channel() as channel:

        def sent(value):
            channel.write(value)
            return channel.read()

        for value in ((7, one, "x", grid), (one, grid.T), (one, [items]), (torch.ones(0), None)):
            assert repr(sent(value)) == repr(value)
        first, second = sent((one, one))
        assert first is second
        _, first, second = sent((one, items, items))
        assert first is second
