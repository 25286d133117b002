"""The channel types: their arguments, what they resolve to, and the edges that they create."""

import enum
import pickle
from contextlib import ExitStack

import numpy as np
import pytest

from tensorwire.channels import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType
from tensorwire.channels.platform import Placement
from tensorwire.channels.transport.shm.mesh import Mesh, Route, provision
from tests.support.values import LONG, MB

HERE, NEARBY = Placement("machine", "first", 1), Placement("machine", "first", 2)
REMOTE = Placement("other machine", "second", 3)
ROUTE = Route(0, 0, (1,))
TYPES = [
    SharedMemoryType(),
    SharedMemoryType(buffer_size_bytes=MB, num_shm_buffers=2),
    TorchTensorType(),
    TorchTensorType("shm", device="cpu"),
    TorchTensorType("nccl"),
    AutoTransportType(),
    AutoTransportType("cuda"),
    AutoTransportType(device="cpu", _static_shape=True),
]


@pytest.mark.parametrize("typ", TYPES, ids=repr)
def test_a_type_creates_an_edge_that_carries_any_value(typ):
    route = typ.adjust(ROUTE)
    with ExitStack() as descriptors:
        shares = provision([route], 0, "namespace", descriptors)
        meshes = [Mesh(*shares[party]) for party in (0, 1)]
    chosen = pickle.loads(pickle.dumps(typ.resolve(HERE, [NEARBY])))
    writer = chosen.create_channel(route, meshes[0]).open_writer()
    reader = chosen.create_channel(route, meshes[1]).open_reader()
    for size in (1, 2 * MB):
        assert writer.ring.send(writer.pack({"array": np.arange(size)}), LONG)
        assert reader.unpack(reader.ring.receive(LONG))["array"][-1] == size - 1
    for mesh in meshes:
        mesh.leave()


@pytest.mark.parametrize("typ", TYPES, ids=repr)
def test_types_are_values(typ):
    twin = pickle.loads(pickle.dumps(typ))
    assert (twin, hash(twin)) == (typ, hash(typ))
    assert TYPES.count(typ) == 1


@pytest.mark.parametrize("typ", TYPES, ids=repr)
def test_a_type_is_the_same_between_hosts(typ):
    assert typ.resolve(HERE, [NEARBY, REMOTE]) == typ.resolve(HERE, [NEARBY])


def test_sizes_shape_the_route():
    assert SharedMemoryType().adjust(ROUTE) == ROUTE
    route = SharedMemoryType(buffer_size_bytes=1e6, num_shm_buffers=3).adjust(ROUTE)
    assert (route.keep_bytes, route.capacity) == (1_000_000, 3)


@pytest.mark.parametrize("name", ["buffer_size_bytes", "num_shm_buffers"])
@pytest.mark.parametrize("size", [0, -1, 1.5, "1", True, 2**70])
def test_bad_sizes(name, size):
    with pytest.raises(ValueError, match=name):
        SharedMemoryType(**{name: size})


def test_rays_spellings_are_accepted():
    device = enum.Enum("Device", {"CPU": "cpu"}).CPU
    ours = TorchTensorType("cpu", "cpu", static_shape=True, direct_return=True)
    assert TorchTensorType("shm", device, _static_shape=True, _direct_return=True) == ours
    assert TorchTensorType("nccl") == TorchTensorType("accelerator")
    assert AutoTransportType(device, True, True).resolve(HERE, [NEARBY]) == ours


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"transport": "pigeon"}, "transport must be"),
        ({"transport": ["shm"]}, "transport must be"),
        ({"device": "tpu"}, "device must be"),
        ({"transport": "nccl", "device": "cpu"}, "cannot deliver"),
    ],
)
def test_bad_tensor_hints(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        TorchTensorType(**arguments)


def test_a_type_must_say_how_it_creates_its_channel():
    with pytest.raises(TypeError, match="create_channel"):
        type("Incomplete", (ChannelType,), {})()
