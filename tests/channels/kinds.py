"""For tests that run on each class of channel."""

from dataclasses import replace

from tensorwire.channels import Channel, SharedMemoryType, TcpChannel
from tests.support.values import LONG


class AllRemote(TcpChannel):
    """Every process, this one too, takes its creator for one on another host."""

    def _set_up(self, origin):
        super()._set_up(replace(origin, address=replace(origin.address, machine="elsewhere")))


def public_name(kind):
    return "Channel" if kind is Channel else "TcpChannel"


def once_across(kind, timeout):
    """For a call that needs what the other end has just done. Over TCP, that takes a while."""
    return timeout if kind is Channel else LONG


def with_room_for(kind, count):
    return kind(typ=SharedMemoryType(num_shm_buffers=count))


def create(_, held, kind, *args):
    held["channel"] = kind(*args)
    return held["channel"]
