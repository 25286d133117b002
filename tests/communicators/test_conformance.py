"""Our communicators pass the suite, and broken ones fail the check that is about their fault."""

import multiprocessing
import os
import threading
from multiprocessing import active_children

import numpy
import pytest

from tensorwire.channels import ChannelError
from tensorwire.channels.communicators.cpu.communicator import CPUCommunicator
from tensorwire.channels.communicators.nccl.communicator import NcclCommunicator
from tensorwire.channels.platform.reduce_op import ReduceOp
from tensorwire.channels.testing import (
    check_communicator,
    conformance_checks,
    current_simulation,
    simulate_gpu,
    violations,
)
from tensorwire.channels.testing.conformance.runner import _select
from tests.support import children

pytest.importorskip("torch")

EVERYTHING = list(conformance_checks())
DEFAULT = [name for name in EVERYTHING if name != "peer_death"]


@pytest.fixture
def forked(monkeypatch):
    """The suite's processes come from the fork server, and need not import torch again."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: children.CONTEXT)


class Idle:
    def context(self):
        from tensorwire.channels.accelerator.context import registered_context

        return repr(registered_context())

    def violations(self):
        return violations(clear=True)


@pytest.fixture(scope="module")
def actors(local_cluster):
    handles = [local_cluster.remote(Idle).remote() for _ in range(2)]
    assert local_cluster.get([handle.context.remote() for handle in handles]) == ["None"] * 2
    yield handles
    for handle in handles:
        local_cluster.kill(handle)


def failures(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check_communicator(*arguments, **options)
    for name in caught.value.failures:
        assert f"\n  {name}: " in str(caught.value)
    return caught.value.failures


def test_the_suite_spawns_its_own_members():
    options = {"libraries": "numpy", "only": "send_recv"}
    assert check_communicator(CPUCommunicator, **options) == ["send_recv"]
    assert not active_children()


#: These run with two members, below and in tests/gpu. A third only repeats them.
REPEATS = ["send_dtypes", "send_rare_dtypes", "send_large", "send_layouts"]
REPEATS += ["collective_dtypes", "collective_large", "collective_layouts"]
MORE_REPEATS = [*REPEATS, "collective_rare_dtypes", "send_order", "snapshot"]


@pytest.mark.parametrize("skip", [MORE_REPEATS, pytest.param([], marks=pytest.mark.long)])
def test_cpu_communicator_passes_with_three_members(forked, skip):
    options = {"world_size": 3, "libraries": "numpy", "peer_death": True, "skip": skip}
    passed = check_communicator(CPUCommunicator, **options)
    assert passed == [name for name in EVERYTHING if name not in skip]
    assert not active_children()


def simulate_distant_gpu(rank):
    """NCCL notices a death only between hosts. Within one, its graph or named group does."""
    simulate_gpu(rank)
    current_simulation().nccl.faults.reports_deaths = True


@pytest.mark.parametrize("skip", [MORE_REPEATS, pytest.param(REPEATS, marks=pytest.mark.long)])
def test_nccl_communicator_passes_with_three_members(forked, skip):
    options = {"world_size": 3, "setup": simulate_distant_gpu, "peer_death": True, "skip": skip}
    passed = check_communicator(NcclCommunicator, "sim", **options)
    assert passed == [name for name in EVERYTHING if name not in skip]


@pytest.mark.long
def test_a_cpu_instance_passes_in_actors(actors):
    instance = CPUCommunicator(2, actors[::-1])
    assert check_communicator(instance, actors=actors) == DEFAULT


def test_nccl_communicator_passes_in_actors_and_leaves_them_as_they_were(actors, local_cluster):
    only = ["ranks", "send_recv", "allreduce", "communication_streams", "destroy_releases_recv"]
    options = {"actors": actors, "setup": simulate_gpu, "only": only}
    assert check_communicator(NcclCommunicator, "sim", **options) == only
    assert local_cluster.get([actor.context.remote() for actor in actors]) == ["None"] * 2
    assert local_cluster.get([actor.violations.remote() for actor in actors]) == [[], []]


class SwapsMinAndMax(CPUCommunicator):
    def allreduce(self, send_buf, recv_buf, op):
        swapped = {ReduceOp.MIN: ReduceOp.MAX, ReduceOp.MAX: ReduceOp.MIN}
        super().allreduce(send_buf, recv_buf, swapped.get(op, op))


class IgnoresStrides(CPUCommunicator):
    def send(self, value, peer_rank):
        is_transposed = value.flags.f_contiguous
        super().send(value.T.reshape(value.shape) if is_transposed else value, peer_rank)


class ReducesInItsInput(CPUCommunicator):
    def allreduce(self, send_buf, recv_buf, op):
        super().allreduce(send_buf, send_buf, op)
        recv_buf[...] = send_buf


class ClearsItsOutputFirst(CPUCommunicator):
    def allreduce(self, send_buf, recv_buf, op):
        recv_buf[...] = 0
        super().allreduce(send_buf, recv_buf, op)


class GathersBackwards(CPUCommunicator):
    def allgather(self, send_buf, recv_buf):
        super().allgather(send_buf, recv_buf)
        recv_buf[...] = numpy.concatenate(numpy.split(recv_buf, 2)[::-1])


class SumsBoolsAsBytes(CPUCommunicator):
    def allreduce(self, send_buf, recv_buf, op):
        if send_buf.dtype == bool:
            send_buf, recv_buf = send_buf.view("uint8"), recv_buf.view("uint8")
        super().allreduce(send_buf, recv_buf, op)


class ReusesItsBuffer(CPUCommunicator):
    def recv(self, shape, dtype, peer_rank, allocator=None):
        buffer = vars(self).setdefault(f"buffer {shape} {dtype}", numpy.empty(shape, dtype))
        return super().recv(shape, dtype, peer_rank, lambda *_: buffer)


class SendsLater(CPUCommunicator):
    def send(self, value, peer_rank):
        if len(value) == 16:
            threading.Timer(0.5, super().send, (value, peer_rank)).start()
        else:
            super().send(value, peer_rank)


class ForgetsItsRank(CPUCommunicator):
    def get_rank(self, actor):
        return 0


class RaisesTheWrongError(CPUCommunicator):
    def send(self, value, peer_rank):
        try:
            super().send(value, peer_rank)
        except ChannelError:
            raise OSError("closed") from None


class DestroysOnce(CPUCommunicator):
    def destroy(self):
        if vars(self).setdefault("first", token := object()) is not token:
            raise RuntimeError("already destroyed")
        super().destroy()


class HangsInBroadcast(CPUCommunicator):
    def broadcast(self, send_buf, recv_buf, root):
        self.recv((1,), "uint8", 1 - self.get_self_rank())


class DestroyDoesNotRelease(CPUCommunicator):
    """Until the second call, which is the suite's clean-up."""

    def destroy(self):
        if vars(self).setdefault("first", token := object()) is not token:
            super().destroy()


class IgnoresTheAllocator(CPUCommunicator):
    def recv(self, shape, dtype, peer_rank, allocator=None):
        return super().recv(shape, dtype, peer_rank)


@pytest.mark.parametrize(
    ("kind", "check", "complaint"),
    [
        (SwapsMinAndMax, "allreduce", "allreduce(ReduceOp.MAX)"),
        (IgnoresStrides, "send_layouts", "the transposed array is wrong"),
        (ReducesInItsInput, "inputs_unchanged", "the input of allreduce"),
        (ClearsItsOutputFirst, "in_place", "is wrong"),
        (GathersBackwards, "allgather", "is wrong"),
        (SumsBoolsAsBytes, "collective_rare_dtypes", "is 2, not 1"),
        (ReusesItsBuffer, "send_order", "message 0"),
        (SendsLater, "snapshot", "member"),
        (ForgetsItsRank, "ranks", "get_rank gives the members [0, 0]"),
        (RaisesTheWrongError, "send_after_destroy", "not a ChannelError"),
        (DestroysOnce, "destroy_repeats", "already destroyed"),
        (HangsInBroadcast, "broadcast", "hung"),
        (DestroyDoesNotRelease, "destroy_releases_recv", "hung"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_communicator_fails_its_check_and_no_other(actors, kind, check, complaint):
    only, timeout = ([check], 1) if complaint == "hung" else (["send_recv", check, "alltoall"], 60)
    found = failures(kind, actors=actors, libraries="numpy", only=only, timeout=timeout)
    assert list(found) == [check]
    assert complaint in found[check]


def test_the_allocator_may_be_ignored(actors):
    assert check_communicator(IgnoresTheAllocator, actors=actors, only="send_recv") == ["send_recv"]


class SendsOnTheDefaultStream(NcclCommunicator):
    def send(self, value, peer_rank):
        import torch

        with torch.sim.stream(torch.sim.default_stream()):
            super().send(value, peer_rank)


class ReturnsBeforeItsCopy(NcclCommunicator):
    def recv(self, *arguments):
        return super().recv(*arguments).clone()


@pytest.mark.parametrize("kind", [SendsOnTheDefaultStream, ReturnsBeforeItsCopy])
def test_a_missing_stream_wait_fails(actors, local_cluster, kind):
    only = ["send_recv", "send_on_current_stream"]
    found = failures(kind, "sim", actors=actors, setup=simulate_gpu, only=only)
    assert list(found) == ["send_on_current_stream"]
    assert "unordered read-after-write" in found["send_on_current_stream"]
    assert any(local_cluster.get([actor.violations.remote() for actor in actors]))


class Crashes(CPUCommunicator):
    """In one member only: of two that crash at once, either may be noticed first."""

    crashing_rank = 0

    def allgather(self, send_buf, recv_buf):
        if self.get_self_rank() == self.crashing_rank:
            os._exit(9)
        super().allgather(send_buf, recv_buf)


class CrashesInItsLastMember(Crashes):
    crashing_rank = 1


class CrashesAfterItsPeerComplains(CrashesInItsLastMember):
    """The suite's clean-up, which follows the complaint, is what ends it."""

    def allgather(self, send_buf, recv_buf):
        if self.get_self_rank() != self.crashing_rank:
            raise ChannelError("the peer has gone quiet")
        threading.Event().wait()

    def destroy(self):
        if self.get_self_rank() == self.crashing_rank:
            os._exit(9)
        super().destroy()


@pytest.mark.parametrize("kind", [Crashes, CrashesInItsLastMember, CrashesAfterItsPeerComplains])
@pytest.mark.parametrize("later", [["reduce"], []], ids=["with a later check", "as the last check"])
def test_a_crash_is_reported_under_its_check_with_what_was_not_run(forked, kind, later):
    with pytest.raises(AssertionError) as caught:
        check_communicator(kind, libraries="numpy", only=["allreduce", "allgather", *later])
    found = caught.value.failures
    assert list(found) == ["allgather"]
    assert found["allgather"].startswith(f"member {kind.crashing_rank} died with exit code 9")
    assert str(caught.value).endswith("\nNot run: reduce") == bool(later)
    assert not active_children()


class CrashesInDestroy(CPUCommunicator):
    def destroy(self):
        if self.get_self_rank() == 1:
            os._exit(9)
        super().destroy()


def test_a_crash_after_the_last_check_is_a_failure(forked):
    found = failures(CrashesInDestroy, libraries="numpy", only="ranks")
    assert found == {"clean-up": "member 1 died with exit code 9"}


def test_a_constructor_that_fails_is_reported(actors):
    class NeedsMore(CPUCommunicator):
        def __init__(self, only_one):
            pass

    assert "TypeError" in failures(NeedsMore, actors=actors, libraries="numpy")["construction"]


def test_skipping_one_half_keeps_what_the_other_needs():
    kept = _select(None, "collectives", False)
    assert {"ranks", "destroy_repeats", "send_recv"} <= set(kept)
    assert not {"allreduce", "collective_after_destroy", "peer_death"} & set(kept)


@pytest.mark.parametrize(
    ("kind", "match", "options"),
    [
        (ValueError, "no check or group is called", {"skip": ["alreduce"]}),
        (ValueError, "leave no check", {"only": "allreduce", "skip": "collectives"}),
        (ValueError, "two or more", {"world_size": 1}),
        (ValueError, "libraries must be", {"libraries": ["jax"]}),
        (ValueError, "cannot run in your actors", {"actors": ["a", "b"], "peer_death": True}),
        (TypeError, "top level", {"setup": lambda rank: None}),
    ],
)
def test_bad_arguments_are_named(kind, match, options):
    with pytest.raises(kind, match=match):
        check_communicator(CPUCommunicator, **options)
