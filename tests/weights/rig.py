"""Processes that publish and load a small model, whose values tell their version and place."""

import socket

import numpy as np

from tensorwire.channels import Shard, WeightChannel
from tests.hosts.rig import move_to
from tests.support import leaks
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import PlainActor

SHAPES = {"wide": (301, 1030), "tall": (1000, 7), "bias": (13,), "cube": (5, 6, 7)}
NBYTES = 8 * sum(int(np.prod(shape)) for shape in SHAPES.values())


def model(version, shapes=SHAPES):
    return {
        name: (version * 10**8 + np.arange(np.prod(shape))).reshape(shape)
        for name, shape in shapes.items()
    }


def sharded(state, axis, rank, count=2):
    """Cut across the first axis, or the last. With no axis, each has all."""
    if axis is None:
        return state
    shards = {}
    for name, array in state.items():
        parts, offset = np.array_split(array, count, axis), [0] * array.ndim
        offset[axis] = sum(part.shape[axis] for part in parts[:rank])
        shards[name] = Shard(parts[rank].copy(), offset, array.shape)
    return shards


def is_equal(state, expected):
    pairs = [(getattr(one, "local", one), expected[name]) for name, one in state.items()]
    return all(np.array_equal(one, getattr(other, "local", other)) for one, other in pairs)


class Peer:
    def __init__(self):
        self.kept = []

    def create(self, **options):
        self.kept.append(WeightChannel(**options))
        return self.kept[-1]

    def publish(self, channel, step, axis=None, shapes=SHAPES, **options):
        state = sharded(model(step, shapes), axis, options.get("rank", 0))
        return channel.publish(state, **options)

    def load(self, channel, axis=None, rank=0, shapes=SHAPES, **options):
        """It checks that the target has that version's values, or else its old ones."""
        target = sharded(model(-1, shapes), axis, rank)
        version = channel.load(target, **{"timeout": MAX_WAIT, **options})
        assert is_equal(target, sharded(model(version or -1, shapes), axis, rank))
        return version

    def hold(self, channel):
        version, state = channel.read(timeout=MAX_WAIT)
        self.kept.append(state)
        assert is_equal(state, model(version))
        return version

    def forget(self):
        self.kept.clear()


def _call(peer, name, args, options):
    return getattr(peer, name)(*args, **options)


class Process(PlainActor):
    def call(self, name, *args, **options):
        return self.run(_call, name, args, options)

    @property
    def pid(self):
        return int(self.id)

    def kill(self):
        self.process.kill()
        self.process.join()


def process_on(address):
    process = Process(Peer)
    process.run(move_to, address)
    return process


def reset_connection(_, channel):
    member = channel._joined()
    before = leaks.eventually(lambda: member._connection)
    member.soon(lambda: before.socket.shutdown(socket.SHUT_RDWR))
    leaks.eventually(lambda: member._connection not in (before, None))


def copies_in_memory():
    """How many times the model would fit in the shared memory of this process and its children."""
    return round(leaks.shared_bytes() / NBYTES, 1)
