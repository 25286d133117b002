"""What can be published and loaded, in one process."""

import enum

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorwire.channels import Shard, WeightChannel
from tensorwire.channels._native._core import copy_arrays

from .rig import is_equal, model, sharded


@pytest.fixture
def channel(new_channel):
    return new_channel()


def network(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 2)
    return torch.nn.Sequential(*layers)


def test_a_module_gets_a_snapshot_of_anothers_weights(channel):
    trained, served, inputs = network(0), network(1).eval(), torch.randn(4, 5)
    trained(inputs)
    expected = trained.eval()(inputs)
    assert channel.publish(trained.state_dict()) == 1
    with torch.no_grad():
        trained[0].weight.zero_()
    assert channel.load(served.state_dict()) == 1
    assert torch.equal(served(inputs), expected) and served[1].num_batches_tracked == 1


def test_parameters_load_as_they_would_under_no_grad(channel):
    served = network(1)
    channel.publish(dict(network(0).named_parameters()))
    loss = served(torch.randn(4, 5)).sum()
    channel.load(dict(served.named_parameters()))
    assert torch.equal(served[0].weight, network(0)[0].weight) and served[0].weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    served[0].weight.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(ValueError, match=r"'0.weight' has had its memory freed"):
        channel.publish(dict(served.named_parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tensor_from_inference_mode_can_be_loaded(channel, dtype):
    with torch.inference_mode():
        target = torch.zeros(3, dtype=dtype)
    channel.publish({"w": torch.ones(3)})
    channel.load({"w": target})
    assert target.tolist() == [1, 1, 1]


@st.composite
def cuts(draw, shape):
    """Disjoint blocks that cover the shape, each as a start and a stop for each axis."""
    blocks = [tuple((0, length) for length in shape)]
    for _ in range(draw(st.integers(0, 4)) if shape else 0):
        block = blocks.pop(draw(st.integers(0, len(blocks) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        (start, stop), at = block[axis], draw(st.integers(*block[axis]))
        blocks += [(*block[:axis], part, *block[axis + 1 :]) for part in ((start, at), (at, stop))]
    return blocks


def laid_out(array, style):
    """The same values, in other memory."""
    if style == "reversed":
        return np.flip(np.flip(array).copy())[...] if array.ndim else array.copy()
    if style == "swapped":
        return array.astype(array.dtype.newbyteorder())
    if style == "spaced":
        return torch.from_numpy(np.stack([array, array], -1))[..., 0]
    return {
        "numpy": array.copy,
        "fortran": lambda: array.copy("F"),
        "torch": lambda: torch.from_numpy(array.copy()),
        "double": lambda: torch.from_numpy(array.astype(float)),
        "bfloat16": lambda: torch.from_numpy(array.copy()).bfloat16(),
    }[style]()


STYLES = st.sampled_from(["numpy", "fortran", "reversed", "swapped", "spaced", "torch"])


def test_any_sharding_loads_into_any_other(new_channel):
    channel = new_channel(3)

    @settings(max_examples=100)
    @given(st.data(), st.lists(st.integers(0, 6), max_size=3).map(tuple))
    def check(data, shape):
        def shard(values, block, styles):
            part = values[(*(slice(*axis) for axis in block), ...)]
            return Shard(laid_out(part, data.draw(styles)), [start for start, _ in block], shape)

        whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        blocks = data.draw(cuts(shape))
        states = [
            {"w": [shard(whole, one, STYLES) for one in blocks[rank::3]]} for rank in range(3)
        ]
        wanted, styles = data.draw(cuts(shape)), STYLES | st.sampled_from(["double", "bfloat16"])
        targets = [shard(np.full_like(whole, -1), block, styles) for block in wanted]
        for rank, state in enumerate(states):
            channel.publish(state if state["w"] else {}, rank=rank)
        for target, block in zip(targets, wanted, strict=True):
            channel.load({"w": target})
            assert target.local.tolist() == whole[tuple(slice(*axis) for axis in block)].tolist()
        assert channel.read()[1]["w"].tolist() == whole.tolist()

    check()


@pytest.mark.parametrize("skew", [0, 1, 37])
def test_a_large_copy_is_exact_at_any_alignment(skew):
    source = np.random.default_rng(0).integers(0, 256, (603, 30_001), np.uint8)[::-1]
    target, flat = np.zeros((603, 30_100), np.uint8), np.zeros(100_000, np.uint8)
    rows, tail = target[:, skew : skew + 30_001], flat[skew : skew + 70_001]
    copy_arrays(((rows, source), (tail, source.reshape(-1)[3:70_004])))
    assert np.array_equal(rows, source) and np.array_equal(tail, source.reshape(-1)[3:70_004])
    rows[:] = tail[:] = 0
    assert not target.any() and not flat.any()


def test_views_load_a_fused_projection(channel):
    parts = {name: torch.randn(4, 3) for name in "qkv"}
    channel.publish(parts)
    fused = torch.zeros(4, 9)
    channel.load(dict(zip("qkv", fused.chunk(3, dim=1), strict=True)))
    assert torch.equal(fused, torch.cat(list(parts.values()), dim=1))


def test_several_shards_load_one_ranks_heads_of_a_fused_projection(channel):
    channel.publish({"qkv": (whole := torch.randn(4, 12))})
    own = torch.zeros(4, 6)
    channel.load(
        {"qkv": [Shard(v, (0, 4 * n + 2), (4, 12)) for n, v in enumerate(own.chunk(3, 1))]}
    )
    assert torch.equal(own, whole[:, [2, 3, 6, 7, 10, 11]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, "bfloat16", "torch.float16", np.float16])
def test_publish_casts_only_floats(channel, dtype):
    values, half = torch.randn(1000), torch.bfloat16 if "bf" in str(dtype) else torch.float16
    channel.publish(
        {"t": values, "n": values.numpy()[::-1], "i": torch.tensor([2**40])}, dtype=dtype
    )
    assert channel.status().nbytes < 2 * 2000 + 300
    target = {"t": np.zeros(1000), "n": torch.zeros(1000), "i": np.zeros(1, int)}
    channel.load(target)
    assert target["t"].tolist() == target["n"].flip(0).tolist() == values.to(half).tolist()
    assert target["i"][0] == 2**40 and channel.read()[1]["t"].dtype == half


def test_read_gives_back_the_nesting_types_and_ties(channel):
    class Part(str, enum.Enum):
        HEAD = "head"

    tied, signs = torch.randn(100, 100), torch.tensor([1 + 2j]).conj()
    state = {"body": {0: tied, 1: {"mask": np.array([True])}}, Part.HEAD: tied.detach()}
    channel.publish({**state, "signs": signs, "none": torch.zeros(0, 3), "step": np.int32(7)})
    assert channel.status().nbytes < 1.1 * tied.nbytes
    _, got = channel.read()
    assert got["body"][0] is got["head"] and torch.equal(got["head"], tied)
    assert got["body"][1]["mask"].dtype == bool and got["none"].shape == (0, 3)
    assert got["step"] == 7 and got["signs"].item() == 1 - 2j
    channel.load({"body.0": (flat := torch.zeros(100, 100))})
    assert torch.equal(flat, tied)


def test_the_result_of_read_is_a_value(channel):
    channel.publish(model(1))
    (_, changed), (_, kept) = channel.read(), channel.read()
    changed["wide"][:] = 0
    for version in range(2, 8):
        channel.publish(model(version))
    channel.close()
    assert is_equal(kept, model(1)) and not changed["wide"].any()


def test_writers_may_hold_different_names_and_what_they_share_is_written_once(new_channel):
    channel, whole = new_channel(2), model(1)
    channel.publish({name: whole[name] for name in ("wide", "tall")}, rank=1)
    channel.publish({name: whole[name] for name in ("wide", "bias", "cube")}, rank=0)
    assert channel.status().nbytes < 1.01 * sum(array.nbytes for array in whole.values())
    channel.load(target := model(0))
    assert is_equal(target, whole)


def test_strict_false_loads_an_adapter_and_leaves_the_rest(channel):
    channel.publish({"bias": model(1)["bias"]})
    assert channel.load(target := model(0), strict=False) == 1
    assert is_equal(target, {**model(0), "bias": model(1)["bias"]})


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        ({"other": np.zeros(1)}, r"no entry 'other'\. Its own names are such as 'wide'"),
        (
            {"bias": np.zeros(14, int)},
            r"'bias' has the whole shape \(13,\) in version 1, and \(14,",
        ),
        ({"bias": np.zeros(13, np.int32)}, "'bias' is int64 in version 1, and int32"),
        ({"bias": np.zeros(13)}, "'bias' is int64 in version 1, and float64"),
        ({"half": np.zeros((4, 2), int)}, r"no writer of version 1 holds \[2:4, 0:2\] of 'half'"),
        ({"bias": np.broadcast_to(0, 13)}, "'bias' is read-only"),
        ({"bias": torch.tensor(0).expand(13)}, "'bias' is expanded"),
        ({"bias": torch.zeros(13, device="meta")}, "'bias' is on the meta device"),
        ({"a": {"b": [0] * 13}}, "'a.b' is a list"),
    ],
)
def test_a_target_that_does_not_fit_is_named_and_nothing_is_written(channel, entry, told):
    channel.publish({**model(1), "half": Shard(np.zeros((2, 2), int), (0, 0), (4, 2))})
    target = model(0)
    with pytest.raises((ValueError, TypeError), match=told):
        channel.load({**target, **entry})
    assert is_equal(target, model(0))


def test_a_cast_that_fails_writes_nothing(channel):
    channel.publish({"a": np.ones(3), "b": np.full(3, 1e30)})
    target = {"a": np.zeros(3), "b": np.zeros(3, np.float16)}
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        channel.load(target)
    assert not target["a"].any()


@pytest.mark.parametrize(
    ("state", "options", "told"),
    [
        (torch.nn.ReLU(), {}, r"such as model.state_dict\(\), not a ReLU"),
        ({"a.b": np.zeros(1), "a": {"b": np.zeros(1)}}, {}, "two entries are named 'a.b'"),
        ({1.5: np.zeros(1)}, {}, "strings or integers, not 1.5"),
        ({"w": np.array(["text"])}, {}, "'w' has the dtype <U4"),
        ({"w": np.ma.array([1], mask=[1])}, {}, "'w' is a masked array"),
        ({"w": torch.eye(2).to_sparse()}, {}, "'w' is sparse"),
        ({}, {"dtype": torch.int8}, "floating-point dtype"),
        ({}, {"dtype": "floaty"}, "floating-point dtype"),
        ({}, {"rank": 2}, "rank must be an integer from 0 to 1"),
        ({}, {"rank": None}, "each must give its rank="),
        ({}, {"version": 1.5}, "version must be an integer"),
        ({}, {"version": "1"}, "version must be an integer"),
        (
            sharded(model(1, {"bias": (14,)}), 0, 1),
            {},
            r"'bias'.*\(14,\) on rank 1.*\(13,\) on rank 0",
        ),
    ],
)
def test_a_publish_that_is_refused_uses_up_nothing(new_channel, state, options, told):
    channel = new_channel(2)
    channel.publish(sharded(model(1), 0, 0), rank=0)
    with pytest.raises((ValueError, TypeError), match=told):
        channel.publish(state, **{"rank": 1, **options})
    assert channel.publish(sharded(model(1), 0, 1), rank=np.int64(1)) == 1
    assert is_equal(channel.read()[1], model(1))


def test_other_mistakes_are_refused_by_name(channel):
    with pytest.raises(ValueError, match="num_writers must be a positive integer of at most 1,024"):
        WeightChannel(10**6)
    with pytest.raises(ValueError, match="keep must be"):
        WeightChannel(keep=0)
    with pytest.raises(TypeError, match="not both"):
        channel.load({}, version=1, newer_than=0)
    with pytest.raises(ValueError, match="does not fit in the whole shape"):
        Shard(np.zeros(3), offset=[2], shape=[4])
    with pytest.raises(ValueError, match="one number for each axis"):
        Shard(np.zeros((3, 3)), offset=2, shape=(6, 3))
