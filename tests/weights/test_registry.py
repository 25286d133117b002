"""Random histories of the coordinator's record, which must keep its promises after every event."""

import itertools
import random
from collections import Counter

import msgpack
import numpy as np
import pytest

from tensorwire.channels import Shard
from tensorwire.channels.weights.boards import EMPTY, Board, draw_up
from tensorwire.channels.weights.plans import everything_in, locate
from tensorwire.channels.weights.publishing import _offer
from tensorwire.channels.weights.registry import Process, Registry
from tensorwire.channels.weights.states import flatten
from tests.hosts.rig import long

HOSTS = "abc"


class History:
    """Unlike the registry, it knows which job wrote each part, and each buffer's stamp."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count(1)
        self.count, self.keep = self.rng.randint(1, 3), self.rng.randint(1, 3)
        self.registry = Registry(self.count, self.keep)
        self.offers = [self.offer(rank) for rank in range(self.count)]
        self.writers = [self.join() for _ in range(self.count)]
        self.readers = [self.join() for _ in range(3)]
        #: By rank: the next version, and the first that its process began.
        self.next, self.first = [1] * self.count, {}
        self.job, self.jobs, self.stamps = 0, {}, {}
        self.writing = {}
        self.boards = dict.fromkeys(HOSTS, EMPTY)
        self.seen = set()

    def offer(self, rank):
        state = {"rows": Shard(np.zeros(2), (2 * rank,), (2 * self.count,)), "all": np.zeros(3)}
        return _offer(flatten(state, False).outline, None)[0]

    def join(self, like=None):
        pid = like.pid if like else next(self.numbers)
        process = Process(str(pid), like.host if like else self.rng.choice(HOSTS), pid, "", [pid])
        self.registry.add(process)
        return process

    def replace(self, group, index, reconnects=False):
        self.registry.remove(old := group[index])
        self.writing.pop(old, None)
        group[index] = self.join(old if reconnects else None)

    def start(self, process, stamp, spare):
        buffer = spare if spare and self.rng.random() < 0.8 else f"buffer {stamp}"
        self.stamps[buffer], self.writing[process] = None, (stamp, buffer)

    def finish(self, process):
        stamp, buffer = self.writing.pop(process)
        self.stamps[buffer] = stamp
        self.registry.fill(stamp, buffer, 3)

    # Events.

    def write(self, rank=None):
        rank = self.rng.randrange(self.count) if rank is None else rank
        if (process := self.writers[rank]) in self.writing:
            return self.finish(process)
        stamp, number = next(self.numbers), max(self.next[rank], self.registry.newest + 1)
        _, own, spare = self.registry.begin_part(
            process, stamp, rank, number, False, self.offers[rank]
        )
        self.first.setdefault(rank, number)
        self.next[rank], self.jobs[stamp] = number + 1, self.job
        if own is not None:
            self.start(process, stamp, spare)

    def skip(self):
        self.next[self.rng.randrange(self.count)] += 1

    def fetch(self):
        reader = self.rng.choice(self.readers)
        if reader in self.writing:
            self.finish(reader)
            reader.arrived = reader.fetching
        elif versions := self.boards[reader.host].versions:
            reader.is_reader, version = True, self.rng.choice(versions)
            stamp, seen = next(self.numbers), version.copies - (self.rng.random() < 0.2)
            may, spare = self.registry.begin_copy(
                reader, stamp, version.number, seen, self.offers[0]
            )
            assert may == (seen == version.copies)
            if may:
                self.start(reader, stamp, spare)

    def answer(self):
        process = self.rng.choice(self.writers + self.readers)
        self.registry.note_held(process, dict.fromkeys(self.boards[process.host].local, 4))

    def fail(self):
        if self.writing:
            self.registry.abandon(self.writing.pop(self.rng.choice(list(self.writing)))[0])

    def pause(self):
        self.rng.choice(self.readers).is_silent ^= True

    def lose_reader(self):
        self.replace(self.readers, self.rng.randrange(3), self.rng.random() < 0.5)

    def lose_writer(self):
        rank, reconnects = self.rng.randrange(self.count), self.rng.random() < 0.5
        self.replace(self.writers, rank, reconnects)
        if not reconnects:
            self.first.pop(rank, None)
            self.next[rank] -= self.rng.randint(0, min(2, self.next[rank]))

    def restart_job(self):
        """Only a job whose writers have been seen together can be told from the next."""
        lasts = [writer.last for writer in self.registry.writers.values()]
        if len(self.first) == self.count and max(self.first.values()) <= min(lasts):
            for rank in range(self.count):
                self.replace(self.writers, rank)
            self.job, self.first, self.next = self.job + 1, {}, [1] * self.count

    def check(self):
        registry = self.registry
        registry.sweep()
        segments = list(registry.segments())
        assert list(registry.kept) == sorted(set(registry.kept) & registry.whole.keys())
        assert len(registry.pending) <= self.keep + 1
        assert len(registry.whole) <= self.keep + 2 * len(self.readers)
        assert set(registry.unfilled.values()) <= set(segments)
        buffers = Counter(one.buffer for one in segments if one.buffer)
        assert set(buffers.values()) <= {1} and registry.holders.keys() <= buffers.keys()
        assert all(one.is_alive for holders in registry.holders.values() for one in holders)
        for number in registry.whole.keys() - self.seen:
            self.seen.add(number)
            version = registry.whole[number]
            assert len({self.jobs[one.stamp] for one in version.segments}) == 1
            assert not locate(version.layouts, everything_in(version.layouts))[1]
            assert sum(len(one.chunks) for one in version.layouts) == self.count + 1
        for host, before in self.boards.items():
            board = self.boards[host] = draw_up(registry, host)
            sent = msgpack.unpackb(msgpack.packb(board.to_wire(before.layouts())))
            assert Board.from_wire(sent, before.layouts()) == board
            assert [one.number for one in board.versions[: self.keep]] == list(registry.kept)[::-1]
            for buffer, stamp, _ in (one for v in board.versions for one in v.segments):
                if buffer is not None:
                    assert self.stamps[buffer] == stamp
                    assert board.local.get(buffer) or board.remote[buffer]


EVENTS = {
    History.write: 40,
    History.fetch: 15,
    History.answer: 10,
    History.skip: 1,
    History.fail: 2,
    History.pause: 2,
    History.lose_reader: 1,
    History.lose_writer: 1,
    History.restart_job: 2,
}


@pytest.mark.parametrize("seeds", [range(5), long(range(5, 100))], ids=["few", "many"])
def test_any_history_keeps_versions_whole_and_memory_bounded(seeds):
    for seed in seeds:
        history = History(seed)
        for event in history.rng.choices(list(EVENTS), list(EVENTS.values()), k=300):
            event(history)
            history.check()
        for process in list(history.writing):
            history.finish(process)
        # Once all is well again, each round makes a version, and only spares are left over.
        history.next = [max(*history.next, *history.seen, 0) + 5] * history.count
        for reader in history.readers:
            history.registry.remove(reader)
        for _ in range(history.keep + 3):
            number = history.next[0]
            for rank in 2 * list(range(history.count)):
                history.write(rank)
                history.check()
            assert history.registry.newest == number, seed
        assert len(list(history.registry.segments())) == (history.keep + 1) * history.count, seed
