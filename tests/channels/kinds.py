"""For tests that run on each class of channel."""

from tensorwire.channels import Channel, SharedMemoryType
from tests.support.values import LONG


def once_across(kind, timeout):
    """For a call that needs what the other end has just done. Over TCP, that takes a while."""
    return timeout if kind is Channel else LONG


def with_room_for(kind, count):
    return kind(typ=SharedMemoryType(num_shm_buffers=count))


def create(_, held, kind, *args):
    held["channel"] = kind(*args)
    return held["channel"]
