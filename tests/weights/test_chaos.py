"""Writers and readers on three hosts are killed, paused and cut off at random."""

import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest

from tensorwire.channels import ChannelBrokenError, VersionGoneError
from tests.hosts.rig import DRIVER, ONE, TWO
from tests.support.leaks import eventually

from .rig import copies_in_memory, is_equal, model, reset_connection, sharded

HOSTS = DRIVER, ONE, TWO


def _start(peer, work, *args):
    def run():
        try:
            work(peer, *args)
        except BaseException as error:
            peer.errors.append(repr(error))

    peer.errors, peer.last, peer.should_stop = [], 0, False
    peer.thread = threading.Thread(target=run)
    peer.thread.start()


def _write(peer, channel, rank):
    """The clock is the training step, so that the writers agree without talking."""
    while not peer.should_stop:
        if (step := int(50 * time.monotonic())) > peer.last:
            state = sharded(model(step), 0, rank) | {"bias": model(step)["bias"]}
            with suppress(ChannelBrokenError):
                channel.publish(state, rank=rank, version=step)
            peer.last = step
        time.sleep(0.003)


def _read(peer, channel, seed):
    rng, held = random.Random(seed), None
    shard = rng.choice([None, 0, -1]), rng.randrange(2)
    while not peer.should_stop:
        options = {"newer_than": peer.last, "timeout": rng.choice([0, 0.2])}
        if seed % 4 == 0 and (found := channel.read(**options)):
            assert held is None or is_equal(held[1], model(held[0]))
            peer.last, held = found[0], found
        elif seed % 4 and (version := peer.load(channel, *shard, **options)):
            peer.last = version
            with suppress(VersionGoneError):
                peer.load(channel, *shard, version=version - 1, timeout=0)
        time.sleep(0.003)


def _report(peer):
    assert not peer.errors
    return peer.last


def _stop(peer):
    peer.should_stop = True
    peer.thread.join()
    return _report(peer)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_loads_stay_whole_and_catch_up_whatever_befalls_the_others(
    new_channel, new_process, seed, capfd, caplog
):
    rng, keep = random.Random(seed), 1 + seed % 2
    channel, processes, hosts = new_channel(2, keep), {}, {}

    def start(role):
        processes[role] = new_process(hosts.setdefault(role, rng.choice(HOSTS)))
        work = (_write, channel, role) if role < 2 else (_read, channel, rng.randrange(100))
        processes[role].run(_start, *work)

    for role in range(6):
        start(role)
    for _ in range(25):
        process = processes[role := rng.randrange(6)]
        process.run(_report)
        harm = rng.choice(["kill", "pause", "reset"])
        if harm == "kill":
            process.kill()
            del hosts[role]
            eventually(
                lambda p=process: (
                    not any(one.pid == p.pid and one.is_alive for one in channel.status().writers)
                )
            )
            start(role)
        elif harm == "pause":
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(rng.choice([0.02, 0.1, 0.3]))
            os.kill(process.pid, signal.SIGCONT)
        elif hosts[role] != DRIVER:
            process.run(reset_connection, channel)
        time.sleep(0.15 * rng.random())

    last = max(processes[rank].run(_stop) for rank in (0, 1)) + 1
    for rank in (0, 1):
        processes[rank].call("publish", channel, last, 0, rank=rank, version=last)
    for role in range(2, 6):
        eventually(lambda role=role: processes[role].run(_report) == last)
        processes[role].run(_stop)
    channel.close()
    eventually(lambda: copies_in_memory() == 0)
    assert "Traceback" not in capfd.readouterr().err and not caplog.records
