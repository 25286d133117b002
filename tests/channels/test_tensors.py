"""torch tensors through a channel."""

import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

from tensorwire.channels import Channel
from tests.support import leaks
from tests.support.values import LARGE, MB, Box, arrivals, both_sizes, through

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}, key=str
)


def numbers(size, dtype=torch.float32):
    return torch.arange(1, size + 1).to(dtype)


def assert_same(received, sent):
    assert type(received) is type(sent)
    assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
    assert (received.layout, received.requires_grad) == (sent.layout, sent.requires_grad)
    assert torch.equal(received.detach().to_dense(), sent.detach().to_dense())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    for size in (8, LARGE):
        bits = torch.randint(2 if dtype is torch.bool else 256, (size, 2 * dtype.itemsize))
        bits = bits.to(torch.uint8)
        for rows in (slice(None), slice(None, None, 2)):
            for received in arrivals(bits.view(dtype)[rows]):
                assert received.dtype is dtype
                assert torch.equal(received.view(torch.uint8), bits[rows])


VIEWS = {
    "contiguous": lambda t: t.view(2, -1),
    "empty": lambda t: t[:0],
    "empty with a shape": lambda t: t.view(2, 3, -1)[:, :0],
    "0-d": lambda t: t[5],
    "transposed": lambda t: t.view(4, -1).T,
    "permuted": lambda t: t.view(2, 3, -1).permute(1, 2, 0),
    "channels last": lambda t: t.view(1, 3, 2, -1).contiguous(memory_format=torch.channels_last),
    "offset": lambda t: t[3:],
    "stepped": lambda t: t[1::2],
    "columns": lambda t: t.view(-1, 4)[:, 1:3],
    "one column": lambda t: t.view(-1, 4)[:, 1:2],
    "one row of a transpose": lambda t: t.view(-1, 4).T[1:2],
    "conjugated": lambda t: (t * (1 + 2j)).conj(),
    "conjugate transpose": lambda t: (t * (1 + 2j)).view(4, -1).mH,
    "stepped complex128": lambda t: (t.double() * 1j)[::2],
    "negated": lambda t: (t * (1 + 2j)).conj().imag,
    "negated and contiguous": lambda t: torch._neg_view(t),
    "zero tensor": lambda t: torch._efficientzerotensor(len(t)),
    "over NumPy memory": lambda t: torch.from_numpy(t.numpy()),
}


@both_sizes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_arrives_equal_and_writable_and_the_senders_is_untouched(view, size):
    def facts(t):
        return t.stride(), t.data_ptr(), t._version, t.is_conj(), t.is_neg(), dict(vars(t))

    sent, expected = view(numbers(size)), view(numbers(size))
    before = facts(sent)
    for received in arrivals(sent):
        assert_same(received, expected)
        assert_same(received.add_(1), expected + 1)
    assert facts(sent) == before
    assert_same(sent, expected)


#: Each with how many elements of `t` are under it.
REPEATING = {
    "expanded": (lambda t: t.expand(3, -1), len),
    "expanded scalar": (lambda t: t[2].expand(len(t)), lambda _: 1),
    "expanded column": (lambda t: t.view(-1, 4)[:, 1:2].expand(-1, 2), lambda t: len(t) // 4),
    "overlapping": (lambda t: t[2:].unfold(0, 3, 1), lambda t: len(t) - 2),
    "overlapping and expanded": (lambda t: t.unfold(0, 3, 1).expand(2, -1, -1), len),
    "conjugated": (lambda t: (t * (1 + 2j)).conj().expand(3, -1), len),
    "parameter": (lambda t: nn.Parameter(t.expand(3, -1)), len),
    "with a gradient": (lambda t: t.requires_grad_().expand(3, -1), len),
}


@both_sizes
@pytest.mark.parametrize(("view", "count"), REPEATING.values(), ids=REPEATING)
def test_a_view_that_repeats_its_elements_travels_as_the_memory_under_it(view, count, size):
    sent = view(base := numbers(size))
    for received in arrivals(sent):
        assert_same(received, sent)
        assert received.is_leaf
        assert received.untyped_storage().nbytes() == count(base) * sent.itemsize


@both_sizes
@pytest.mark.parametrize("name", ["transposed", "permuted", "channels last"])
def test_dense_strides_are_kept(name, size):
    sent = VIEWS[name](numbers(size))
    assert {received.stride() for received in arrivals(sent)} == {sent.stride()}


@both_sizes
def test_what_is_sent_is_a_snapshot(size):
    sent = numbers(size)
    with Channel() as channel:
        channel.write(sent)
        channel.write([sent])
        sent.zero_()
        assert_same(channel.read(), numbers(size))
        assert_same(channel.read()[0], numbers(size))


def quantize(tensor):
    return torch.quantize_per_tensor(tensor, 0.5, 3, torch.quint8)


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, quantize])
@pytest.mark.parametrize("part", [slice(10, 20), slice(None, None, MB)], ids=["run", "stepped"])
def test_a_small_view_of_a_huge_storage_sends_only_its_elements(make, part):
    sent = make(torch.rand(8 * MB))[part]
    with Channel() as channel:
        channel.write(0)
        before = leaks.shared_bytes()
        channel.write(sent)
        assert leaks.shared_bytes() - before < MB
        _, received = channel.read(), channel.read()
    assert torch.equal(received, sent)
    assert received.untyped_storage().nbytes() == sent.nbytes


@pytest.mark.parametrize("name", ["contiguous", "offset", "stepped", "negated and contiguous"])
def test_a_tensor_whose_storage_was_freed_is_refused(name):
    sent = VIEWS[name](numbers(24))
    sent.untyped_storage().resize_(0)
    with Channel() as channel:
        for value in (sent, [sent]):
            try:  # pytest would print the tensor, and crash
                channel.write(value)
                refusal = ""
            except ValueError as error:
                refusal = str(error)
            assert "storage freed" in refusal


@both_sizes
@pytest.mark.parametrize("is_leaf", [True, False])
def test_requires_grad_arrives_as_a_new_leaf(size, is_leaf):
    leaf = numbers(size).requires_grad_()
    sent = leaf if is_leaf else (leaf * 2)[::2]
    for received in arrivals(sent):
        assert_same(received, sent)
        assert received.is_leaf
        received.sum().backward()
        assert received.grad.eq(1).all()
    assert leaf.grad is None
    sent.sum().backward()
    assert leaf.grad[0] == (1 if is_leaf else 2)


@both_sizes
def test_inference_mode_is_the_readers_own(size):
    with torch.inference_mode():
        sent = numbers(size)
        assert through(numbers(size)).add_(1).is_inference()
    for view in (sent, sent[::2]):
        for received in arrivals(view):
            assert not received.is_inference()
            assert_same(received.add_(1), view + 1)


@both_sizes
def test_the_default_device_does_not_move_what_is_read(size):
    sent = [numbers(size), numbers(size).to_sparse()]
    with torch.device("meta"):
        received = through(sent)
    for pair in zip(received, sent, strict=True):
        assert_same(*pair)


class Tagged(nn.Parameter):
    def __new__(cls, data, tag):
        self = super().__new__(cls, data)
        self.tag = tag
        return self


class Plain(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("tag",)


class Logged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls += 1
        return super().__torch_function__(function, types, args, kwargs)


class OwnState(torch.Tensor):
    def __getstate__(self):
        return torch.tensor([ord(letter) for letter in self.tag])

    def __setstate__(self, state):
        self.tag = "".join(map(chr, state.tolist()))


class OwnPickle(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return tagged, (OwnPickle, self.as_subclass(torch.Tensor), self.tag)


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(a.inner if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def tagged(kind, tensor, tag):
    made = kind(tensor) if kind in (nn.Parameter, Wrapper) else tensor.as_subclass(kind)
    made.tag = tag
    return made


@both_sizes
@pytest.mark.parametrize(
    "kind",
    [torch.Tensor, nn.Parameter, Tagged, Plain, Slotted, Logged, OwnState, OwnPickle, Wrapper],
)
def test_subclasses_and_attributes(kind, size):
    for data in (numbers(size), numbers(size)[::2]):
        sent = Tagged(data, "tag") if kind is Tagged else tagged(kind, data, "tag")
        for received in arrivals(sent):
            assert_same(received, sent)
            assert received.tag == "tag"
            with torch.no_grad():
                received.add_(1)
                assert torch.equal(received, data + 1)


def test_sending_does_not_run_a_subclass_hook():
    sent = numbers(8)[::2].as_subclass(Logged)
    Logged.calls = 0
    received = through(sent)
    assert (type(received), Logged.calls) == (Logged, 0)


def test_parameters_that_are_frozen_integer_or_uninitialized():
    for sent in (nn.Parameter(numbers(4), False), nn.Parameter(torch.arange(4), False)):
        assert_same(through(sent), sent)
    assert through(nn.LazyLinear(3))(torch.ones(2, 5)).shape == (2, 3)


@pytest.mark.parametrize("width", [4, 256])
def test_a_module_keeps_its_tied_weights_and_trains(width):
    sent = nn.Sequential(nn.Embedding(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    sent[2].weight = sent[0].weight
    tokens = torch.arange(4)
    for received in arrivals(sent):
        assert received[2].weight is received[0].weight
        assert torch.equal(received(tokens), sent(tokens))
        received(tokens).square().sum().backward()
        torch.optim.SGD(received.parameters(), lr=1).step()
        assert not torch.equal(received[0].weight, sent[0].weight)


SPARSE = {
    "coo": lambda t: t.to_sparse(),
    "hybrid": lambda t: t.to_sparse(1),
    "uncoalesced": lambda t: torch.sparse_coo_tensor([[0, 0]], t[:2], t.shape),
    "empty": lambda t: (0 * t).to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr((2, 2)),
    "bsc": lambda t: t.to_sparse_bsc((2, 2)),
    "coo with grad": lambda t: t.to_sparse().requires_grad_(),
    "csr with grad": lambda t: t.to_sparse_csr().requires_grad_(),
    "parameter": lambda t: nn.Parameter(t.to_sparse()),
}


@both_sizes
@pytest.mark.parametrize("make", SPARSE.values(), ids=SPARSE)
def test_sparse(make, size):
    sent = make(numbers(size).view(4, -1))
    for received in arrivals(sent):
        assert_same(received, sent)
        assert not sent.is_sparse or received.is_coalesced() == sent.is_coalesced()
        assert torch.equal(received.detach().mul_(2).to_dense(), 2 * sent.to_dense())


def test_a_sparse_tensor_is_freed_when_it_is_dropped():
    watched = weakref.ref(through(numbers(LARGE).to_sparse()))
    gc.collect()
    assert watched() is None


@both_sizes
def test_quantized(size):
    data = torch.rand(2, size)
    per_channel = torch.quantize_per_channel(
        data, torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 0, torch.qint8
    )
    for sent in (quantize(data), quantize(data).T, per_channel, per_channel[:, :4]):
        for received in arrivals(sent):
            assert (received.dtype, received.qscheme()) == (sent.dtype, sent.qscheme())
            assert torch.equal(received.dequantize(), sent.dequantize())


@both_sizes
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nested(layout, requires_grad, size):
    if layout is torch.jagged and requires_grad and torch.__version__ < "2.5":
        pytest.skip("torch's own pickle drops the flag")
    parts = [numbers(size).view(-1, 2), numbers(6).view(-1, 2)]
    sent = torch.nested.nested_tensor(parts, layout=layout, requires_grad=requires_grad)
    for received in arrivals(sent):
        assert (received.layout, received.requires_grad) == (layout, requires_grad)
        for mine, theirs in zip((received + received).unbind(), parts, strict=True):
            assert torch.equal(mine, 2 * theirs)


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter, Plain])
def test_meta(kind):
    sent = tagged(kind, torch.empty(MB, MB, dtype=torch.bfloat16, device="meta").T, "tag")
    for received in arrivals(sent):
        assert (type(received), received.device.type, received.tag) == (kind, "meta", "tag")
        assert (received.dtype, received.stride()) == (sent.dtype, sent.stride())
        assert received.requires_grad == sent.requires_grad


@both_sizes
@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, torch.Tensor.to_sparse, quantize])
def test_one_tensor_twice_and_in_a_cycle(make, size):
    sent = make(numbers(size))
    sent.box = Box(sent)
    first, second, third = through([sent, {"again": sent}, make(numbers(size))])
    assert second["again"] is first is first.box.content
    assert third is not first


def test_many_tensors_in_one_value():
    sent = [numbers(size) for size in range(0, 40_000, 97)]
    for pair in zip(through(sent), sent, strict=True):
        assert_same(*pair)


@both_sizes
def test_a_received_tensor_can_be_sent_on_saved_and_viewed_after_it_is_dropped(size, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        received = through(through(numbers(size)))
    torch.save(received, tmp_path / "tensor")
    assert_same(torch.load(tmp_path / "tensor"), numbers(size))
    view = received[4:].numpy()
    del received
    gc.collect()
    assert_same(torch.from_numpy(view), numbers(size)[4:])
