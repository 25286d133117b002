"""The mock of NCCL. Ranks are threads where that is enough, and processes for the rest."""

import inspect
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
    first, second = group(2)
    source, target = floats(5), floats(0, device="sim:1")
    sending = in_background(first.send, source.data_ptr(), count, FLOAT, 1, 0)
    eventually(lambda: nccl.calls[-1][:3] == ("send", 0, count) and first._in_use.locked())
    assert is_blocked(sending)
    second.recv(target.data_ptr(), count, FLOAT, 0, 0)
    sending.result(MAX_WAIT)
    assert target.item() == 5 * count
    assert nccl.calls[-1][:6] == ("recv", 1, count, FLOAT, None, 0)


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

    assert on_all(group(2), program) == [[11, 12, 3], [1, 2, 13]]
    with pytest.raises(nccl.NcclError, match="without groupStart"):
        nccl.groupEnd()


@on_gpu
def test_mismatches_raise_on_both_sides(gpu):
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
            with pytest.raises(nccl.NcclError, match="mismatched calls"):
                call()
        assert x.tolist() == [1, 2, 3, 4]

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
def test_abort_ends_a_call_and_the_handle(gpu):
    first, second = group(2)
    x, y = floats(1), floats(1, device="sim:1")
    sending = in_background(first.send, x.data_ptr(), 1, FLOAT, 1, 0)
    eventually(first._in_use.locked)
    with pytest.raises(Violation):
        first.recv(x.data_ptr(), 1, FLOAT, 1, 0)
    only_violation("two threads")
    first.abort()
    with pytest.raises(nccl.NcclError, match="ended by abort"):
        sending.result(MAX_WAIT)
    second.check_async_error()
    receiving = in_background(second.recv, y.data_ptr(), 1, FLOAT, 0, 0)
    eventually(lambda: async_error(second))
    second.destroy()
    only_violation("destroyed during a call")
    assert isinstance(receiving.exception(MAX_WAIT), nccl.NcclError)
    first.destroy()
    only_violation("freed twice")
    for use in (first.check_async_error, lambda: first.send(x.data_ptr(), 1, FLOAT, 1, 0)):
        with pytest.raises(nccl.NcclError):
            use()
        only_violation("handle after abort")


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
    assert event.query() and is_blocked(stuck)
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
    kept["recv"] = in_background(kept["member"].recv, kept["x"].data_ptr(), 1, FLOAT, 1, 0)
    eventually(kept["member"]._in_use.locked)


def outlive_the_peer():
    member, receiving = kept["member"], kept["recv"]
    assert eventually(lambda: async_error(member)).status == 6
    assert is_blocked(receiving)
    member.abort()
    assert isinstance(receiving.exception(MAX_WAIT), nccl.NcclError)


def test_between_processes_until_one_is_killed(gpu):
    unique_id = nccl.get_unique_id()
    with GpuProcess(5) as peer:
        gpu.start(join_and_swap, unique_id, 0)
        assert (peer.call(join_and_swap, unique_id, 1), gpu.result()) == ([-1], [1])
        gpu.call(start_a_recv)
    gpu.call(outlive_the_peer)
    assert nccl.nccl_links._address(unique_id, 0)[1:-2] not in Path("/proc/net/unix").read_text()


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
