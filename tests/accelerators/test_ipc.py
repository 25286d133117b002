"""CUDA IPC edges between plain processes on a simulated GPU: what they wait for, what they cost,
and what they do when a peer dies or the GPU is full."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch

from tensorwire.channels.testing import simulate_gpu, violations
from tensorwire.channels.transport.device import cuda_ipc, manifest
from tensorwire.dag import InputNode
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor, compile_plain


class Stage:
    def __init__(self, gpu):
        self.gpu, self.made, self.kept = simulate_gpu(gpu), 0, []
        self.log = BufferingHandler(1000)
        logging.getLogger("tensorwire").addHandler(self.log)

    def make(self, value, count=1, size=4):
        self.made += 1
        return {n: torch.full((size,), value + n, device="cuda") for n in range(count)}

    def make_ahead(self, count):
        self.ready = self.make(0, count)

    def give(self, _):
        return self.ready

    def make_on_a_side_stream(self, value):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            made = self.make(value)
        torch.cuda.current_stream().wait_stream(side)
        return made

    def relay(self, tensors):
        return tensors

    def keep(self, tensors):
        self.kept.append(tensors)

    def take_kept(self):
        kept, self.kept = self.kept, []
        return [[tensor[0].item() for tensor in tensors.values()] for tensors in kept]

    def get(self, name):
        return getattr(self, name)

    def counts(self):
        return self.gpu.counts

    def calls(self, name):
        return sum(call.name == name for call in list(self.gpu.runtime.calls))

    def buffers(self):
        return len(self.gpu.runtime.allocations()) + len(self.gpu.runtime.mappings())

    def hold(self):
        torch.cuda.current_stream().hold()

    def release(self):
        torch.cuda.current_stream().release()

    def warnings(self):
        return [record.getMessage() for record in self.log.buffer]

    def has_let_go(self):
        return not (self.buffers() or self.gpu.runtime.events())

    def reset(self):
        self.made, self.kept = 0, []
        self.gpu.runtime.faults.__init__()
        self.gpu.runtime.calls.clear()
        self.log.flush()
        return violations(clear=True)


@pytest.fixture(scope="module")
def _pair():
    actors = PlainActor(Stage, 0), PlainActor(Stage, 0)
    yield actors
    for actor in actors:
        actor.end()


@pytest.fixture
def pair(_pair):
    yield _pair
    for actor in _pair:
        actor.call("release")
    for actor in _pair:
        eventually(lambda a=actor: a.call("has_let_go"))
    assert [actor.call("reset") for actor in _pair] == [[], []]


def edge(pair, method="make", *args, **options):
    with InputNode() as value:
        output = pair[1].bind("keep", pair[0].bind(method, value, *args).with_tensor_transport())
    return compile_plain(output, get_timeout=MAX_WAIT, **options)


def warm(graph, reader):
    """The first message goes through the host."""
    for _ in range(2):
        graph.execute(0).get()
    reader.call("take_kept")


@pytest.mark.parametrize("tensors", [1, 300])
def test_a_message_costs_each_side_one_event_and_no_synchronization(pair, tensors):
    pair[0].call("make_ahead", tensors)
    with edge(pair, "give") as graph:
        graph.execute(0).get()
        before = [actor.call("counts") for actor in pair]
        graph.execute(0).get()
        for actor, earlier in zip(pair, before, strict=True):
            used = vars(actor.call("counts") - earlier)
            assert {name: n for name, n in used.items() if n} == {"kernels": tensors, "events": 1}
        assert pair[1].call("take_kept")[-1] == list(range(tensors))


def test_a_message_through_the_host_costs_one_synchronization_in_all(pair):
    pair[0].call("make_ahead", 30)
    with edge(pair, "give") as graph:
        before = [actor.call("counts") for actor in pair]
        graph.execute(0).get()
        writer, reader = (a.call("counts") - then for a, then in zip(pair, before, strict=True))
    assert (writer.copies_to_host, writer.host_synchronizations) == (30, 1)
    assert (reader.copies_to_device, reader.host_synchronizations) == (30, 0)
    assert pair[1].call("take_kept") == [list(range(30))]


def test_the_writer_goes_on_while_its_copy_waits_and_the_readers_step_does_not(pair):
    writer, reader = pair
    with edge(pair) as graph:
        warm(graph, reader)
        writer.call("hold")
        refs = [graph.execute(value) for value in (1, 2)]
        eventually(lambda: writer.call("calls", "memcpyAsync") == 3)
        assert reader.call("calls", "memcpyAsync") == 1
        writer.call("release")
        assert [ref.get() for ref in refs] == [None, None]
        assert reader.call("take_kept") == [[1], [2]]


def test_a_writer_is_at_most_five_buffers_ahead_of_its_readers_stream(pair):
    writer, reader = pair
    with edge(pair) as graph:
        warm(graph, reader)
        reader.call("hold")
        graph.execute(0).get()
        refs = [graph.execute(value) for value in range(1, 10)]
        eventually(lambda: writer.call("calls", "memcpyAsync") == 1 + 5)
        assert (writer.call("get", "made"), reader.call("calls", "memcpyAsync")) == (2 + 5, 1 + 1)
        reader.call("release")
        assert [ref.get() for ref in refs] == [None] * 9
        assert reader.call("take_kept") == [[value] for value in range(10)]
        assert writer.call("buffers") == 5


def spoil_messages(stage, count):
    """The ring refuses each, after its tensors have been copied."""
    assemble, left = manifest.assemble, [count]

    def spoiled(*parts):
        left[0] -= 1
        if not left[0]:
            manifest.assemble = assemble
        return [object(), *assemble(*parts)]

    manifest.assemble = spoiled


def test_a_message_that_is_not_sent_keeps_no_buffer(pair):
    writer, reader = pair
    with edge(pair) as graph:
        warm(graph, reader)
        writer.run(spoil_messages, 12)
        for value in range(12):
            with pytest.raises(TypeError):
                graph.execute(value).get()
        assert writer.call("buffers") <= 2
        graph.execute(7).get()
        assert reader.call("take_kept") == [[7]]


def test_a_tensor_from_another_stream_is_not_reused_before_it_is_copied(pair):
    with edge(pair, "make_on_a_side_stream") as graph:
        for value in range(4):
            graph.execute(value).get()
        assert pair[1].call("take_kept") == [[0], [1], [2], [3]]


def test_a_writer_that_dies_before_its_copy_leaves_the_reader_usable(pair):
    writer, reader = pair
    with edge(pair) as graph:
        warm(graph, reader)
        writer.call("hold")
        ref, _later = graph.execute(1), graph.execute(2)
        eventually(lambda: writer.call("get", "made") == 4)
        writer.restart()
        with pytest.raises(Exception, match=r"its actor Stage .* died"):
            ref.get()
    with edge(pair) as graph:
        for value in (3, 4):
            graph.execute(value).get()
    assert reader.call("take_kept") == [[3], [4]]


def never_finish_transfers(stage):
    stage.gpu.nccl.faults.hold_streams = True


def note_aborts_at_each_close(stage):
    driver, nccl, stage.aborts = stage.gpu.runtime.simulated_driver, stage.gpu.nccl, []
    close = driver.ipcCloseMemHandle

    def noting(pointer):
        driver.ipcCloseMemHandle = close
        stage.aborts.append(sum(call.name == "abort" for call in list(nccl.calls)))
        close(pointer)

    nccl.calls.clear()
    driver.ipcCloseMemHandle = noting


def forget_nccl_faults(stage):
    stage.gpu.nccl.faults.release()


def test_a_reader_whose_nccl_peer_dies_aborts_and_then_closes_without_the_gil(pair):
    writer, survivor = pair
    victim = PlainActor(Stage, 1)
    try:
        with InputNode() as value:
            relayed = survivor.bind("relay", writer.bind("make", value).with_tensor_transport())
            output = victim.bind("keep", relayed.with_tensor_transport())
        with compile_plain(output, get_timeout=MAX_WAIT) as graph:
            survivor.run(note_aborts_at_each_close)  # before it opens a buffer
            warm(graph, victim)
            survivor.run(never_finish_transfers)
            graph.execute(1).get()
            victim.restart()
            eventually(lambda: survivor.call("has_let_go"))
        assert set(survivor.call("get", "aborts")) == {1}
    finally:
        survivor.run(forget_nccl_faults)
        victim.end()


def note_tries_to_free(stage):
    def try_lock(name):
        stage.tries += 1
        if lock := original(name):
            cuda_ipc.try_lock = original
        return lock

    stage.tries, original, cuda_ipc.try_lock = 0, cuda_ipc.try_lock, try_lock


@pytest.mark.parametrize("ending", ["closes", "dies"])
def test_a_buffer_outlives_its_graph_until_its_reader_closes_it_or_dies(pair, ending):
    writer, reader = pair
    with edge(pair, teardown_timeout=0) as graph:
        warm(graph, reader)
        writer.run(note_tries_to_free)
        reader.call("hold")
    eventually(lambda: writer.call("get", "tries") >= 3 or not writer.call("buffers"))
    assert writer.call("buffers") == reader.call("buffers") > 0
    reader.restart() if ending == "dies" else reader.call("release")
    eventually(lambda: writer.call("has_let_go"))


def fill_the_gpu(stage, is_cache):
    """With `is_cache`, it is torch's cache that fills it."""

    def empty_cache():
        stage.emptied += 1
        stage.gpu.runtime.faults.fail_malloc = not is_cache

    stage.gpu.runtime.faults.fail_malloc, stage.emptied = True, 0
    torch.sim.empty_cache = empty_cache


def make_room(stage):
    stage.gpu.runtime.faults.fail_malloc = False


def test_a_buffer_takes_the_room_that_torch_only_caches(pair):
    writer, reader = pair
    writer.run(fill_the_gpu, True)
    with edge(pair) as graph:
        warm(graph, reader)
    assert (reader.call("calls", "memcpyAsync"), writer.call("warnings")) == (1, [])


def wait_for_copies(_stage, seconds):
    before, cuda_ipc._COPY_SECONDS = cuda_ipc._COPY_SECONDS, seconds
    return before


def test_on_a_full_gpu_the_writer_does_not_wait_for_good_for_its_readers_stream(pair):
    writer, reader = pair
    with edge(pair) as graph:
        graph.execute(0).get()
        writer.run(fill_the_gpu, False)
        reader.call("hold")
        graph.execute(1).get()
        seconds = writer.run(wait_for_copies, 0.01)
        graph.execute(2).get()
        writer.run(wait_for_copies, seconds)
        reader.call("release")
        assert reader.call("take_kept") == [[0], [1], [2]]
        assert writer.call("calls", "memcpyAsync") == 1


def test_a_full_gpu_is_reported_and_ipc_comes_back_when_there_is_room(pair):
    writer, reader = pair
    writer.run(fill_the_gpu, False)
    with edge(pair) as graph:
        for value in range(3):
            graph.execute(value).get()
        (warning,) = writer.call("warnings")
        assert "no room for a CUDA IPC buffer of 2 MB" in warning and "host memory" in warning
        assert (writer.call("get", "emptied"), reader.call("calls", "memcpyAsync")) == (1, 0)
        writer.run(make_room)
        for value in (3, 4):
            graph.execute(value).get()
        assert reader.call("calls", "memcpyAsync") == 1
        assert reader.call("take_kept") == [[value] for value in range(5)]
