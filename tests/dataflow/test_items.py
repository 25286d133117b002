"""An item is a value like any other."""

import threading

import numpy as np
import pytest

from tensorwire.channels import shared_empty
from tensorwire.dag import Loop
from tests.support.actors import MAX_WAIT
from tests.support.faults import MB, Unloadable
from tests.support.leaks import eventually
from tests.support.places import place_of

from .stages import compiled, read_until, take


def refilling(make, size, count):
    buffer = make(size, np.uint8)
    for number in range(count):
        buffer[...] = number
        yield buffer


def extremes(buffer):
    return int(buffer.min()), int(buffer.max())


@pytest.mark.parametrize("make", [np.empty, shared_empty])
def test_a_buffer_that_a_generator_reuses_is_sent_and_collected_as_a_snapshot(stages, make):
    def build(size):
        items = stages[0].generate.bind(refilling, make, size, 20)
        return [items, stages[1].apply.bind(extremes, items), items.collect()]

    expected = [(n, n) for n in range(20)]
    with compiled(build) as graph:
        for size in (8, MB):
            direct, seen, collected = (ref.get() for ref in graph.execute(size))
            assert list(map(extremes, direct)) == seen == list(map(extremes, collected)) == expected


def test_a_step_on_the_generators_actor_sees_each_filling_of_a_reused_buffer(stages):
    """It gets the object itself, so the generator must not run ahead of it."""
    actor = stages[0]

    def build(size):
        return actor.apply.bind(extremes, actor.generate.bind(refilling, np.empty, size, 200))

    with compiled(build) as graph:
        assert graph.execute(8).get() == [(n, n) for n in range(200)]


@pytest.mark.parametrize("make", [np.zeros, shared_empty])
def test_loop_state_that_is_changed_in_place_is_sent_as_a_snapshot(stages, make):
    def advance(buffer):
        if buffer is None:
            buffer = make(MB, np.uint8)
            buffer[...] = 0
        buffer += 1
        return buffer

    def build(_):
        with Loop(None, max_turns=10) as loop:
            buffer = stages[0].apply.bind(advance, *loop.state)
            loop.repeat(buffer, until=stages[1].apply.bind(lambda b: b[0] == 255, buffer))
        return [buffer, buffer.collect()]

    with compiled(build) as graph:
        for ref in graph.execute(None):
            assert list(map(extremes, ref.get())) == [(n, n) for n in range(1, 11)]


def test_a_shared_empty_item_is_handed_over_without_a_copy(stages):
    def fresh(count):
        for number in range(count):
            yield filled(number)

    def filled(number):
        buffer = shared_empty(MB, np.uint8)
        buffer[...] = number
        return buffer, place_of(buffer)

    def inspect(item):
        return extremes(item[0]), place_of(item[0]) == item[1]

    a, _, c = stages  # which share a host however many there are
    with compiled(lambda n: c.apply.bind(inspect, a.generate.bind(fresh, n))) as graph:
        assert graph.execute(40).get() == [((n, n), True) for n in range(40)]


def test_items_are_writable_private_and_valid_for_as_long_as_they_are_held(stages, new_feed):
    def spoil(buffer):
        buffer[...] = 255

    def build(feed):
        items = stages[0].play.bind(feed)
        return [items, stages[1].apply.bind(spoil, items)]

    with compiled(build, stream_buffer_bytes=2 * MB) as graph:
        items, spoiled = graph.execute(new_feed(size=MB))
        take(spoiled, 20)
        held = take(items, 40)
    held[0][:] = 0
    assert list(map(extremes, held)) == [(n, n) for n in range(40)]


def test_an_item_that_cannot_be_sent_or_loaded_fails_in_its_place(stages, new_feed):
    a, b, _ = stages
    for build in (a.play.bind, lambda feed: b.echo.bind(a.play.bind(feed))):
        with compiled(build) as graph:
            for bad, error in ((threading.Lock, TypeError), (Unloadable, ValueError)):
                feed = new_feed([0, 1, bad, *range(500)])
                assert read_until(error, ref := graph.execute(feed)) == [0, 1]
                graph.drain(MAX_WAIT)
                assert feed.is_closed and ref.done()


def test_an_exception_that_is_yielded_is_an_item(stages):
    a, b, _ = stages
    with compiled(lambda x: b.echo.bind(a.play.bind(x))) as graph:
        items = graph.execute([KeyError(), StopIteration(), 1])
        assert list(map(type, items)) == [KeyError, StopIteration, int]


def storing(count):
    import ray

    for number in range(count):
        yield [ray.put(number)]


def test_object_refs_in_items_outlive_the_stream_and_the_graph(ray, stages):
    def build(count):
        items = stages[0].generate.bind(storing, count)
        return [stages[1].echo.bind(items), items.collect()]

    with compiled(build) as graph:
        refs = graph.execute(5)
        graph.drain(MAX_WAIT)
    for ref in refs:
        assert [ray.get(item, timeout=MAX_WAIT) for item in ref.get()] == [[n] for n in range(5)]


def test_a_cancelled_stream_pins_none_of_the_objects_in_its_unread_items(
    ray, stages, journal, gate
):
    def stored(journal):
        for [ref] in storing(10):
            journal.note(ref.hex())
            yield [ref]

    def pinned_ids():
        import ray

        worker = ray._private.worker.global_worker.core_worker
        return {key.decode() for key in worker.get_all_reference_counts()}

    def build(_):
        items = a.generate.bind(stored, journal)
        return [items, b.apply.bind(lambda item: gate.pass_through(), items)]

    a, b, _ = stages
    with compiled(build) as graph:
        refs = graph.execute(None)
        gate.wait_until_reached()
        eventually(lambda: len(journal.lines()) == 10)
        assert ray.get(a.apply.remote(pinned_ids)) >= set(journal.lines())
        refs[0].cancel()
        gate.open()
        graph.drain(MAX_WAIT)
        eventually(lambda: ray.get(a.apply.remote(pinned_ids)).isdisjoint(journal.lines()))
