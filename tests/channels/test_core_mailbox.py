"""The C core's Mailbox, driven directly."""

import ctypes
import os
import random
import select
import sys
import weakref

import pytest

from tensorwire.channels._native import _core
from tests.native.mailboxes import (
    CANCEL,
    CREDIT,
    DONE,
    END,
    INPUT,
    OUTPUT,
    VALUE,
    Pair,
    When,
    envelope,
    take,
)
from tests.native.rig import BLOCK, DEADLINE, MB, start_asleep


def read_to_the_end(pair, activation):
    items = []
    while activation.ending(0) is None:
        pair.settle()
        more = take(activation)
        assert more or activation.ending(0), "it is stuck"
        items += more
    return items


@pytest.mark.parametrize("seed", range(8))
def test_executions_that_overlap_or_are_cancelled_get_their_own_items(seed):
    rng = random.Random(seed)
    limits = rng.choice([1, 2, 5]), rng.choice([1, BLOCK, MB]), rng.choice([1, 4])
    with Pair(*limits) as pair:
        runs = []
        for _ in range(300):
            move, run = rng.random(), rng.choice(runs[-8:]) if runs else None
            if move < 0.1 or run is None:
                sizes = rng.choices([0, 400, 3000, BLOCK], k=rng.randrange(12))
                items = [[rng.random(), bytes(size)] for size in sizes]
                runs.append((pair.submit(items), items, []))
            elif move < 0.13:
                run[0].cancel()
            elif move < 0.16:
                run[0].keep_all()
            elif move < 0.5:
                run[2].extend(take(run[0], rng.randrange(4)))
            else:
                rng.choice([pair.step, pair.driver.exchange])()
        for activation, items, read in runs:
            if activation.is_cancelled:
                read += take(activation)
                assert read == items[: len(read)]
            else:
                assert read + read_to_the_end(pair, activation) == items
        pair.settle()
        assert (pair.driver.live(), pair.actor.live()) == ([], [])
        assert pair.driver.completed == pair.actor.completed == len(runs)


@pytest.mark.parametrize(("size", "held"), [(0, 4), (MB // 2, 2), (2 * MB, 1)])
def test_m2_an_unread_stream_stops_at_a_limit_and_holds_up_no_other(size, held):
    with Pair(max_items=4, max_bytes=MB) as pair:
        pair.driver.max_running = 1
        unread = pair.submit([bytes(size)] * 6)
        assert not pair.driver.has_room(False)
        pair.settle()
        assert read_to_the_end(pair, pair.submit([*range(20)])) == [*range(20)]
        assert len(take(unread)) == held


def test_the_items_that_are_kept_for_a_waiter_stay_in_order():
    with Pair() as pair:
        activation, read = pair.submit([*range(99)]), []
        while len(read) < 30:
            pair.settle()
            read += take(activation, 3)
        while activation.missing:
            activation.keep_all()
            pair.settle()
        assert read + take(activation) == [*range(99)]


def test_an_execution_whose_result_is_complete_does_not_count_as_running():
    with Pair(is_awaited=False) as pair:
        pair.driver.max_running, rooms = 1, []
        for execution in range(2):
            pair.submit([])
            rooms.append(pair.driver.has_room(False))
            for kind in (END, DONE):
                pair.up.writer.send(envelope(kind, execution, OUTPUT))
                pair.driver.exchange()
                rooms.append(pair.driver.has_room(False))
        assert rooms == [False, True, True] * 2


def test_m4_what_comes_for_an_execution_that_is_over_is_dropped():
    with Pair() as pair:
        for late in (envelope(CANCEL, 2), envelope(VALUE, 2, INPUT), envelope(CREDIT, 2, OUTPUT)):
            pair.down.writer.send(late)
            pair.settle()
        assert (pair.actor.live(), pair.actor.completed) == ([], 1)
        assert read_to_the_end(pair, pair.submit([7])) == [7]


def test_an_activation_is_freed_with_its_items():
    class Owner:
        pass

    with Pair() as pair:
        unused = sys.getrefcount(pair.driver), sys.getrefcount(pair.actor)
        activation, owner = pair.submit([bytes(BLOCK)] * 9), Owner()
        activation.owner, owner.activation, owner = owner, activation, weakref.ref(owner)
        pair.settle()
        activation.cancel()
        del activation
        pair.settle()
        assert owner() is None
        assert (sys.getrefcount(pair.driver), sys.getrefcount(pair.actor)) == unused


def test_closing_wakes_a_waiter_and_keeps_the_items_that_have_come():
    with Pair() as pair:
        activation = pair.submit([*range(9)])
        pair.settle()
        waiting = start_asleep(_core.wait, (When(pair.driver, bool),))
        pair.driver.close()
        assert waiting.result(DEADLINE) == 0
    activation.keep_all()
    activation.cancel()
    assert (take(activation), activation.ending(0)) == ([0, 1, 2, 3], None)
    with pytest.raises(_core.RingClosed):
        pair.submit([])


def test_the_first_failure_wins_and_none_comes_after_success():
    with Pair() as pair:
        failed, succeeded = pair.submit([1]), pair.submit([1])
        assert failed.fail("first") and failed.fail("second")
        pair.settle()
        assert not succeeded.fail("late")
        assert (failed.failure, succeeded.failure) == ("first", None)


def test_a_wait_ends_if_it_leaves_envelopes_for_a_link_that_it_cannot_watch():
    with Pair(link=lambda writer: lambda piece: False) as pair:
        pair.down.writer.send(envelope(CANCEL))
        assert _core.wait((pair.actor,), 0) == 0
        assert pair.actor.unsent() == [0]
        assert _core.wait((pair.actor,), 0) is None


def test_the_alarm_rings_for_each_ring_that_fills():
    with Pair(capacity=1) as pair:
        alarm = pair.alarm.subscribe()

        def has_rung():
            is_readable = bool(select.select([alarm], [], [], 0)[0])
            alarm.clear()
            return is_readable

        rings = []
        for items in ([], [], [], [bytes(BLOCK)], [bytes(BLOCK)], [bytes(BLOCK)]):
            pair.submit(items)
            rings.append(has_rung())
        alarm.close()
        assert rings == [False, True, False, False, True, False]


@pytest.mark.parametrize(
    ("to_actor", "absurd"),
    [(False, envelope(VALUE, 0, OUTPUT, 2**24)), (True, envelope(CANCEL, 2**24 + 9))],
    ids=["item", "execution"],
)
def test_an_absurd_number_is_refused_before_memory_is_spent_on_it(to_actor, absurd):
    with Pair() as pair:
        pair.submit([])
        (pair.down if to_actor else pair.up).writer.send(absurd)
        with pytest.raises(ValueError, match="malformed"):
            (pair.actor if to_actor else pair.driver).exchange()


def test_a_ref_that_a_forked_child_drops_before_its_hooks_run_cancels_nothing():
    with Pair() as pair:
        activation = pair.submit([*range(9)])
        pair.step()
        if not (child := ctypes.PyDLL(None).fork()):
            try:
                activation.cancel()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert not pair.down.reader.has_message
        assert read_to_the_end(pair, activation) == [*range(9)]
