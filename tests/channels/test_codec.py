"""Values other than tensors and arrays, values of every size, and random mixtures of them all."""

import collections
import copyreg
import datetime
import enum
import threading
import weakref
from pickle import PickleBuffer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tensorwire.channels import Channel
from tensorwire.channels.codec import Bundle
from tests.support.values import MB, Box, Record, arrivals, both_sizes, through

Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


class Text(str):
    pass


class Tensor:
    """Only named like torch's."""


def test_ordinary_values():
    values = [None, True, 0, -(2**200), 1.5, 2j, "", "é\ud800", b"", b"\x80", b"F", (), [], {}]
    values += [{1}, range(3), Point(1, 2), Colour.RED, Text("a"), datetime.date.max, Box, len, ...]
    for sent in values:
        for received in arrivals(sent):
            assert (type(received), received) == (type(sent), sent)
    assert type(through(Tensor())) is Tensor


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda data: data.decode("latin-1")])
def test_strings_around_each_size_at_which_the_route_changes(kind):
    data = np.random.default_rng(0).integers(128, size=MB, dtype="u1").tobytes()
    sizes = [*range(420, 500), *range(65_490, 65_560), MB]
    with Channel() as channel:
        for sent in (kind(data[:size]) for size in sizes):
            channel.write(sent)
            channel.write([sent])
            for received in (channel.read(), *channel.read()):
                assert type(received) is type(sent)
                assert received == sent


@both_sizes
def test_a_bytearray_is_a_snapshot_and_can_grow(size):
    sent = bytearray(size)
    with Channel() as channel:
        channel.write(sent)
        sent[:] = b"resizable again"
        received = channel.read()
    received.append(1)
    assert received == bytes(size) + b"\1"


@both_sizes
def test_a_pickle_buffer_arrives_as_a_buffer_that_is_as_writable_as_it_was(size):
    for sent in (bytearray(b"ab" * size), b"ab" * size):
        for received in map(memoryview, arrivals(PickleBuffer(sent))):
            assert received == sent
            assert received.readonly == (type(sent) is bytes)


def test_cycles_and_shared_parts():
    shared, sent = [1], Box(None)
    sent.content = {"self": sent, "twice": (shared, shared)}
    for received in arrivals(sent):
        assert received.content["self"] is received
        assert received.content["twice"][0] is received.content["twice"][1]


def test_messages_share_nothing_and_the_writer_keeps_nothing():
    sent = Box(np.zeros(3))
    watched = [weakref.ref(sent), weakref.ref(sent.content)]
    with Channel() as channel:
        channel.write(sent)
        sent.content += 1
        channel.write(sent)
        del sent
        assert [channel.read().content[0] for _ in range(2)] == [0, 1]
        assert [ref() for ref in watched] == [None, None]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_cannot_be_pickled_or_loaded_leaves_the_channel_usable():
    with Channel() as channel:
        with pytest.raises(TypeError, match="pickle"):
            channel.write([np.ones(MB), "x" * MB, threading.Lock()])
        channel.write([np.ones(MB), Unloadable()])
        channel.write([np.ones(2)])
        with pytest.raises(ValueError, match="not a number"):
            channel.read()
        assert channel.read()[0].tolist() == [1, 1]


class Chatty:
    def __init__(self, channel):
        self.channel = channel

    def __reduce__(self):
        self.channel.write([np.arange(2)])
        return str, ("outer",)


def test_pickling_may_itself_write():
    with Channel() as channel:
        channel.write([np.arange(3), Chatty(channel)])
        assert channel.read()[0].tolist() == [0, 1]
        array, text = channel.read()
        assert (array.tolist(), text) == ([0, 1, 2], "outer")


def test_copyreg_applies_even_after_the_type_has_been_sent(monkeypatch):
    assert through(Record("a", 1)) == Record("a", 1)
    monkeypatch.setitem(copyreg.dispatch_table, Record, lambda record: (str, (record.label,)))
    assert through(Record("a", 1)) == "a"


def test_a_bundle_is_a_snapshot_and_opens_afresh():
    sent = {"array": np.zeros(3)}
    bundle = Bundle.of(sent)
    sent["array"] += 1
    bundle.open()["array"] += 2
    assert bundle.open()["array"].tolist() == [0, 0, 0]


@pytest.mark.long
def test_one_byte_to_more_than_two_gigabytes_on_one_channel():
    huge = 2**31 + 12_345
    with Channel() as channel:
        for size in (1, 64 * MB, 100, huge, 1, 70_000, 64 * MB + 1, 500):
            sent = np.zeros(size, "u1")  # untouched pages cost the sender nothing
            marks = np.unique(np.linspace(0, size - 1, 50).astype(int))
            sent[marks] = 7
            channel.write(sent)
            received = channel.read()
            assert received.shape == (size,)
            assert (received[marks] == 7).all()
            assert np.count_nonzero(received) == len(marks)
            del sent, received


@st.composite
def _views(draw):
    dtype = draw(npst.nested_dtypes(max_leaves=2, max_itemsize=64) | npst.scalar_dtypes())
    shape = draw(npst.array_shapes(min_dims=0, min_side=0, max_side=4))
    if draw(st.booleans()):
        shape = (draw(st.integers(1, 3000)), *shape)
    count = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(count).integers(2, size=count, dtype="u1")
    array = np.ndarray(shape, dtype, bits).transpose(draw(st.permutations(range(len(shape)))))
    return array[(*(draw(st.slices(side)) for side in array.shape), ...)]


@st.composite
def _tensors(draw):
    torch = pytest.importorskip("torch")
    dtype = draw(st.sampled_from([torch.bool, torch.int16, torch.bfloat16, torch.complex64]))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 50]), max_size=3))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 6, 50, 100, 2500])) for _ in shape]
    storage = (torch.arange(sum(a * b for a, b in zip(shape, strides, strict=True)) + 3) % 7).to(
        dtype
    )
    return storage.as_strided(shape, strides, draw(st.integers(0, 2)))


_atoms = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
_values = st.recursive(
    st.one_of(_views(), _tensors(), _atoms.map(lambda atom: atom)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
        | st.builds(Record, st.just(""), inner)
    ),
    max_leaves=6,
)


def _plain(value):
    """Something that == compares exactly."""
    if isinstance(value, np.ndarray):
        if value.dtype.names:
            return value.dtype, [_plain(value[name]) for name in value.dtype.names]
        return value.dtype, value.shape, value.tobytes()
    if hasattr(value, "stride"):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return (Record, _plain(value.content)) if isinstance(value, Record) else (type(value), value)


def test_random_values_come_back_the_same():
    @settings(max_examples=150)
    @given(st.lists(_values, min_size=1, max_size=3))
    def check(values):
        for value in values:
            channel.write(value)
        received = [channel.read() for _ in values]
        assert _plain(received) == _plain(values)

    with Channel() as channel:
        check()
