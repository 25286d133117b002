"""GPU tensors that go through host memory: how often the host waits, and what is pinned."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tensorwire.channels import Channel, WeightChannel, testing
from tensorwire.channels.accelerator import pinned
from tensorwire.channels.codec import Bundle, Encoder, decode
from tensorwire.channels.codec.delivery import Delivery
from tensorwire.dag import InputNode
from tensorwire.dag.runtime.worker.thread_state import ThreadFollower, ThreadState
from tests.gpu.rig import DEVICE, IS_REAL, resume, stall
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

BLOCK = 4096
simulated = pytest.mark.skipif(IS_REAL, reason="only the simulator counts copies")


@contextmanager
def counted():
    """Gives `waits`, which afterwards is how often the host has waited for the device."""
    seen = SimpleNamespace()
    if not IS_REAL:
        before = testing.current_simulation().counts
        yield seen
        seen.waits = (testing.current_simulation().counts - before).host_synchronizations
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    seen.waits = sum("called a synchronizing" in str(one.message) for one in caught)


@contextmanager
def busy():
    """Work that is enqueued inside begins only later."""
    stall(2)
    try:
        yield
    finally:
        resume()


@contextmanager
def small_pool(blocks):
    # For torch's caches, as CUDA may wait for the device when it has to allocate.
    _ = [(block_of(0), block_of(0, "cpu").pin_memory()) for _ in range(blocks)]
    del _
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pinned, "_blocks", [])
        patch.setattr(pinned, "BLOCK_BYTES", BLOCK)
        patch.setattr(pinned, "LIMIT_BYTES", blocks * BLOCK)
        yield
        torch.cuda.synchronize()


def encode(value, device="default"):
    return Encoder(1, "test", Delivery(device)).encode(value)


def received(message):
    return decode([bytearray(frame) for frame in message])


def block_of(number, device="cuda"):
    return torch.full((BLOCK,), number, dtype=torch.uint8, device=device)


def assorted(device):
    square = torch.arange(24.0).reshape(4, 6).to(device)
    forms = [square, square.T, square[1:, ::2], square[2, 3], square[:0], square[1].expand(3, 6)]
    forms += [(square * 1j).conj(), square > 7, square.bfloat16(), square.to(torch.int8)[1:, 1]]
    return [*forms, torch.nn.Parameter(square + 1), *(square + n for n in range(30))]


def round_trip(_actor, device):
    value = assorted("cuda")
    with counted() as out:
        message = encode(value, device)
    with counted() as back:
        got = received(message)
    return out.waits, back.waits, {t.device.type for t in got}, [t.detach().cpu() for t in got]


@pytest.mark.parametrize(("device", "arrives_on"), [("default", DEVICE), ("cpu", "cpu")])
def test_a_message_costs_one_wait_to_write_and_none_to_read(actors, device, arrives_on):
    out, back, devices, got = actors[0].run(round_trip, device)
    assert (out, back, devices) == (1, 0, {arrives_on})
    torch.testing.assert_close(got, [t.detach() for t in assorted("cpu")], rtol=0, atol=0)
    assert got[1].stride() == (1, 6)


def twenty(number):
    return {n: torch.full((50,), number + n, device="cuda") for n in range(20)}


def total(tensors):
    return sum(tensors.values())


@simulated
def test_an_edge_copies_each_tensor_once_and_pins_memory_once(actors):
    writer, _, reader = actors
    with InputNode() as number:
        output = reader.bind("apply", total, writer.bind("apply", twenty, number))
    with compile_plain(output) as graph:
        graph.execute(0).get(MAX_WAIT)
        before = [actor.call("counts") for actor in (writer, reader)]
        got = [graph.execute(n).get(MAX_WAIT)[0].item() for n in range(3)]
        wrote, read = writer.call("counts") - before[0], reader.call("counts") - before[1]
    assert got == [190, 210, 230]
    assert (wrote.copies_to_host, read.copies_to_device, read.copies_to_host) == (60, 60, 3)
    for used in (wrote, read):  # the reader's waits are for its results
        assert used.host_synchronizations == 3
        assert not (used.pageable_copies or used.blocking_copies or used.pinned_allocations)


def write(_actor, channel):
    value = twenty(1)
    with counted() as seen:
        channel.write(value)
    value[0].zero_()
    return seen.waits


def read(_actor, channel):
    with counted() as seen:
        value = channel.read(MAX_WAIT)
    return seen.waits, total(value)[0].item()


def test_a_channel_waits_once_to_write_and_never_to_read(actors):
    with Channel() as channel:
        assert actors[0].run(write, channel) == 1
        assert actors[2].run(read, channel) == (0, 210)


def read_ahead_of_the_device(_actor):
    messages = [encode(block_of(n, "cpu"), "gpu") for n in range(7)]
    with small_pool(3):
        with busy(), counted() as ahead:
            got = [received(message) for message in messages[:3]]
        sizes = [block.size for block in pinned._blocks]
        torch.cuda.synchronize()
        with counted() as later:
            got += [received(message) for message in messages[3:6]]
    return ahead.waits + later.waits, sizes, [t.cpu().unique().tolist() for t in got]


def test_a_block_is_reused_when_its_copy_has_finished_and_no_sooner(actors):
    assert actors[0].run(read_ahead_of_the_device) == (0, [BLOCK] * 3, [[n] for n in range(6)])


def exceed_the_limit(_actor):
    with small_pool(2):
        held = [encode(block_of(n)) for n in range(4)] + [encode(block_of(4).repeat(3))]
        got = [received(message) for message in held]
        with WeightChannel(1, address="127.0.0.1") as channel:
            channel.publish({"w": block_of(5)})
            channel.load({"w": (loaded := block_of(0))})
        size = sum(block.size for block in pinned._blocks)
    return size, [t.cpu().unique().tolist() for t in (*got, loaded)]


def test_unsent_messages_keep_their_memory_and_the_limit_holds(actors):
    assert actors[0].run(exceed_the_limit) == (2 * BLOCK, [[n] for n in range(6)])


def fail_with_a_copy_queued(_actor):
    first, second = block_of(1), encode(block_of(2, "cpu"), "gpu")
    with small_pool(2), busy():
        try:
            encode([first, (n for n in ())])
        except TypeError:
            got = received(second)
    return got.cpu().unique().tolist()


def test_a_value_that_fails_to_pickle_leaves_its_block_to_its_copy(actors):
    assert actors[0].run(fail_with_a_copy_queued) == [2]


def first_use_in_inference_mode(_actor):
    with small_pool(1):
        with torch.inference_mode():
            first = received(encode(torch.ones(2, device="cuda")))
        return (first + received(encode(torch.ones(2, device="cuda")))).tolist()


def test_memory_that_was_pinned_in_inference_mode_serves_outside_it(actors):
    assert actors[0].run(first_use_in_inference_mode) == [2, 2]


def open_for_another_stream(_actor):
    bundle = Bundle.of(twenty(0))
    with counted() as seen:
        value = bundle.open()
    with torch.cuda.stream(torch.cuda.Stream()):
        return seen.waits, total(value)[0].item()


def test_a_constant_is_ready_for_any_stream(actors):
    assert actors[0].run(open_for_another_stream) == (1, 190)


def follow_after_an_arrival(_actor):
    """The actor first uses CUDA, on a stream of its own, while its step thread reads a value."""
    message = encode(twenty(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        state = ThreadState()

    def step():
        value = received(message)
        with ThreadFollower() as follower:
            follower.follow(state)
            return total(value)[0].item()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(step).result()


def test_an_argument_is_ready_on_the_stream_that_its_step_changes_to(actors):
    assert actors[0].run(follow_after_an_arrival) == 210
