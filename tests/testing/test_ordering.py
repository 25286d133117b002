"""Each detector fires on the wrong program, and stays quiet on the right one."""

import pytest

from tensorwire.channels.testing import MockEvent, MockStream, Violation, violations

from .processes import MAX_WAIT, GpuProcess, in_background, on_gpu, only_violation

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def gpu():
    with GpuProcess(0, 1) as process:
        yield process


def synchronized(*shape):
    tensor = torch.ones(shape, device="sim")
    torch.sim.synchronize()
    return tensor


def poll(event):
    while not event.query():
        pass


ACTIONS = {"read": lambda x: x + 1, "write": lambda x: x.add_(1), "host": lambda x: x.tolist()}
WAITS = [
    lambda first, second: second.wait_stream(first),
    lambda first, second: first.record_event().wait(second),
    lambda first, second: first.synchronize(),
    lambda first, second: first.record_event().synchronize(),
    lambda first, second: poll(first.record_event()),
    lambda first, second: torch.sim.synchronize(),
    lambda first, second: in_background(first.synchronize).result(MAX_WAIT),
    lambda first, second: [(third := MockStream()).wait_stream(first), second.wait_stream(third)],
]
NON_WAITS = [
    lambda first, second: None,
    lambda first, second: first.wait_stream(second),
    lambda first, second: second.wait_event(MockEvent()),
    lambda first, second: second.synchronize(),
    lambda first, second: torch.sim.synchronize(1),
]


def run_pair(earlier, wait, later):
    tensor, first, second = synchronized(4), MockStream(), MockStream()
    try:
        with torch.sim.stream(first):
            ACTIONS[earlier](tensor)
        wait(first, second)
        with torch.sim.stream(second):
            ACTIONS[later](tensor[1:])
    finally:
        torch.sim.synchronize()


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("write", "read"), ("read", "write"), ("write", "write"), ("write", "host")],
)
@on_gpu
def test_a_conflict_needs_a_wait(gpu, earlier, later):
    for wait in WAITS:
        run_pair(earlier, wait, later)
    assert not violations()
    hazard = f"unordered {later.replace('host', 'read')}-after-{earlier}"
    for wait in NON_WAITS:
        with pytest.raises(Violation, match=hazard):
            run_pair(earlier, wait, later)
        only_violation(hazard)


@on_gpu
def test_reads_do_not_conflict_nor_do_separate_elements(gpu):
    run_pair("read", NON_WAITS[0], "read")
    tensor, side = synchronized(4, 4), MockStream()
    tensor[:, 0].add_(1)
    with side:
        tensor[:, 1].add_(2)
        with pytest.raises(Violation, match="write-after-write"):
            tensor[3].zero_()
    only_violation("does not wait for add_ on the default stream of sim:0")
    side.synchronize()
    assert tensor[3].tolist() == [2, 3, 1, 1]


@on_gpu
def test_an_event_covers_only_what_came_before_it(gpu):
    early, late, side = synchronized(1), synchronized(1), MockStream()
    early.add_(1)
    side.wait_stream(torch.sim.current_stream())
    late.add_(1)
    with side:
        assert early.item() == 2
        with pytest.raises(Violation):
            late.item()
    only_violation("read-after-write")


@on_gpu
def test_only_a_blocking_copy_makes_the_host_wait(gpu):
    tensor, side = synchronized(2), MockStream()
    tensor.copy_(torch.zeros(2), non_blocking=True)
    with side, pytest.raises(Violation):
        tensor.cpu()
    only_violation("copy from the host")
    tensor.copy_(torch.zeros(2))
    with side:
        assert tensor.tolist() == [0, 0]


@on_gpu
def test_fresh_memory_may_still_be_in_use_on_its_stream(gpu):
    synchronized(1).add_(1)
    fresh = torch.empty(2, device="sim")
    with MockStream(), pytest.raises(Violation):
        fresh.zero_()
    only_violation("does not wait for empty")


@pytest.mark.parametrize("care", ["none", "record_stream", "wait", "synchronize"])
@on_gpu
def test_a_free_must_follow_other_streams(gpu, care):
    view, side = synchronized(4)[1:], MockStream()
    with side:
        view.sum()
    if care == "record_stream":
        view.record_stream(side)
    elif care == "wait":
        torch.sim.current_stream().wait_stream(side)
    elif care == "synchronize":
        side.synchronize()
    del view
    if care == "none":
        with pytest.raises(Violation, match="unordered free"):
            torch.ones(1, device="sim")
        assert torch.ones(1, device="sim").item() == 1
        only_violation("freed while sum on")
    assert not violations()


@on_gpu
def test_a_copy_between_gpus_is_ordered_on_both(gpu):
    source = torch.ones(2, device="sim:0")
    moved = source.to("sim:1")
    source.zero_()
    del source
    assert moved.tolist() == [1, 1]


@on_gpu
def test_slow_queries_keep_a_glance_from_hiding_a_missing_wait(gpu):
    def glance(first, _second):
        first.record_event().query()

    with pytest.raises(Violation):
        run_pair("write", glance, "read")
    only_violation("read-after-write")
    gpu.slow_queries = 0
    try:
        run_pair("write", glance, "read")
    finally:
        gpu.slow_queries = None


@on_gpu
def test_the_seed_decides_how_a_stream_lags(gpu):
    stream, original = MockStream(), gpu.seed

    def refusals():
        stream.enqueue("work")
        return next(count for count in range(100) if stream.query())

    runs = []
    for seed in (1, 2, 1):
        gpu.seed, stream._dice = seed, {}
        runs.append([refusals() for _ in range(30)])
    gpu.seed = original
    assert runs[0] == runs[2] != runs[1] and set(runs[0]) == {1, 2, 3, 4}


@pytest.mark.parametrize("makes_its_target", [False, True])
@on_gpu
def test_a_copy_to_pinned_memory_arrives_only_once_it_is_seen_to(gpu, makes_its_target):
    source, host = synchronized(2), torch.zeros(2, pin_memory=True)
    if makes_its_target:
        host = source.to("cpu", non_blocking=True)
    else:
        host.copy_(source, non_blocking=True)
    source.zero_()
    assert torch.from_numpy(host.numpy()).is_pinned() and host.isnan().all()
    with pytest.raises(Violation):
        host.tolist()
    only_violation("read pinned memory before the copy")
    with MockStream(), pytest.raises(Violation):
        host.cuda()
    only_violation("read-after-write of pinned memory")
    poll(torch.sim.current_stream().record_event())
    assert host.tolist() == [1, 1]


@pytest.mark.parametrize("way", ["from", "to", "pageable"])
@on_gpu
def test_pinned_memory_must_not_change_during_a_copy(gpu, way):
    device, host = synchronized(2), torch.zeros(2, pin_memory=way != "pageable")
    torch.Tensor.copy_(*((host, device) if way == "to" else (device, host)), non_blocking=True)
    host.numpy()[0] = 7
    torch.sim.synchronize()
    if way != "pageable":
        only_violation(f"changed pinned memory before the copy {way} it")


@on_gpu
def test_a_stream_orders_its_own_copies_through_pinned_memory(gpu):
    source, host = synchronized(2), torch.zeros(2, pin_memory=True)
    early = host.cuda(non_blocking=True)
    host.copy_(source, non_blocking=True)
    late = host.cuda(non_blocking=True)
    assert (early.tolist(), late.tolist()) == ([0, 0], [1, 1])


@on_gpu
def test_counts(gpu):
    device, before = synchronized(2), gpu.counts
    pageable, host = torch.zeros(2), torch.zeros(2, pin_memory=True)
    device.view(1, 2).add_(1)
    device.copy_(pageable)
    device.copy_(host, non_blocking=True)
    pageable.copy_(device, non_blocking=True)
    torch.sim.current_stream().record_event().synchronize()
    assert {name: count for name, count in vars(gpu.counts - before).items() if count} == {
        "kernels": 1,
        "events": 1,
        "copies_to_host": 1,
        "copies_to_device": 2,
        "pageable_copies": 2,
        "blocking_copies": 2,
        "pinned_allocations": 1,
        "host_synchronizations": 3,
    }


@on_gpu
def test_the_log_and_the_count_of_device_synchronizations(gpu):
    side, before = MockStream(), gpu.device_synchronizations
    side.wait_stream(torch.sim.current_stream())
    with side:
        torch.empty(2, device="sim").fill_(1).view(1, 2).cpu()
    side.record_event().synchronize()
    assert side.log == [
        "wait for the default stream of sim:0",
        "fill_",
        "copy to the host",
        "record event",
    ]
    assert gpu.device_synchronizations == before
    torch.cuda.synchronize()
    assert gpu.device_synchronizations == before + 1


@on_gpu
def test_many_threads_with_streams_of_their_own(gpu):
    shared = synchronized(8)

    def work():
        with MockStream():
            return sum(shared * 1 for _ in range(100)).sum().item()

    futures = [in_background(work) for _ in range(4)]
    assert [future.result(MAX_WAIT) for future in futures] == [800] * 4


@on_gpu
def test_a_held_stream_holds_what_waits_for_it(gpu):
    held, follower = MockStream(), MockStream()
    before = held.record_event()
    held.hold()
    follower.wait_stream(held)
    waiting = in_background(follower.synchronize)
    poll(before), poll(MockStream())
    assert not (held.query() or follower.record_event().query() or waiting.done())
    held.release()
    waiting.result(MAX_WAIT)
    assert follower.query()
