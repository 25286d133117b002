"""Buffers that are sent without a copy."""

import os

import numpy as np
import pytest
import torch

from tensorwire.channels import shared_empty
from tensorwire.dag import InputNode, MultiOutputNode
from tests.dag.helpers import plain_chain
from tests.support import leaks
from tests.support.actors import MAX_WAIT, Worker, chain
from tests.support.faults import MB
from tests.support.leaks import eventually
from tests.support.places import place_of
from tests.support.plain_cluster import compile_plain


class Maker(Worker):
    def make(self, value, dtype=np.uint8, shape=(4, MB)):
        buffer = shared_empty(shape, dtype)
        buffer[...] = value
        return buffer

    def make_and_keep(self, value):
        self.log.append(self.make(value))
        return self.log[-1]

    def make_and_place(self, value, dtype=np.uint8):
        buffer = self.make(value, dtype)
        return buffer, place_of(buffer)

    def refill(self, value, dtype):
        if not self.log:
            self.log.append(shared_empty(MB, dtype)[:])  # a view keeps it too
        self.log[0][...] = value
        return self.log[0][:]

    def overwrite(self, value):
        for buffer in self.log:
            buffer[...] = value

    def forget(self):
        self.log.clear()

    def spoil(self, buffer):
        buffer[...] = 255

    def extremes(self, buffer, *_):
        return int(buffer.min()), int(buffer.max())

    def with_parts(self, buffer):
        return buffer, buffer[:3], buffer[1:]

    def resend(self, _):
        return self.log[0]

    def fork_and_write(self, value):
        buffer = self.make(value)
        if not (child := os.fork()):
            buffer[...] = 255
            os._exit(0)
        os.waitpid(child, 0)
        return buffer


def is_all(buffer, value):
    return bool((buffer == value).all())


@pytest.mark.parametrize("dtype", ["int16", float, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), [np.int64(300), 400], MB])
def test_in_a_step_or_not_it_has_the_shape_and_dtype(workers, shape, dtype):
    def make(_):
        buffer = shared_empty(shape, dtype)
        buffer[...] = 3
        return {"nested": buffer}

    is_torch = isinstance(dtype, torch.dtype)
    expected = (
        torch.full(np.empty(shape).shape, 3, dtype=dtype) if is_torch else np.full(shape, 3, dtype)
    )
    with InputNode() as x, workers[0].apply.bind(make, x).compile() as graph:
        for found in (make(0)["nested"], graph.execute(0).get(MAX_WAIT)["nested"]):
            assert (type(found), found.shape, found.dtype) == (
                type(expected),
                expected.shape,
                expected.dtype,
            )
            assert is_all(found, 3)


def test_torch_computes_into_it_in_place(workers):
    def add(n):
        buffer = shared_empty((512, 512), torch.float32)
        address = buffer.data_ptr()
        return torch.add(torch.ones(512, 512), n, out=buffer), buffer.data_ptr() == address

    with InputNode() as x, workers[0].apply.bind(add, x).compile() as graph:
        result, stayed = graph.execute(2).get(MAX_WAIT)
    assert stayed and is_all(result, 3)


@pytest.mark.parametrize("dtype", [np.uint8, torch.uint8])
def test_the_reader_gets_the_very_memory(plain, dtype):
    maker = plain(Maker)
    with InputNode() as n:
        passed_on = maker.bind("echo", maker.bind("make_and_place", n, dtype))
    with compile_plain(passed_on) as graph:
        received, place = graph.execute(1).get(MAX_WAIT)
        assert is_all(received, 1) and place_of(received) == place


def test_so_does_the_reader_of_an_async_actor(spawn):
    class AsyncMaker:
        async def make(self, value):
            return Maker().make_and_place(value)

    with chain(spawn(AsyncMaker).make) as graph:
        received, place = graph.execute(1).get(MAX_WAIT)
        assert is_all(received, 1) and place_of(received) == place


@pytest.mark.parametrize("dtype", [np.uint8, torch.uint8])
def test_a_buffer_that_its_actor_keeps_is_copied(plain, dtype):
    maker = plain(Maker)
    with InputNode() as n, compile_plain(maker.bind("refill", n, dtype)) as graph:
        first = graph.execute(1).get(MAX_WAIT)
        first[0] = 9
        assert is_all(maker.call("history")[0], 1)
        second = graph.execute(2).get(MAX_WAIT)
        maker.call("overwrite", 3)
        assert is_all(first[1:], 1) and is_all(second, 2)


def test_a_later_write_reaches_no_other_value(plain):
    maker = plain(Maker)
    with InputNode() as n:
        kept, other = (
            maker.bind("make_and_keep", n),
            maker.bind("apply", np.full, 4 * MB, n, np.uint8),
        )
    with compile_plain(MultiOutputNode([kept, other])) as graph:
        others = [graph.execute(n)[1].get(MAX_WAIT) for n in range(6)]  # `kept` is dropped here
        maker.call("overwrite", 99)
        assert [is_all(other, n) for n, other in enumerate(others)] == [True] * 6


def test_blocks_are_reused_and_held_values_stay(plain):
    with plain_chain((plain(Maker), "make")) as graph:
        held = [graph.execute(n).get(MAX_WAIT) for n in range(3)]
        assert all(is_all(graph.execute(n).get(MAX_WAIT), n) for n in range(3, 60))
        assert leaks.shared_bytes() < 10 * 4 * MB
    assert [is_all(buffer, n) for n, buffer in enumerate(held)] == [True] * 3


def test_a_value_that_its_actor_still_needs_is_copied(plain):
    maker, spoiler = plain(Maker), plain(Maker)
    with InputNode() as n:
        made = maker.bind("make", n)
        output = maker.bind("extremes", made, spoiler.bind("spoil", made))
    with compile_plain(output) as graph:
        assert graph.execute(7).get(MAX_WAIT) == (7, 7)


def test_so_is_one_that_another_value_may_be_a_view_of(plain):
    maker, spoiler = plain(Maker), plain(Maker)
    with InputNode() as n:
        made = maker.bind("make", n)
        output = maker.bind("extremes", made, spoiler.bind("spoil", maker.bind("echo", made)))
    with compile_plain(output) as graph:
        assert graph.execute(7).get(MAX_WAIT) == (7, 7)


def test_several_readers_do_not_see_each_others_writes(plain):
    maker, spoiler, looker = plain(Maker), plain(Maker), plain(Maker)
    with InputNode() as n:
        made = maker.bind("make", n)
        output = looker.bind("extremes", made, spoiler.bind("spoil", made))
    with compile_plain(output) as graph:
        assert list(graph.map(range(10))) == [(n, n) for n in range(10)]


def test_a_second_send_and_a_part_are_copies(plain):
    maker = plain(Maker)
    with (
        plain_chain((maker, "make_and_keep")) as making,
        plain_chain((maker, "resend")) as resending,
    ):
        making.execute(1).get(MAX_WAIT)
        again = resending.execute(0).get(MAX_WAIT)
        maker.call("overwrite", 2)
        assert is_all(again, 1)
    with InputNode() as n:
        parts = maker.bind("with_parts", maker.bind("make", n))
    with compile_plain(parts) as graph:
        whole, head, tail = graph.execute(5).get(MAX_WAIT)
    whole[...] = 0
    assert is_all(head, 5) and is_all(tail, 5)


def test_it_outlives_its_graph_and_is_then_freed(plain):
    maker = plain(Maker)
    with plain_chain((maker, "make_and_keep")) as graph:
        for n in range(3):
            graph.execute(n).get(MAX_WAIT)
    assert [is_all(kept, n) for n, kept in enumerate(maker.call("history"))] == [True] * 3
    maker.call("forget")
    eventually(lambda: leaks.shared_bytes() == 0)


def test_one_that_is_never_sent_is_reused(plain):
    maker = plain(Maker)
    with InputNode() as n, compile_plain(maker.bind("extremes", maker.bind("make", n))) as graph:
        assert list(graph.map(range(40))) == [(n, n) for n in range(40)]
        assert leaks.shared_bytes() < 3 * 4 * MB


def test_a_forked_child_cannot_write_to_it(plain):
    with plain_chain((plain(Maker), "fork_and_write")) as graph:
        assert [is_all(graph.execute(n).get(MAX_WAIT), n) for n in range(3)] == [True] * 3


def test_bad_arguments(workers):
    with pytest.raises(ValueError, match="negative"):
        shared_empty((2, -1))
    with pytest.raises(TypeError, match="shape must be"):
        shared_empty(2.5)
    assert shared_empty(MB, object).dtype == object
    with InputNode() as n, workers[0].apply.bind(shared_empty, n).compile() as graph:
        with pytest.raises(MemoryError):
            graph.execute(1 << 45).get(MAX_WAIT)
        assert graph.execute(MB).get(MAX_WAIT).shape == (MB,)
