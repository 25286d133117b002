"""Graphs that stop, or lose an actor, while their GPUs still have work queued."""

from concurrent import futures

import pytest
import torch

from tensorwire.channels import ChannelError
from tensorwire.channels.communicators.nccl import handle
from tensorwire.channels.platform import current_host
from tensorwire.dag import InputNode, MultiOutputNode, allreduce
from tests.gpu.rig import IS_REAL, GpuActor, nccl_among, resume, stall
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain

#: More than NCCL can buffer, so that a send waits for its reader.
LENGTH = 1 << 26 if IS_REAL else 4
#: Several times as long as an abort waits in these tests.
MOMENT = 0.3


def repeat(*case):
    return pytest.param(*case, marks=pytest.mark.long)


class Learner(GpuActor):
    def __init__(self, gpu):
        super().__init__(gpu)
        handle.DRAIN_SECONDS, handle.LINGER_SECONDS = 0.05, 0.05
        self.weights = torch.zeros(LENGTH, device="cuda")

    def make(self, number):
        return torch.full_like(self.weights, number)

    def step(self, gradient):
        self.weights += gradient

    def take_learned(self):
        learned = self.extremes(self.weights)[0]
        self.weights.zero_()
        torch.cuda.synchronize()
        return learned

    def stall(self, seconds):
        stall(seconds)

    def resume(self):
        resume()

    def is_busy(self):
        return not any(torch.cuda.current_stream().query() for _ in range(10))


@pytest.fixture(scope="module")
def actor_class():
    return Learner


@pytest.fixture(autouse=True)
def _idle_afterwards(actors):
    yield
    for method in ("resume", "take_learned"):
        for actor in actors:
            actor.call(method)


def sending(*chain, **options):
    """From the first actor, through the others, to the last. The last edge is NCCL's."""
    with InputNode() as number:
        value = chain[0].bind("make", number)
        for actor in chain[1:-1]:
            value = actor.bind("echo", value.with_tensor_transport())
        output = chain[-1].bind("step", value.with_tensor_transport(nccl_among(chain[-2:])))
    return compile_plain(output, get_timeout=MAX_WAIT, **options)


def overlapping(*chain):
    return sending(*chain, overlap_gpu_communication=True)


def reducing(*members):
    with InputNode() as number:
        made = [member.bind("make", number) for member in members]
        sums = allreduce.bind(made, transport=nccl_among(members))
        steps = [member.bind("step", total) for member, total in zip(members, sums, strict=True)]
    return compile_plain(MultiOutputNode(steps), get_timeout=MAX_WAIT)


def run(graph, number):
    """The hosts have then finished, and perhaps not the GPUs."""
    refs = graph.execute(number)
    for ref in refs if isinstance(refs, list) else [refs]:
        ref.get()


def warm(graph, actors):
    """To load a kernel waits for the device, and an IPC edge's first message takes the host."""
    for _ in range(2):
        run(graph, 1)
    for actor in actors:
        actor.call("take_learned")


def tear_down_while_stalled(graph, stalled, waiting):
    stalled.call("stall", 5)
    run(graph, 3)
    assert waiting.call("is_busy")
    with futures.ThreadPoolExecutor(1) as thread:
        torn_down = thread.submit(graph.teardown)
        has_waited = not futures.wait([torn_down], MOMENT).done
        stalled.call("resume")
        torn_down.result(MAX_WAIT)
    return has_waited


@pytest.mark.parametrize(
    ("build", "total"), [(reducing, 6), repeat(sending, 3), repeat(overlapping, 3)]
)
def test_teardown_lets_queued_nccl_work_finish(actors, caplog, build, total):
    late, learner = ends = actors[0], actors[2]
    with build(*ends) as graph:
        warm(graph, ends)
        assert tear_down_while_stalled(graph, late, learner)
    assert learner.call("take_learned") == (total, total) and not caplog.records


def test_teardown_keeps_an_ipc_buffer_for_a_queued_copy(actors):
    writer, reader, _ = actors
    with InputNode() as number:
        output = reader.bind("step", writer.bind("make", number).with_tensor_transport())
    with compile_plain(output, get_timeout=MAX_WAIT) as graph:
        warm(graph, [reader])
        tear_down_while_stalled(graph, reader, reader)
    assert reader.call("take_learned") == (3, 3)
    eventually(lambda: not reader.call("mapped_buffers"))


@pytest.mark.parametrize(
    ("build", "order"),
    [
        pytest.param(sending, (0, 1, 2), id="the reader of an actor with an IPC edge"),
        pytest.param(sending, (1, 2), id="the reader", marks=pytest.mark.long),
        pytest.param(sending, (2, 1), id="the writer", marks=pytest.mark.long),
        pytest.param(reducing, (1, 2), id="a member", marks=pytest.mark.long),
    ],
)
def test_a_gpu_that_waits_for_a_peer_is_freed_by_its_death(actors, build, order):
    _, survivor, victim = actors
    members = [actors[index] for index in order]
    with build(*members) as graph:
        warm(graph, members)
        assert bool(survivor.call("mapped_buffers")) == (len(members) == 3)
        victim.call("stall", 30)
        run(graph, 3)
        assert survivor.call("is_busy")
        victim.restart()
        # Between hosts, which is how ranks share a GPU, NCCL may be the first to notice.
        death = type(current_host().death_error("", ""))  # Ray's, if another test has started it
        with pytest.raises((ChannelError, death), match=r"died|NCCL communicator .* has failed"):
            run(graph, 4)
    eventually(lambda: not (survivor.call("is_busy") or survivor.call("mapped_buffers")))
    for member in members:
        member.call("take_learned")
    with build(*members) as graph:
        run(graph, 5)
    total = 10 if build is reducing else 5
    assert members[-1].call("take_learned") == (total, total)
