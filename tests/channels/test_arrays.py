"""NumPy arrays through a channel."""

import copyreg

import numpy as np
import pytest

from tensorwire.channels import Channel
from tests.support import leaks
from tests.support.values import MB, Box, arrivals, both_sizes, through

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


def numbers(size, dtype="f8"):
    return (np.arange(size) % 100 + 1).astype(dtype)


def assert_same(received, sent):
    assert (type(received), received.dtype, received.shape) == (type(sent), sent.dtype, sent.shape)
    assert np.array_equal(received, sent)


def assert_arrives(sent):
    expected = sent.copy()
    for received in arrivals(sent):
        assert_same(received, sent)
        assert received.flags.aligned
        received[...] = np.zeros((), sent.dtype)
    assert_same(sent.copy(), expected)


def read_only(array):
    array.flags.writeable = False
    return array


VIEWS = {
    "C order": lambda a: a.reshape(4, -1),
    "Fortran order": lambda a: np.asfortranarray(a.reshape(2, 3, -1)),
    "permuted": lambda a: a.reshape(2, 3, -1).transpose(1, 0, 2),
    "strided": lambda a: a.reshape(4, -1)[::2, 1::2],
    "reversed": lambda a: a.reshape(4, -1)[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a, (3, len(a))),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a, 3),
    "0-d": lambda a: a[3, ...],
    "empty": lambda a: a.reshape(4, -1)[:, :0],
    "read-only": read_only,
    "over bytes": lambda a: np.frombuffer(a.tobytes()),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), offset=1),
    "field": lambda a: a.view("f8,f8")["f1"],
    "some fields": lambda a: a.view("f8,f8,f8")[["f2", "f0"]],
}


@both_sizes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(view, size):
    assert_arrives(view(numbers(size)))


@both_sizes
def test_fortran_order_is_kept(size):
    sent = VIEWS["Fortran order"](numbers(size))
    assert {received.strides for received in arrivals(sent)} == {sent.strides}


DTYPES = [
    *"?bHiqlQefdgFD",
    *(">i4", ">f8", ">c16", "M8[ns]", ">M8[D]", "m8[3s]", "S3", "U3", ">U3", "V8", "O"),
    np.dtype("u1,>f8"),
    np.dtype("u1,f8", align=True),
    np.dtype([("points", "f4", (2, 3)), ("inner", [("when", "M8[s]")])]),
    np.dtype([(("A title", "name"), "i2")]),
    np.dtype([("count", ">i4"), ("anything", "O")]),
    np.dtype("f4", metadata={"unit": "m"}),
    *([np.dtypes.StringDType()] if hasattr(getattr(np, "dtypes", None), "StringDType") else []),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype):
    for size in (6, 1 << 16):
        sent = numbers(size, "i8").astype(dtype)
        assert_arrives(sent)
        assert_arrives(read_only(sent[::-2]))
    arrived = through(sent).dtype
    assert arrived.char == sent.dtype.char
    assert (arrived.metadata or None) == sent.dtype.metadata  # NumPy 1 unpickles a date with {}
    assert arrived.isalignedstruct == sent.dtype.isalignedstruct


def test_elements_without_bytes():
    for dtype in ("V0", []):
        received = through(np.empty((2, 3), dtype))
        assert (received.shape, received.dtype) == ((2, 3), np.dtype(dtype))


def test_scalars():
    sent = [np.float16(1.5), np.uint64(2**63), np.True_, np.str_("é"), np.datetime64("2020-02")]
    for scalar in (*sent, np.ones(1, "i2,f4")[0]):
        for received in arrivals(scalar):
            assert (type(received), received) == (type(scalar), scalar)


@both_sizes
def test_what_is_sent_is_a_snapshot(size):
    sent = numbers(size)
    with Channel() as channel:
        channel.write(sent)
        sent[:] = 0
        assert_same(channel.read(), numbers(size))


def test_a_small_view_of_a_huge_array_sends_only_its_elements():
    huge = numbers(4 * MB)
    with Channel() as channel:
        channel.write([huge[:5], huge[::MB]])
        assert leaks.shared_bytes() < MB
        assert_same(channel.read()[1], huge[::MB])


@both_sizes
def test_an_object_array_with_tensors_arrays_and_itself_inside(size):
    torch = pytest.importorskip("torch")
    tensor, array, sent = torch.rand(size).bfloat16(), numbers(size), np.empty(4, object)
    for index, item in enumerate([tensor, array, Box(array), Box(sent)]):
        sent[index] = item
    for received in arrivals(sent):
        assert torch.equal(received[0], tensor)
        assert_same(received[1], array)
        assert received[2].content is received[1]
        assert received[3].content is received
        received[3] = None  # NumPy's cycles are never collected


@both_sizes
@pytest.mark.parametrize("make", [np.array, np.ma.array, np.matrix, lambda a: a[::2]])
def test_an_array_that_appears_twice_arrives_as_one(make, size):
    sent = make(numbers(size))
    first, second, third = through((sent, Box(sent), sent.copy()))
    assert first is second.content
    assert not np.shares_memory(first, third)


MASKED = {
    "plain": lambda a: np.ma.masked_greater(a, 3),
    "no mask": np.ma.array,
    "nothing masked": lambda a: np.ma.array(a, mask=np.zeros(len(a), bool)),
    "hard": lambda a: np.ma.array(a, mask=a > 3, hard_mask=True, fill_value=-7),
    "big-endian": lambda a: np.ma.array(a.astype(">i4"), mask=a > 3),
    "default fill too large": lambda a: np.ma.array(a.astype("i1"), mask=a > 3),
    "half": lambda a: np.ma.array(a.astype("f2"), mask=a > 3),
    "strided": lambda a: np.ma.masked_greater(a, 3).reshape(4, -1).T[::2],
    "0-d masked": lambda a: np.ma.array(a[0], mask=True),
    "0-d unmasked": lambda a: np.ma.array(a[0], mask=False),
    "structured": lambda a: np.ma.array(a.view("f8,f8"), mask=(a > 3).view("?,?")),
    "objects": lambda a: np.ma.array(a.astype(object), mask=a > 3),
    "matrix": lambda a: np.ma.array(np.matrix(a), mask=a > 3),
    "read-only": lambda a: np.ma.array(read_only(a), mask=read_only(a > 3)),
}


@both_sizes
@pytest.mark.parametrize("make", MASKED.values(), ids=MASKED)
def test_masked(make, size):
    sent = make(numbers(size))
    for received in arrivals(sent):
        assert (type(received), received.hardmask) == (np.ma.MaskedArray, sent.hardmask)
        assert_same(received.data, sent.data)
        assert_same(np.ma.getmask(received), np.ma.getmask(sent))
        assert received.fill_value == sent.fill_value
        received[...] = np.ma.masked
        received.data[...] = 0
    assert_same(sent.data, make(numbers(size)).data)


def test_the_masked_constant_stays_a_singleton():
    assert all(received is np.ma.masked for received in arrivals(np.ma.masked))


class Plain(np.ndarray):
    pass


class WithUnit(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


class Registered(np.ndarray):
    pass


copyreg.pickle(Registered, lambda array: (str, ("by its serializer",)))


@both_sizes
def test_subclasses(size, tmp_path):
    data = numbers(size, ">f8")
    data.tofile(tmp_path / "data")
    assert_arrives(np.matrix(data.reshape(4, -1)).T)
    assert_arrives(data.view(Plain)[::2])
    assert_arrives(data.astype(object).view(Plain))
    assert_arrives(np.memmap(tmp_path / "data", ">f8", mode="r"))
    records = np.rec.fromarrays([data, -data], names="up,down")
    assert_arrives(records)
    assert_same(through(records).down, records.down)


@both_sizes
def test_a_subclass_may_pickle_itself(size):
    sent = numbers(size).view(WithUnit)
    sent.unit = "m"
    assert_arrives(sent)
    assert through(sent).unit == "m"
    assert through(sent.view(Registered)) == "by its serializer"
