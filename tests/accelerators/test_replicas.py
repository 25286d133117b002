"""Tensor hints on edges to, from and between replicas, on simulated GPUs.

Most actors here are plain processes, which start and restart in milliseconds.
"""

import gc
import itertools
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tensorwire.channels import ChannelTimeoutError, CPUCommunicator, testing
from tensorwire.channels.platform import current_host
from tensorwire.channels.testing import current_simulation, simulated_gpus
from tensorwire.dag import CompileError, Loop, Replicas, allreduce, batched
from tensorwire.dag.runtime.worker.unordered import reservations
from tests.accelerators.test_dataflow import GpuStage
from tests.accelerators.test_simulated_gpus import copies, device_memory, reset
from tests.dag.helpers import repeat
from tests.dag.test_races import hold_the_reactor
from tests.dataflow.stages import compiled, output_of, read_until, take
from tests.support.actors import MAX_WAIT
from tests.support.faults import stopped
from tests.support.leaks import eventually
from tests.support.plain_cluster import PlainActor, compile_plain


class Server(GpuStage):
    def pause_then_increment(self, tensor, order):
        self.obey(order)
        return self.increment(tensor)

    def count_from(self, tensor, count):
        for _ in range(count):
            yield tensor.add_(1)

    @batched(max_size=4)
    def increment_all(self, tensors):
        return list(map(self.increment, tensors))

    def record(self, tensor):
        vars(self).setdefault("seen", []).append(values := tensor.tolist())
        return values[0]

    def recorded(self):
        return vars(self).pop("seen", [])


class Simulated(Server):
    def __init__(self, gpu):
        super().__init__()
        if gpu is not None:
            testing.simulate_gpu(gpu).slow_queries = 3


def _put(_, question):
    return question(current_simulation())


def ask(actor, question):
    return actor.run(_put, question)


def nccl_calls(simulation):
    return Counter(call.name for call in simulation.nccl.calls)


def count(actors, name):
    return sum(ask(actor, nccl_calls)[name] for actor in actors)


def communicators(actor):
    return (calls := ask(actor, nccl_calls))["init"] - calls["abort"]


def host_copies(simulation):
    return sum(stream.log.count("copy to the host") for stream in simulation.streams)


def violations(_):
    return testing.violations(clear=True)


def is_reserved(_):
    return reservations._reservation.holder() is not None


@pytest.fixture(scope="module")
def _actors():
    """By GPU, and by number on it."""
    places = [(0, n) for n in range(6)] + [(gpu, 0) for gpu in range(1, 6)]
    actors = {key: PlainActor(Simulated, key[0]) for key in (*places, (None, 0), (None, 1))}
    for actor in actors.values():
        actor.call("pid")
    yield actors
    for actor in actors.values():
        actor.end()


@pytest.fixture
def on(_actors):
    """Gives an actor on each of these simulated GPUs. Afterwards they must hold nothing."""
    taken = []

    def one(gpu):
        key = next(key for n in itertools.count() if (key := (gpu, n)) not in taken)
        taken.append(key)
        return _actors[key]

    yield lambda *gpus: list(map(one, gpus))
    for actor in (_actors[key] for key in taken if key[0] is not None):
        eventually(lambda a=actor: not (communicators(a) or ask(a, device_memory)))
        assert (ask(actor, violations), ask(actor, is_reserved)) == ([], False)
        ask(actor, reset)


class Rig:
    """A source, a sink and replicas, whose edges all take one transport."""

    def __init__(self, on, way):
        self._on, self.way, self._gpus = on, way, itertools.count()
        self.source, self.sink = self.more(2)
        self.members = self.more(2)
        self.replicas = Replicas(self.members)
        self.options = {"overlap_gpu_communication": way == "overlapped nccl"}

    def more(self, number):
        return self._on(*(0 if self.way == "ipc" else next(self._gpus) for _ in range(number)))

    def compile(self, build, **options):
        return plain(build, **self.options, **options)

    def pipeline(self, number):
        there = self.source.bind("make", number).with_tensor_transport()
        return self.sink.bind("record", self.replicas.increment.bind(there).with_tensor_transport())

    def received(self, *actors):
        """How many tensors have come without host memory. IPC copies count at both ends."""
        if self.way != "ipc":
            return count(actors, "recv")
        return sum(ask(actor, copies) for actor in actors)

    def moved(self):
        """How many tensors have crossed edges that way."""
        everyone = self.source, self.sink, *self.members
        return self.received(*everyone) // (2 if self.way == "ipc" else 1)

    def warm(self, graph, *inputs):
        """Returns `moved`. An IPC edge's first message goes through the host, on each lane."""
        for _ in self.members:
            _kept = graph.execute(*inputs)
            graph.drain(MAX_WAIT)
        return self.moved()


def generate(actor, method, *args):
    return actor.bind(method, *args, num_returns="streaming")


def plain(build, **options):
    return compile_plain(output_of(build), get_timeout=MAX_WAIT, **options)


@pytest.fixture(params=["nccl", "ipc", repeat("overlapped nccl")])
def rig(request, on):
    rig = Rig(on, request.param)
    yield rig
    rig.sink.call("recorded")


def test_each_replica_gets_the_transport_that_suits_its_place(on, capsys):
    source, beside, apart = on(0, 0, 1)
    members = [beside, apart, source]

    def build(number):
        return Replicas(members).mean.bind(source.bind("make", number).with_tensor_transport())

    with plain(build) as graph:
        graph.explain()
        assert "chosen for each replica" in capsys.readouterr().out
        assert list(map(communicators, members)) == [0, 1, 1]
        assert count(members, "send") == 0, "a warm-up has no reservation"
        assert [graph.execute(n).get() + (graph.drain() or 0) for n in range(12)] == [*range(12)]
        assert (count([source], "send"), count([apart], "recv")) == (4, 4)
        assert [ask(actor, copies) for actor in members] == [3, 0, 3]


def test_calls_go_to_and_from_replicas(rig):
    with rig.compile(rig.pipeline) as graph:
        before = rig.warm(graph, 0)
        senders = rig.source, *rig.members
        through_host = [ask(actor, host_copies) for actor in senders]
        assert list(graph.map(range(30))) == list(range(1, 31))
        assert [ask(actor, host_copies) for actor in senders] == through_host
        assert rig.moved() - before == 60
        assert all(map(rig.received, rig.members))


def test_the_items_of_streams_are_shared_as_snapshots_and_keep_their_order(rig):
    def build(inp):
        items = generate(rig.source, "refill", inp[0], inp[1]).with_tensor_transport(
            static_shape=True
        )
        return rig.sink.bind("mean", rig.replicas.increment.bind(items).with_tensor_transport())

    with rig.compile(build, stream_buffer_items=4) as graph:
        before = rig.warm(graph, 0, 1)
        refs = {n: graph.execute(n, n + 10) for n in (0, 100, 200)}
        for n, ref in reversed(refs.items()):
            assert ref.get() == list(range(n + 1, n + 11))
        assert rig.moved() - before == 60
        assert read_until(KeyError, graph.execute(-3, 5)) == [-2, -1]
        for n in range(4):
            with graph.execute(n, None) as ref:
                assert take(ref, n) == list(range(n + 1, 2 * n + 1))
        assert graph.execute(0, 3).get() == [1, 2, 3]
        graph.drain(MAX_WAIT)


def test_a_replicas_own_stream_gets_credit(rig):
    def build(inp):
        first = rig.source.bind("make", inp[0]).with_tensor_transport()
        items = rig.replicas.count_from.bind(first, inp[1]).with_tensor_transport()
        return rig.sink.bind("mean", items)

    with rig.compile(build, stream_buffer_items=2) as graph:
        before = rig.warm(graph, 0, 1)
        refs = {n: graph.execute(n, 10) for n in (0, 100, 200)}
        for n, ref in reversed(refs.items()):
            assert ref.get() == list(range(n + 1, n + 11))
        assert rig.moved() - before == 33


def test_the_turns_of_a_loop_go_through_batched_replicas(rig):
    def build(start):
        with Loop(rig.source.bind("make", start), max_turns=5) as loop:
            there = rig.source.bind("increment", *loop.state).with_tensor_transport()
            back = rig.replicas.increment_all.bind(there).with_tensor_transport()
            value = rig.source.bind("mean", back)
            loop.repeat(rig.source.bind("echo", back), until=False)
        return value

    with rig.compile(build) as graph:
        before = rig.warm(graph, 0)
        refs = {n: graph.execute(n) for n in range(0, 60, 10)}
        for n, ref in refs.items():
            assert ref.get() == list(range(n + 2, n + 12, 2))
        graph.drain(MAX_WAIT)
        assert rig.moved() - before == 60


def test_replicas_send_straight_to_replicas(rig):
    makers = rig.more(2)

    def build(number):
        return rig.replicas.mean.bind(Replicas(makers).make.bind(number).with_tensor_transport())

    with rig.compile(build) as graph:
        for _ in range(2):
            rig.warm(graph, 0)
        before = rig.received(*rig.members)
        assert list(graph.map(range(20))) == list(range(20))
        assert rig.received(*rig.members) - before == 20
        assert list(map(communicators, makers)) == [0 if rig.way == "ipc" else 2] * 2


def odd_tensors(number):
    dense = torch.ones(2, 2, device="cuda") * number
    return [dense, dense[:1].expand(3, 2), torch.nn.Parameter(dense), torch.ones(1) * number]


def describe(tensors):
    return [(one.is_cuda, one.stride(), vars(one.cpu()), one.sum().item()) for one in tensors]


def describe_all(items):
    return list(map(describe, items))


@pytest.mark.parametrize("transport", ["auto", repeat("shm")])
@pytest.mark.parametrize("passes_on", ["each item", "the list"])
def test_tensors_keep_their_device_through_a_chooser_that_has_none(on, transport, passes_on):
    chooser, maker, reader = on(None, 0, 1)

    def build(stop):
        numbers = chooser.bind("apply", range, stop).each()
        made = Replicas([maker]).apply.bind(odd_tensors, numbers).with_tensor_transport(transport)
        if passes_on == "the list":
            return Replicas([reader]).apply.bind(describe_all, made.collect())
        return Replicas([reader], key=numbers).apply.bind(describe, made)

    with plain(build) as graph:
        assert graph.execute(3).get() == [maker.run(describe_own, n) for n in range(3)]


def describe_own(_, number):
    return describe(odd_tensors(number))


def test_a_busy_replica_keeps_no_other_from_its_tensors(on, new_gate):
    """Its second call waits for it, and has no reservation meanwhile."""
    rig, gate = Rig(on, "nccl"), new_gate()

    def build(inp):
        there = rig.source.bind("make", inp[0]).with_tensor_transport()
        back = rig.replicas.pause_then_increment.bind(there, inp[1])
        return rig.sink.bind("mean", back.with_tensor_transport())

    with rig.compile(build) as graph:
        stuck = graph.execute(0, gate)
        gate.wait_until_reached()
        refs = [graph.execute(n, None) for n in range(10)]
        eventually(lambda: count([rig.sink], "recv") == 9)
        gate.open()
        assert [ref.get() for ref in (stuck, *refs)] == [1, *range(1, 11)]


def test_set_replicas_under_load_loses_nothing(rig):
    others, is_done = rig.more(1), threading.Event()

    def numbers():
        yield from itertools.takewhile(lambda _: not is_done.is_set(), itertools.count())

    with rig.compile(rig.pipeline) as graph, ThreadPoolExecutor() as pool:
        results = pool.submit(lambda: list(graph.map(numbers())))
        try:
            for members in (others, rig.members[:1] + others, rig.members):
                before = rig.received(members[0])
                graph.set_replicas(rig.replicas, members, timeout=MAX_WAIT)
                eventually(lambda m=members[0], b=before: rig.received(m) > b + 4)
        finally:
            is_done.set()
        results = results.result()
        assert results == list(range(1, len(results) + 1))
        assert sorted(rig.sink.call("recorded")) == [[n] * 4 for n in results]
        eventually(lambda: not (communicators(others[0]) or ask(others[0], device_memory)))
        eventually(lambda: communicators(rig.source) == (0 if rig.way == "ipc" else 2))


def stick_send(simulation):
    simulation.nccl.faults.stick("send")


def stick_recv(simulation):
    simulation.nccl.faults.stick("recv")


def is_stuck(simulation):
    return simulation.nccl.faults.stuck


def outcome(ref):
    try:
        return ref.get(MAX_WAIT)
    except ChannelTimeoutError:
        raise
    except Exception as error:
        assert type(error) is type(current_host().death_error("", ""))
        return None


def wait_for_rejoin(graph, has_received):
    def is_serving():
        assert all(outcome(graph.execute(n)) in (None, n + 1) for n in range(4))
        return has_received()

    eventually(is_serving)
    assert list(graph.map(range(4))) == [1, 2, 3, 4]


@pytest.mark.parametrize("stick", [stick_recv, stick_send])
def test_a_death_in_a_transfer_ends_only_that_lane(on, stick):
    rig = Rig(on, "nccl")
    victim = rig.members[0]
    with rig.compile(rig.pipeline) as graph:
        ask(victim, stick)
        refs = [graph.execute(n) for n in range(12)]
        eventually(lambda: ask(victim, is_stuck))
        victim.restart()
        results = list(map(outcome, refs))
        assert 1 <= results.count(None) <= 3
        assert all(result in (None, n + 1) for n, result in enumerate(results))
        assert sorted(rig.sink.call("recorded")) == [[n] * 4 for n in results if n]
        wait_for_rejoin(graph, partial(rig.received, victim))
        for survivor in (rig.source, rig.sink):
            eventually(lambda s=survivor: count([s], "abort") == 1)
            assert count([survivor], "init") == 3
        assert count(rig.members[1:], "abort") == 0
    rig.sink.call("recorded")


def hold_streams(simulation):
    simulation.nccl.faults.hold_streams = True


def release(simulation):
    simulation.nccl.faults.release()


def test_a_tensor_whose_sender_dies_before_it_is_whole_is_never_used(on):
    """The sender's call has returned, and the receiver's work is still on its stream."""
    rig = Rig(on, "nccl")
    victim, other = rig.members
    rig.replicas = Replicas([victim])
    with rig.compile(rig.pipeline) as graph:
        ask(rig.sink, hold_streams)
        ref = graph.execute(7)
        eventually(lambda: count([rig.sink], "recv") and not ask(victim, is_reserved))
        victim.restart()
        assert outcome(ref) is None
        eventually(lambda: count([rig.sink], "abort") == 1)
        ask(rig.sink, release)
        graph.set_replicas(rig.replicas, [other])
        assert graph.execute(1).get() == 2
        assert rig.sink.call("recorded") == [[2] * 4]


def test_an_ipc_buffer_whose_owner_has_died_gives_that_death_as_the_cause(on, gate):
    """The reader tries the buffer before the driver has heard of the death."""
    victim, sink = on(0, 0)

    def build(size):
        return sink.bind("mean", Replicas([victim]).make.bind(1, size).with_tensor_transport())

    with plain(build) as graph:
        for _ in range(2):
            assert graph.execute(4).get() == 1
        graph.drain(MAX_WAIT)
        before = ask(sink, opened)
        with stopped(sink.process.pid):
            ref = graph.execute(1 << 20)  # which needs a new buffer
            eventually(lambda: ask(victim, copies) == 2)
            later = graph.execute(4)  # by whose turn the first has been sent
            eventually(lambda: ask(victim, copies) == 3)
            hold_the_reactor(None, gate)
            gate.wait_until_reached()
            victim.restart()
        eventually(lambda: ask(sink, opened) > before)
        gate.open()
        assert (outcome(ref), outcome(later)) == (None, None)


def hold_stream(_):
    torch.cuda.current_stream().hold()


def test_a_replica_that_dies_before_it_fills_its_ipc_buffer_ends_only_that_lane(on):
    victim, other, sink = on(0, 0, 0)
    replicas = Replicas([victim])

    def build(number):
        return sink.bind("record", replicas.make.bind(number).with_tensor_transport())

    with plain(build) as graph:
        assert graph.execute(1).get() == 1
        ask(victim, hold_stream)
        ref, later = graph.execute(2), graph.execute(3)
        eventually(lambda: ask(victim, copies) == 2)
        victim.restart()
        assert (outcome(ref), outcome(later)) == (None, None)
        graph.set_replicas(replicas, [other])
        assert [graph.execute(n).get() for n in (4, 5)] == [4, 5]
        assert sink.call("recorded") == [[n] * 4 for n in (1, 4, 5)]


def opened(simulation):
    return sum(call.name == "ipcOpenMemHandle" for call in simulation.runtime.calls)


def take_reservation(_):
    assert reservations._reservation.request("the test", bool, 0)


def give_reservation_up(_):
    reservations._reservation.forget("the test")


def waiters(_):
    return len(reservations._reservation._queue) - 1


@pytest.mark.parametrize("is_first", [True, False], ids=["holding one", "waiting for one"])
def test_a_death_frees_the_survivors_reservation(on, is_first):
    """The second to be reserved is kept from it, while the first holds its own."""
    *ends, other = on(0, 1, 2)
    first, second = sorted(ends, key=lambda actor: actor.process.pid)
    victim, source = (first, second) if is_first else (second, first)
    replicas = Replicas([victim])

    def build(number):
        return replicas.mean.bind(source.bind("make", number).with_tensor_transport())

    with plain(build) as graph:
        ask(second, take_reservation)
        ref = graph.execute(1)
        eventually(lambda: ask(second, waiters) and ask(first, is_reserved))
        victim.restart()
        assert outcome(ref) is None
        eventually(lambda: not ask(source, waiters if is_first else is_reserved))
        ask(source, give_reservation_up)
        graph.set_replicas(replicas, [other])
        assert graph.execute(2).get() == 2
        graph.drain(MAX_WAIT)


@pytest.mark.parametrize("rounds", [1, repeat(6)])
def test_deaths_under_load_corrupt_no_call(rig, rounds):
    with rig.compile(rig.pipeline) as graph:
        for number in range(rounds):
            refs, victim = [graph.execute(n) for n in range(40)], rig.members[number % 2]
            outcome(refs[number])
            victim.restart()
            results = list(map(outcome, refs))
            assert all(result in (None, n + 1) for n, result in enumerate(results))
            wait_for_rejoin(graph, partial(rig.received, victim))
        graph.drain(MAX_WAIT)


def fail_asynchronously(simulation):
    simulation.nccl.faults.async_error = 6


def test_a_communicator_that_fails_is_replaced_and_the_graph_stays_up(on):
    rig = Rig(on, "nccl")
    member = rig.members[0]
    rig.replicas = Replicas([member])
    with rig.compile(rig.pipeline) as graph:
        ask(rig.sink, fail_asynchronously)
        with pytest.raises(Exception, match=r"their communicator failed.*injected"):
            graph.execute(1).get()
        ask(rig.sink, release)
        eventually(lambda: outcome(graph.execute(2)) == 3)
        assert count([member], "init") == 4
        assert rig.sink.call("recorded") == [[3] * 4]


def stick_init(simulation):
    simulation.nccl.faults.stick("init")


def test_the_graph_runs_while_a_communicator_is_built_and_after_that_fails(on):
    rig = Rig(on, "nccl")
    (late,) = rig.more(1)
    with rig.compile(rig.pipeline) as graph, ThreadPoolExecutor() as pool:
        ask(late, stick_init)
        change = pool.submit(graph.set_replicas, rig.replicas, [late])
        eventually(lambda: ask(late, is_stuck))
        assert list(graph.map(range(6))) == list(range(1, 7))
        assert not change.done() and not rig.received(late)
        ask(late, release)
        change.result(MAX_WAIT)
        assert graph.execute(1).get() == 2 and rig.received(late) == 1
    rig.sink.call("recorded")


def test_lanes_and_collectives_share_the_reservations(on):
    shards = on(0, 1)
    members = [*on(2), shards[1]]

    def served(number):
        there = shards[0].bind("make", number).with_tensor_transport()
        back = Replicas(members).increment.bind(there).with_tensor_transport()
        return shards[1].bind("mean", allreduce.bind([s.bind("echo", back) for s in shards])[1])

    def reduced(number):
        return shards[0].bind("mean", allreduce.bind([s.bind("make", number) for s in shards])[0])

    with plain(served) as one, plain(reduced, ordered=False) as other:
        refs = [(one.execute(n), other.execute(n)) for n in range(20)]
        assert [(a.get(), b.get()) for a, b in refs] == [(2 * n + 2, 2 * n) for n in range(20)]
        assert count(members[:1], "recv") and count(members[:1], "send") % 2 == 0


def test_a_pause_midway_holds_transfers_and_lets_other_graphs_pass(on):
    rig = Rig(on, "nccl")

    def build(inp):
        items = generate(rig.source, "refill", inp[0], inp[1]).with_tensor_transport()
        return rig.sink.bind("mean", rig.replicas.increment.bind(items).with_tensor_transport())

    with rig.compile(build) as graph:
        ref = graph.execute(0, 60)
        assert take(ref, 3) == [1, 2, 3]
        with graph.paused(midway=True):
            before = rig.moved()
            with plain(rig.pipeline) as other:
                assert other.execute(3).get() == 4
            assert rig.moved() - before == 2
        assert ref.get() == list(range(4, 61))
    rig.sink.call("recorded")


def test_the_options_of_a_graph_apply_to_its_lanes(on):
    source, member = on(0, 1)

    def hinted(transport):
        return lambda number: Replicas([member]).mean.bind(
            source.bind("make", number).with_tensor_transport(transport)
        )

    for transport, options in (("shm", {}), ("auto", {"default_communicator": None})):
        with plain(hinted(transport), **options) as graph:
            before = ask(source, host_copies)
            assert graph.execute(3).get() == 3
            assert ask(source, host_copies) > before
    assert count([source, member], "init") == 0
    with pytest.raises(CompileError, match="forbids creating"):
        plain(hinted("nccl"), default_communicator=None)
    ordered = plain(lambda n: member.bind("mean", source.bind("make", n).with_tensor_transport()))
    with ordered, pytest.raises(CompileError, match="an ordered and an unordered graph"):
        plain(hinted("auto"))


def test_without_gpus_a_hint_that_asks_for_a_communicator_gets_one_on_the_cpu(on):
    source, *members = on(None, None)

    def build(size):
        there = source.bind("apply", torch.ones, size).with_tensor_transport("nccl")
        back = Replicas(members).apply.bind(torch.neg, there).with_tensor_transport("nccl")
        return source.bind("apply", torch.sum, back)

    with plain(build) as graph:
        assert list(graph.map(range(1, 9))) == [-n for n in range(1, 9)]
        assert source.run(live_cpu_communicators) == 1
        members[0].restart()
        results = [outcome(graph.execute(3)) for _ in range(2)]
        assert set(results) <= {None, -3}
        eventually(lambda: outcome(graph.execute(3)) == -3)


def live_cpu_communicators(_):
    return sum(type(one) is CPUCommunicator for one in gc.get_objects())


@pytest.mark.long
@pytest.mark.parametrize("share", [1, 0.25], ids=["nccl", "ipc"])
def test_a_ray_actor_that_restarts_rejoins_with_its_transport(ray, share):
    def received(actor):
        def question():
            return copies(simulation := current_simulation()) + nccl_calls(simulation)["recv"]

        return ray.get(actor.apply.remote(question))

    with simulated_gpus():
        kind = ray.remote(Server).options(num_gpus=share, max_restarts=1, max_task_retries=-1)
        source, *members = actors = [kind.remote() for _ in range(3)]

        def build(number):
            there = source.make.bind(number).with_tensor_transport()
            return source.mean.bind(Replicas(members).increment.bind(there).with_tensor_transport())

        with compiled(build) as graph:
            pid = ray.get(members[0].pid.remote())
            refs = [graph.execute(n) for n in range(40)]
            refs[5].get()
            os.kill(pid, signal.SIGKILL)
            results = list(map(outcome, refs[6:]))
            assert all(result in (None, n + 1) for n, result in enumerate(results, 6))
            wait_for_rejoin(graph, lambda: received(members[0]))
        for actor in actors:
            ray.kill(actor)
