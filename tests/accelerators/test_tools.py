"""TracedChannel, and the GPU benchmark."""

import asyncio
import re
from pathlib import Path

import pytest

from tensorwire.channels import ChannelTimeoutError
from tensorwire.channels.testing import TracedChannel
from tests.support import scripts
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


@pytest.mark.long
def test_the_gpu_benchmark_runs_and_says_when_it_is_simulated():
    root = Path(__file__).parents[2]
    printed = scripts.run("-m", "benchmarks.gpu", "--count=2", "--rounds=1", cwd=root)
    assert printed.startswith("SIMULATED") and len(re.findall(r"µs \|\n", printed)) == 3
