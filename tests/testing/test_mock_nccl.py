"""The mock of NCCL. Ranks are threads where that is enough, and processes for the rest."""

import inspect
import os
import re
import shutil
import sys
from concurrent.futures import wait
from pathlib import Path

import numpy
import pytest

from tensorwire.channels.testing import MockStream, Violation, binding_check
from tensorwire.channels.testing import mock_nccl as nccl
from tests.support import scripts
from tests.support.leaks import eventually

from .processes import MAX_WAIT, GpuProcess, in_background, on_gpu, only_violation

torch = pytest.importorskip("torch")

BYTE, INT, FLOAT = nccl.NCCL_UINT8, nccl.NCCL_INT32, nccl.NCCL_FLOAT32
TRANSFERS = ("send", "recv", "allReduce", "reduceScatter", "allGather", "reduce", "broadcast")


@pytest.fixture(scope="module")
def gpu():
    with GpuProcess(0, 1, 2) as process:
        yield process


@pytest.fixture(scope="module")
def real():
    return binding_check.real_nccl() or pytest.skip("needs CuPy and NCCL")


def join(size, unique_id, rank, device=None):
    with torch.sim.device(rank if device is None else device):
        return nccl.NcclCommunicator(size, unique_id, rank)


def group(size):
    unique_id = nccl.get_unique_id()
    futures = [in_background(join, size, unique_id, rank) for rank in range(size)]
    return [future.result(MAX_WAIT) for future in futures]


def on_all(members, program):
    def run(rank):
        with torch.sim.device(rank):
            return program(members[rank], rank)

    futures = [in_background(run, rank) for rank in range(len(members))]
    return [future.result(MAX_WAIT) for future in futures]


def floats(*values, device="sim"):
    return torch.tensor(values, dtype=torch.float32, device=device)


def connected(size=2):
    """Members whose small calls no longer block the host."""

    def program(member, rank):
        x = floats(*[0] * 2 * size)
        nccl.groupStart()
        for peer in range(size):
            member.send(x[peer].data_ptr(), 1, FLOAT, peer, 0)
            member.recv(x[size + peer].data_ptr(), 1, FLOAT, peer, 0)
        nccl.groupEnd()
        member.allReduce(x.data_ptr(), x.data_ptr(), 1, FLOAT, 0, 0)
        member.broadcast(x.data_ptr(), x.data_ptr(), 1, FLOAT, 0, 0)
        torch.sim.synchronize()

    on_all(members := group(size), program)
    return members


def never_ends(stream):
    return is_blocked(in_background(stream.synchronize))


def is_blocked(future):
    return not wait([future], 0.2).done


@on_gpu
def test_creation_waits_for_every_rank(gpu):
    unique_id = nccl.get_unique_id()
    assert type(unique_id) is bytes and len(unique_id) == 128
    early = [in_background(join, 3, unique_id, rank) for rank in (2, 0)]
    assert all(map(is_blocked, early))
    members = [join(3, unique_id, 1)] + [future.result(MAX_WAIT) for future in early]
    found = [(each.rank_id(), each.size(), each.device_id()) for each in members]
    assert found == [(1, 3, 1), (2, 3, 2), (0, 3, 0)]


@pytest.mark.parametrize(
    ("second", "message"), [((2, 1, 0), "on the same GPU"), ((3, 1, 1), "expects . ranks")]
)
@on_gpu
def test_ranks_that_form_no_group_are_refused(gpu, second, message):
    unique_id = nccl.get_unique_id()
    futures = [in_background(join, size, unique_id, *rest) for size, *rest in ((2, 0, 0), second)]
    for future in futures:
        with pytest.raises(nccl.NcclError, match=message):
            future.result(MAX_WAIT)


@on_gpu
def test_every_collective(gpu):
    def program(member, rank):
        mine = floats(1, 2, 3) * 10**rank
        source, out = mine.data_ptr(), [torch.zeros(n, device="sim") for n in (3, 1, 9, 3, 3)]
        member.allReduce(source, out[0].data_ptr(), 3, FLOAT, nccl.NCCL_SUM, 0)
        member.reduceScatter(source, out[1].data_ptr(), 1, FLOAT, nccl.NCCL_SUM, 0)
        member.allGather(source, out[2].data_ptr(), 3, FLOAT, 0)
        member.reduce(source, out[3].data_ptr() * (rank == 1), 3, FLOAT, nccl.NCCL_MAX, 1, 0)
        member.broadcast(source * (rank == 1), out[4].data_ptr(), 3, FLOAT, 1, 0)
        return [each.tolist() for each in out]

    for rank, results in enumerate(on_all(group(3), program)):
        assert results == [
            [111, 222, 333],
            [111 * (rank + 1)],
            [1, 2, 3, 10, 20, 30, 100, 200, 300],
            [100, 200, 300] if rank == 1 else [0, 0, 0],
            [10, 20, 30],
        ]


@on_gpu
def test_every_reduction_of_every_type(gpu):
    names = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905

    def program(member, rank):
        for name in names:
            sign = 1 if name.startswith("u") else -1
            mean = 3.5 if "float" in name else 3
            low, high = sorted((2 * sign, 5 * sign))
            expected = {"SUM": 7 * sign, "PROD": 10, "MAX": high, "MIN": low, "AVG": mean * sign}
            for op, result in expected.items():
                x = torch.tensor([sign * (2, 5)[rank]], dtype=getattr(torch, name), device="sim")
                codes = getattr(nccl, f"NCCL_{name.upper()}"), getattr(nccl, f"NCCL_{op}")
                member.allReduce(x.data_ptr(), x.data_ptr(), 1, *codes, 0)
                assert x.tolist() == [result], (name, op)

    on_all(group(2), program)


@pytest.mark.parametrize("count", [0, 1])
@on_gpu
def test_a_send_waits_for_its_recv(gpu, count):
    first, second = connected()
    source, target = floats(5), floats(0, device="sim:1")
    first.send(source.data_ptr(), count, FLOAT, 1, 0)
    stream = torch.sim.current_stream()
    assert never_ends(stream)
    assert not any(stream.query() for _ in range(10))
    second.recv(target.data_ptr(), count, FLOAT, 0, 0)
    stream.synchronize()
    assert target.item() == 5 * count
    assert nccl.calls[-1][:6] == ("recv", 1, count, FLOAT, None, 0)


@on_gpu
def test_work_on_what_has_yet_to_arrive_does_not_block_the_host(gpu):
    first, second = connected()
    source, scale = floats(1, 2, device="sim:1"), torch.tensor(3.0)
    arrived, total, before = floats(0, 0), floats(10, 10), gpu.counts
    first.recv(arrived.data_ptr(), 2, FLOAT, 1, 0)
    total.add_(arrived * scale)
    largest, where = total.max(0)
    host = torch.cat([total, arrived.flip(0)]).to("cpu", non_blocking=True)
    arrived.zero_(), scale.zero_()
    assert (gpu.counts - before).host_synchronizations == 0
    second.send(source.data_ptr(), 2, FLOAT, 0, 0)
    assert (largest.item(), where.item(), arrived.tolist()) == (16, 1, [0, 0])
    assert host.tolist() == [13, 16, 2, 1]


@on_gpu
def test_an_abort_leaves_undefined_data_in_all_that_follows(gpu):
    (first, _second), before = connected(), gpu.counts
    gradient, weights = floats(1, 1), floats(5, 5)
    first.allReduce(gradient.data_ptr(), gradient.data_ptr(), 2, FLOAT, 0, 0)
    weights -= gradient
    first.abort()
    assert weights.isnan().all() and (gpu.counts - before).nccl_aborted == 1


@on_gpu
def test_the_first_use_of_each_route_blocks_the_host(gpu):
    members = group(2)
    buffers = [torch.zeros(1 << 18, device=f"sim:{rank}") for rank in (0, 1)]

    def allreduce(count):
        return lambda member, rank, at: member.allReduce(at, at, count, FLOAT, 0, 0)

    def transfer(sender):
        def call(member, rank, at):
            (member.send if rank == sender else member.recv)(at, 1, FLOAT, 1 - rank, 0)

        return call

    for call in (allreduce(1), allreduce(1 << 15), allreduce(1 << 18), transfer(0), transfer(1)):
        before = gpu.counts
        for is_first in (True, False):
            early = in_background(call, members[0], 0, buffers[0].data_ptr())
            assert not wait([early], 0.05).done if is_first else not early.result(MAX_WAIT)
            call(members[1], 1, buffers[1].data_ptr())
            early.result(MAX_WAIT)
        used = gpu.counts - before
        assert (used.nccl_connections, used.nccl_launches, used.nccl_groups) == (2, 4, 0)
    torch.sim.synchronize(0), torch.sim.synchronize(1)


@on_gpu
def test_max_and_min_drop_nan(gpu):
    def program(member, rank):
        x = floats(float("nan"), 2, float("nan"), 2).roll(rank)
        member.allReduce(x.data_ptr(), x.data_ptr(), 2, FLOAT, nccl.NCCL_MAX, 0)
        member.allReduce(x[2:].data_ptr(), x[2:].data_ptr(), 2, FLOAT, nccl.NCCL_MIN, 0)
        return x.tolist()

    assert on_all(group(2), program) == [[2] * 4] * 2


@on_gpu
def test_a_group_advances_together_and_in_order(gpu):
    def program(member, rank):
        out, into = floats(1, 2, 3) + 10 * rank, floats(0, 0, 0)
        nccl.groupStart()
        for i, peer in enumerate((1 - rank, 1 - rank, rank)):
            member.send(out[i].data_ptr(), 1, FLOAT, peer, 0)
        for i, peer in enumerate((1 - rank, 1 - rank, rank)):
            member.recv(into[i].data_ptr(), 1, FLOAT, peer, 0)
        assert into.tolist() == [0, 0, 0]
        nccl.groupEnd()
        return into.tolist()

    before = gpu.counts
    assert on_all(group(2), program) == [[11, 12, 3], [1, 2, 13]]
    used = gpu.counts - before
    assert (used.nccl_groups, used.nccl_launches, used.nccl_calls) == (2, 2, 12)
    with pytest.raises(nccl.NcclError, match="without groupStart"):
        nccl.groupEnd()


@on_gpu
def test_mismatches_are_found_on_both_sides(gpu):
    def program(member, rank):
        x = floats(1, 2, 3, 4)
        at, p2p = x.data_ptr(), (member.send, member.recv)[rank]
        for call in (
            lambda: p2p(at, 1 + rank, FLOAT, 1 - rank, 0),
            lambda: p2p(at, 1, (FLOAT, INT)[rank], 1 - rank, 0),
            lambda: member.allReduce(at, at, 1 + rank, FLOAT, 0, 0),
            lambda: member.allReduce(at, at, 1, FLOAT, rank, 0),
            lambda: member.broadcast(at, at, 1, FLOAT, rank, 0),
            lambda: (member.allReduce, member.reduceScatter)[rank](at, at + 8, 1, FLOAT, 0, 0),
        ):
            call()
        torch.sim.synchronize()
        assert "mismatched calls" in str(async_error(member))

    on_all(group(2), program)
    assert len(gpu.violations(clear=True)) == 12


@on_gpu
def test_pointers_must_be_live_memory_of_its_gpu(gpu):
    (member,) = group(1)
    x, elsewhere, host = floats(1, 2, 3), floats(1, device="sim:1"), numpy.full(1, 9, "float32")
    at, freed = x.data_ptr(), floats(1).data_ptr()
    for source, count, message in (
        (freed, 1, "not live device memory"),
        (host.ctypes.data, 1, "not live device memory"),
        (at + 8, 2, "past the end"),
        (at + 4, 2, "overlap"),
        (elsewhere.data_ptr(), 1, "memory of GPU 1"),
    ):
        with pytest.raises(Violation, match=message):
            member.allReduce(source, at, count, FLOAT, 0, 0)
        only_violation(message)
    gpu.register_memory(host.ctypes.data, host.nbytes, host)
    member.allReduce(host.ctypes.data, at, 1, FLOAT, 0, 0)
    assert x.tolist() == [9, 2, 3]
    gpu.unregister_memory(host.ctypes.data)
    with pytest.raises(Violation):
        member.allReduce(host.ctypes.data, at, 1, FLOAT, 0, 0)
    only_violation("not live")
    for rest in ((12, 0, 0), (FLOAT, 5, 0), (FLOAT, 0, 1), (FLOAT, 0, MockStream(1).cuda_stream)):
        with pytest.raises(nccl.NcclError):
            member.allReduce(at, at, 1, *rest)


@on_gpu
def test_calls_are_work_on_their_stream(gpu):
    (member,) = group(1)
    source, target, side = floats(1), floats(0), MockStream()
    arguments = (source.data_ptr(), target.data_ptr(), 1, FLOAT, 0, side.cuda_stream)
    source.add_(1)
    with pytest.raises(Violation):
        member.allReduce(*arguments)
    only_violation("read-after-write: nccl allReduce")
    side.wait_stream(torch.sim.current_stream())
    member.allReduce(*arguments)
    for wrong, hazard in ((target.item, "read-after-write"), (source.zero_, "write-after-read")):
        with pytest.raises(Violation):
            wrong()
        only_violation(hazard)
    torch.sim.current_stream().wait_stream(side)
    assert target.item() == 2 and "nccl allReduce" in side.log


@on_gpu
def test_abort_frees_the_handle_and_may_not_meet_a_call(gpu):
    first, second = group(2)
    x, y = floats(1), floats(1, device="sim:1")
    sending = in_background(first.send, x.data_ptr(), 1, FLOAT, 1, 0)
    eventually(first._in_use.locked)
    with pytest.raises(Violation):
        first.recv(x.data_ptr(), 1, FLOAT, 1, 0)
    only_violation("two threads")
    first.abort()
    only_violation("abort of rank 0's blocking communicator while a thread is inside")
    with pytest.raises(nccl.NcclError, match="ended by abort"):
        sending.result(MAX_WAIT)
    receiving = in_background(second.send, y.data_ptr(), 1, FLOAT, 0, 0)
    assert is_blocked(receiving)
    second.destroy()
    only_violation("destroy of rank 1's")
    assert isinstance(receiving.exception(MAX_WAIT), nccl.NcclError)
    first.destroy()
    only_violation("freed twice")
    for use in (first.check_async_error, lambda: first.send(x.data_ptr(), 1, FLOAT, 1, 0)):
        with pytest.raises(nccl.NcclError):
            use()
        only_violation("handle after abort")


@on_gpu
def test_revoke_releases_a_call_so_that_the_abort_may_follow(gpu):
    (first, _second), x = group(2), floats(1)
    sending = in_background(first.send, x.data_ptr(), 1, FLOAT, 1, 0)
    eventually(first._in_use.locked)
    first.revoke()
    assert "ended by revoke" in str(sending.exception(MAX_WAIT))
    first.abort()


def async_error(member):
    try:
        member.check_async_error()
    except nccl.NcclError as error:
        return error


@on_gpu
def test_fault_switches(gpu):
    (member,), x = group(1), floats(1)
    arguments = (x.data_ptr(), x.data_ptr(), 1, FLOAT, 0, 0)
    nccl.faults.async_error = 2
    assert async_error(member).status == 2
    nccl.faults.hold_streams = True
    member.allReduce(*arguments)
    event = torch.sim.current_stream().record_event()
    assert not event.query()
    nccl.faults.stick()
    stuck = in_background(member.allReduce, *arguments)
    eventually(lambda: nccl.faults.stuck)
    member.abort()
    only_violation("a thread is inside")
    assert eventually(event.query) and is_blocked(stuck)
    nccl.faults.release()
    assert isinstance(stuck.exception(MAX_WAIT), nccl.NcclError)
    assert async_error(group(1)[0]) is None


kept = {}


def join_and_swap(unique_id, rank):
    member = kept["member"] = join(2, unique_id, rank, device=0)
    out = torch.arange(1 << 20, dtype=torch.int32, device="sim") + rank
    into = torch.empty_like(out)
    nccl.groupStart()
    member.send(out.data_ptr(), out.nbytes, BYTE, 1 - rank, 0)
    member.recv(into.data_ptr(), out.nbytes, BYTE, 1 - rank, 0)
    nccl.groupEnd()
    member.check_async_error()
    return (into - out).unique().tolist()


def start_a_recv():
    kept["x"] = floats(0)
    kept["member"].recv(kept["x"].data_ptr(), 1, FLOAT, 1, 0)


def outlive_the_peer():
    member = kept["member"]
    assert never_ends(torch.sim.current_stream()) and async_error(member) is None
    nccl.faults.reports_deaths = True
    assert eventually(lambda: async_error(member)).status == 6
    nccl.faults.release()
    member.abort()
    assert kept["x"].isnan().item()


def test_between_processes_until_one_is_killed(gpu):
    unique_id = nccl.get_unique_id()
    with GpuProcess(5) as peer:
        gpu.start(join_and_swap, unique_id, 0)
        assert (peer.call(join_and_swap, unique_id, 1), gpu.result()) == ([-1], [1])
        gpu.call(start_a_recv)
    gpu.call(outlive_the_peer)
    assert nccl.nccl_links._address(unique_id, 0)[1:-2] not in Path("/proc/net/unix").read_text()


def claim_host(name):
    os.environ["NCCL_HOSTID"] = name


def be_refused(unique_id, rank):
    with pytest.raises(nccl.NcclError, match="on the same GPU"):
        nccl.NcclCommunicator(2, unique_id, rank)


def hear_of_the_death():
    assert eventually(lambda: async_error(kept["member"])).status == 6
    kept["member"].abort()


def test_processes_share_a_gpu_only_if_they_have_first_claimed_different_hosts():
    def call_both(first, second, function):
        first.start(function, unique_id := nccl.get_unique_id(), 0)
        return second.call(function, unique_id, 1), first.result()

    with GpuProcess(0) as first, GpuProcess(0) as twin:
        with GpuProcess(0) as other:
            for process, host in ((first, "a"), (twin, "a"), (other, "b")):
                process.call(claim_host, host)
            call_both(first, twin, be_refused)
            twin.call(claim_host, "too late")
            call_both(first, twin, be_refused)
            assert call_both(first, other, join_and_swap) == ([-1], [1])
            first.call(start_a_recv)
        first.call(hear_of_the_death)


def test_names_and_numbers_are_those_of_cupy(real):
    constants = [name for name in dir(real) if name.startswith("NCCL_")]
    assert [getattr(nccl, name) for name in constants] == [getattr(real, n) for n in constants]
    for status in range(1, 7):
        assert (
            str(nccl.NcclError(status)).split(":")[0] == str(real.NcclError(status)).split(":")[0]
        )
    for name in TRANSFERS:
        declared = getattr(real.NcclCommunicator, name).__doc__.splitlines()[0]
        ours = inspect.signature(getattr(nccl.NcclCommunicator, name))
        assert list(ours.parameters) == re.findall(r"(\w+)[,)]", declared)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((1,), TypeError),
        ((None, 1, FLOAT, 0, 0), TypeError),
        ((0, 1, FLOAT, 0, MockStream), TypeError),
        ((0, -1, FLOAT, 0, 0), OverflowError),
        ((0, 1, 1 << 40, 0, 0), OverflowError),
    ],
)
def test_the_real_binding_catches_a_malformed_call(real, arguments, error):
    member = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    with pytest.raises(error) as caught:
        member.send(*arguments)
    assert "check_with_real_nccl" in [entry.name for entry in caught.traceback]


WELL_FORMED_CALLS = f"""
import inspect, os
from tensorwire.channels.testing import binding_check, mock_nccl
os.dup2(1, 2)
os.chdir("/")  # marks the end of Ray's import in the trace
assert binding_check.real_nccl()
for name in {TRANSFERS}:
    count = len(inspect.signature(getattr(mock_nccl.NcclCommunicator, name)).parameters) - 1
    binding_check.check_with_real_nccl(name, *[1] * count)
"""


def test_the_real_binding_prints_nothing_and_opens_no_socket(real, tmp_path, monkeypatch):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    trace = tmp_path / "trace"
    options = ("-f", "-o", trace, "-e", "trace=network,chdir")
    assert scripts.run(*options, sys.executable, "-c", WELL_FORMED_CALLS, python="strace") == ""
    _, system_calls = trace.read_text().split('chdir("/")')
    assert "socket(" not in system_calls
