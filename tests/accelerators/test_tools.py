"""TracedChannel."""

import asyncio

import pytest

from tensorwire.channels import ChannelTimeoutError
from tensorwire.channels.testing import TracedChannel
from tests.support.actors import MAX_WAIT


def test_a_traced_channel_records_each_process_s_own_operations(ray, workers):
    def read_all(channel):
        values = [channel.read(MAX_WAIT), asyncio.run(channel.read_async(MAX_WAIT))]
        with pytest.raises(ChannelTimeoutError):
            channel.read(0)
        return values, [(op.name, op.value, type(op.error)) for op in channel.operations]

    with TracedChannel() as channel:
        channel.write(1)
        asyncio.run(channel.write_async([2]))
        values, theirs = ray.get(workers[0].apply.remote(read_all, channel))
    fine = type(None)
    assert values == [1, [2]]
    assert theirs == [("read", 1, fine), ("read", [2], fine), ("read", None, ChannelTimeoutError)]
    ours = [(op.name, op.value, op.is_finished) for op in channel.operations]
    assert ours == [("write", 1, True), ("write", [2], True), ("close", None, True)]
