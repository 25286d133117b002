"""The C core's ResultTable, driven directly."""

import gc
import random
import struct
import sys
import weakref
from contextlib import ExitStack, suppress

import pytest

from tensorwire.channels._native import _core
from tests.native.rig import (
    BLOCK,
    DEADLINE,
    Ring,
    Tracked,
    isolated,
    new_notifier,
    start,
    start_asleep,
)


class Desk(ExitStack):
    """A result table, and servers that each have a ring for requests and one for replies."""

    def __init__(self, servers=1, capacity=4, limit=0, tracked=Tracked):
        super().__init__()
        home, notifiers = new_notifier(), [new_notifier() for _ in range(servers)]
        self.requests = [self.enter_context(Ring(capacity, notifiers=(home, b))) for b in notifiers]
        self.replies = [
            self.enter_context(Ring(capacity, notifiers=(b, home), tracked=tracked))
            for b in notifiers
        ]
        self.writers = tuple(ring.writer for ring in self.requests)
        self.readers = tuple(ring.reader for ring in self.replies)
        self.result_table = _core.ResultTable(self.writers, self.readers, limit)

    def commit(self, message=b"", timeout=DEADLINE):
        return self.result_table.commit((message,) * len(self.writers), timeout)

    def echo(self, server=0):
        self.replies[server].writer.send(self.requests[server].reader.receive())

    def serve(self, server):
        with suppress(_core.RingClosed):
            while True:
                self.echo(server)


def test_an_entry_is_complete_with_its_last_reply():
    with Desk(servers=2) as desk:
        entry = desk.result_table.commit((b"a", b"b"), 0)
        desk.echo(1)
        assert (entry.wait(0), entry.complete, entry.replies) == (False, False, [None, b"b"])
        waiting = start_asleep(entry.wait, None)
        desk.echo(0)
        assert waiting.result(DEADLINE)
        assert (entry.complete, entry.replies) == (True, [b"a", b"b"])
        assert (entry.set_result("first"), entry.set_result("second")) == ("first", "first")
        assert (entry.replies, entry.outcome, desk.result_table.completed) == (None, "first", 1)


def test_l1_a_commit_sends_on_every_writer_or_on_none():
    with Desk(servers=10, capacity=1) as desk:
        with pytest.raises(TypeError):
            desk.result_table.commit((*[[bytes(BLOCK)]] * 9, None), 0)
        foreign = desk.writers[0].stage([b"x"])
        with pytest.raises(ValueError, match="sent once"):
            desk.result_table.commit((*[b"x"] * 9, foreign), 0)
        assert desk.commit(b"sent").number == 0
        assert [ring.reader.receive(0) for ring in desk.requests[:9]] == [b"sent"] * 9
        assert desk.commit(b"no room", 0.01) is None
        desk.requests[9].arenas[1].shut(0, _core.CLOSED)
        with pytest.raises(_core.RingClosed):
            desk.commit(b"shut")
        assert [ring.reader.receive(0) for ring in desk.requests[:9]] == [None] * 9
        assert desk.result_table.submitted == 1


def test_l2_threads_get_their_own_replies_whatever_others_drop():
    def call(name):
        rng, numbers, pending = random.Random(name), [], []
        for i in range(300):
            body = f"{name}:{i}".encode() * rng.choice([1, 1, 1, 200, BLOCK // 2])
            entry = desk.commit([body])
            numbers.append(entry.number)
            if rng.random() < 0.7:
                pending.append((entry, body))
            while len(pending) > rng.randrange(4):
                entry, body = pending.pop(rng.randrange(len(pending)))
                assert entry.wait(DEADLINE)
                assert [bytes(reply[0]) for reply in entry.replies] == [body, body]
                entry.set_result(None)
        return numbers

    def drain():
        while not all(caller.done() for caller in callers):
            _core.wait(desk.readers, 0.01)
            desk.result_table.drain()

    with Desk(servers=2, capacity=4) as desk:
        servers = [start(desk.serve, server) for server in range(2)]
        callers = [start(call, name) for name in range(4)]
        start(drain).result(DEADLINE)
        assert sorted(n for caller in callers for n in caller.result()) == list(range(1200))
    assert [server.result(DEADLINE) for server in servers] == [None, None]


@pytest.mark.parametrize("count", [2, 40], ids=["in the slot", "in a block"])
def test_l3_a_commit_lists_the_neighbours_that_have_unfinished_requests(count):
    with ExitStack() as stack:
        own, idle, finished, *busy = [stack.enter_context(Desk()) for _ in range(3 + count)]
        finished.commit()
        finished.echo()
        finished.result_table.drain()
        expected = [(desk.result_table.id, 1 + n % 3) for n, desk in enumerate(busy)]
        for desk, (_, commits) in zip(busy, expected, strict=True):
            for _ in range(commits):
                desk.commit()
        own.result_table.neighbours.extend(desk.result_table for desk in (idle, finished, *busy))
        own.commit(b"replaced")
        own.result_table.neighbours.clear()
        own.commit(b"kept")
        assert list(struct.iter_unpack("QQ", own.requests[0].reader.receive(0))) == expected
        assert own.requests[0].reader.receive(0) == b"kept"
        assert len(dict(expected)) == count


def test_l4_a_dropped_entry_frees_its_reply_even_from_a_cycle():
    class Outcome:
        pass

    with Desk() as desk:
        early, late, cyclic = (desk.commit(Tracked([b"x"])) for _ in range(3))
        del early
        for _ in range(3):
            desk.echo()
        assert cyclic.wait(0)
        outcome = cyclic.set_result(Outcome())
        outcome.entry = cyclic
        watched = [weakref.ref(late.replies[0]), weakref.ref(outcome)]
        del late, cyclic, outcome
        gc.collect()
        assert [ref() for ref in watched] == [None, None]
        assert desk.result_table.without_result() == []


@pytest.mark.parametrize("seed", range(10))
def test_the_counters_agree_with_a_plain_model(seed):
    rng, limit = random.Random(seed), 5
    live, settled, horizon, served = {}, set(), 0, [0, 0]
    with Desk(servers=2, capacity=2048, limit=limit) as desk:
        for _ in range(1500):
            action, submitted = rng.choice("ccccddsseeeee"), desk.result_table.submitted
            counted = {*live, *range(min(served), submitted)}
            if action == "c" and sum(number >= horizon for number in counted) >= limit:
                with pytest.raises(_core.ResultTableFull):
                    desk.commit()
            elif action == "c" and submitted - min(served) >= limit:
                assert desk.commit(timeout=0) is None
            elif action == "c":
                live[submitted] = desk.commit(b"%d" % submitted)
            elif action == "d" and live:
                del live[rng.choice(list(live))]
            elif action == "s" and live:
                number = rng.choice(list(live))
                live[number].set_result(number)
                settled.add(number)
                horizon = max(horizon, number + 1)
            elif action == "e" and served[server := rng.randrange(2)] < submitted:
                desk.echo(server)
                served[server] += 1
            desk.result_table.drain()
            unsettled = [number for number in live if number not in settled]
            assert desk.result_table.completed == min(served)
            assert sorted(entry.number for entry in desk.result_table.without_result()) == unsettled
            for older, n in enumerate(unsettled):
                assert live[n].replies == [b"%d" % n if n < count else None for count in served]
                assert live[n].unclaimed_before == (older if n >= horizon else 0)


def test_a_destructor_may_use_the_result_table_during_a_collection():
    class Meddler(list):
        def __del__(self):
            desk.result_table.drain()
            made.append(desk.commit(b"nested"))

    made = []
    with Desk(capacity=16, tracked=Meddler) as desk:
        for _ in range(3):
            desk.commit(Tracked([b"dropped"]))
        kept = desk.commit(b"kept")
        for _ in range(4):
            desk.echo()
        assert kept.wait(0) and kept.replies == [b"kept"]
        for _ in range(3):
            desk.echo()
        assert [(e.wait(0), e.number, e.replies) for e in made] == [
            (True, number, [b"nested"]) for number in (4, 5, 6)
        ]


def test_a_waiter_collects_earlier_replies_so_that_its_own_has_room():
    with Desk(capacity=4) as desk:
        entries = []
        for i in range(7):
            entries.append(desk.commit(b"%d" % i))
            desk.requests[0].reader.receive()
        waiting = start_asleep(entries[-1].wait, None)
        assert all(desk.replies[0].writer.send(b"%d" % i, DEADLINE) for i in range(7))
        assert waiting.result(DEADLINE)
        assert [entry.replies for entry in entries] == [[b"%d" % i] for i in range(7)]


def test_a_failure_wakes_its_entry_alone_and_the_first_one_stays():
    with Desk() as desk:
        entries = [desk.commit() for _ in range(3)]
        waiting = start_asleep(entries[1].wait, None)
        for number, failure in [(1, "first"), (1, "second"), (7, "unknown")]:
            desk.result_table.fail(number, failure)
        assert waiting.result(DEADLINE)
        assert [(e.wait(0), e.failure) for e in entries] == [
            (False, None),
            (True, "first"),
            (False, None),
        ]


def test_a_marker_waits_for_what_came_before_it_and_takes_no_room():
    with Desk(limit=2) as desk:
        assert desk.result_table.marker() is None
        desk.commit()
        marker = desk.result_table.marker()
        later = desk.commit()
        assert not marker.wait(0)
        desk.echo()
        assert marker.wait(0) and marker.complete and not later.wait(0)
        desk.commit()
        del marker
        with pytest.raises(_core.ResultTableFull):
            desk.commit()


def test_commits_wait_while_the_result_table_is_held():
    with Desk() as desk:
        desk.result_table.hold(1)
        assert _core.wait((desk.result_table,), 0) is None
        committing = start_asleep(desk.commit, b"", None)
        desk.result_table.hold(0)
        assert committing.result(DEADLINE).number == 0


def test_closing_keeps_what_has_arrived_and_wakes_the_rest():
    with Desk(capacity=2) as desk:
        done, undone = desk.commit(b"done"), desk.commit()
        desk.echo()
        desk.commit()
        waiting, committing = start_asleep(undone.wait, None), start_asleep(desk.commit, b"", None)
        desk.result_table.close()
        assert waiting.result(DEADLINE) and not undone.complete
        assert type(committing.exception(DEADLINE)) is _core.RingClosed
    assert done.wait(0) and done.replies == [b"done"]


def wait_on_a_shut_ring():
    with Desk() as desk:
        answered, unanswered = desk.commit(), desk.commit()
        desk.echo()
        desk.replies[0].arenas[0].shut(0, _core.CLOSED)
        print(_core.arm((unanswered,)), unanswered.complete, answered.complete)


def test_an_entry_whose_reply_can_never_come_is_ready():
    assert isolated(wait_on_a_shut_ring) == "True False True"


def receive_behind_the_result_tables_back():
    with Desk() as desk:
        robbed, second = desk.commit(b"1"), desk.commit(b"2")
        desk.echo()
        desk.readers[0].receive()
        desk.result_table.drain()
        del robbed
        desk.echo()
        second.wait(0)
        print(second.replies)


def test_a_reply_taken_by_another_caller_costs_only_its_own_entry():
    assert isolated(receive_behind_the_result_tables_back) == "[b'2']"


def test_a_result_table_refuses_ends_that_it_could_not_serve():
    with Desk() as desk, Desk() as other:
        for writers, readers in [(desk.writers * 2, desk.readers), (desk.writers, other.readers)]:
            with pytest.raises(ValueError, match="distinct, and share one Notifier"):
                _core.ResultTable(writers, readers, 0)
        with pytest.raises(TypeError):
            _core.ResultTable(desk.writers, (), 0)


def test_entries_leak_no_references():
    with Desk() as desk:
        message, failure, outcome = b"ping", object(), object()
        watched = desk.result_table, message, failure, outcome
        before = list(map(sys.getrefcount, watched))
        for _ in range(20):
            entry = desk.commit(message)
            desk.result_table.fail(entry.number, failure)
            desk.echo()
            desk.result_table.marker().wait(0)
            entry.set_result(outcome)
        del entry
        after = list(map(sys.getrefcount, watched))
        assert after == before
