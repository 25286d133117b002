"""A call that a step leaves out never shifts the calls that follow."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire.channels import ChannelBrokenError, ChannelError
from tensorwire.channels import collective as col
from tensorwire.channels.collective import groups
from tensorwire.channels.testing import simulated_gpus
from tensorwire.dag import InputNode, MultiOutputNode
from tests.collective import members
from tests.collective.members import SECONDS, add, all_fail, on, start
from tests.collective.test_pairing import check_an_interrupt_ends_the_group, receive, send
from tests.support.leaks import eventually


def load(order, rank):
    """An order is a value, and where each rank goes wrong."""
    value, faults = order
    if faults.get(rank) == "load":
        raise ValueError("bad batch")
    return value, faults.get(rank)


def work(loaded, rank, name):
    """Two sums, with a send from each rank to the next between them."""
    (value, fault), size = loaded, col.get_collective_group_size(name)
    first, passed, second = np.array([value]), np.array([0]), np.array([-value])
    first.flags.writeable = fault != "refused"
    col.allreduce(first, name)
    for call in ("recv", "send") if rank else ("send", "recv"):
        if fault == call:
            raise ValueError("bad batch")
        if call == "send":
            col.send(np.array([value + rank]), (rank + 1) % size, name)
        else:
            col.recv(passed, (rank - 1) % size, name)
    if fault == "second":
        raise ValueError("bad batch")
    col.allreduce(second, name)
    return first.item(), passed.item(), second.item()


def right(value, size=2):
    return [(size * value, value + (rank - 1) % size, -size * value) for rank in range(size)]


def graph_of(actors, name, step=work):
    with InputNode() as order:
        outputs = [
            actor.apply.bind(step, actor.apply.bind(load, order, rank), rank, name)
            for rank, actor in enumerate(actors)
        ]
    return MultiOutputNode(outputs).compile()


def get(refs):
    return [ref.get(SECONDS) for ref in refs]


def check_failures_stay_in_their_executions(actors, name, count=12):
    size, chance = len(actors), random.Random(0)
    places = ["load", "refused", "send", "recv", "second"]
    faults = [{rank: place} for place in places for rank in range(size)]
    faults += [{rank: chance.choice(places) for rank in range(size)} for _ in range(count // 4)]
    faults += [{}] * count
    chance.shuffle(faults)
    with graph_of(actors, name) as one, graph_of(actors, name) as other:
        graphs = [chance.choice([one, other]) for _ in faults]
        submitted = [graphs[n].execute((10 * n, fault)) for n, fault in enumerate(faults)]
        for n, (fault, refs) in enumerate(zip(faults, submitted, strict=True)):
            if fault:
                with pytest.raises(Exception, match=r"bad batch|read-only|skipped"):
                    get(refs)
            else:
                assert get(refs) == right(10 * n, size)
    assert on(actors, lambda rank: work((7, None), rank, name)) == right(7, size)


@pytest.mark.parametrize(
    "backend, size", [("shm", 2), ("shm", 3), ("tcp", 2), ("gloo", 2), ("registered", 2)]
)
def test_a_failure_anywhere_fails_only_its_own_execution(form, name, backend, size):
    check_failures_stay_in_their_executions(form(backend, size), name)


def note_error(loaded, rank, name):
    try:
        return add(rank, name)
    except ChannelError as error:
        errors.append(str(error))


errors = []


def test_a_member_that_is_left_alone_is_told_why_at_once(form, name):
    actors = form()
    with graph_of(actors, name, note_error) as graph:
        with pytest.raises(Exception, match="bad batch"):
            get(graph.execute((1, {0: "load"})))
        graph.drain(SECONDS)
    (error,) = on(actors[1:], pop_error)
    assert "allreduce of rank 1 has no counterpart in execution 0" in error
    assert "on rank 0, the step" in error and "ValueError: bad batch" in error


def pop_error(_index):
    return errors.pop()


def stream(loaded, rank, name):
    """More messages than can wait for a receiver."""
    value, received = loaded[0], np.zeros((300, 1), int)
    for index, row in enumerate(received):
        col.recv(row, 0, name) if rank else col.send(np.array([value + index]), 1, name)
    return received[:, 0].tolist()


def test_sends_to_a_step_that_was_skipped_are_dropped(form, name):
    with graph_of(form(), name, stream) as graph:
        failed, refs = graph.execute((0, {1: "load"})), graph.execute((1000, {}))
        assert get(refs)[1] == list(range(1000, 1300))
        with pytest.raises(Exception, match="bad batch"):
            get(failed)


def test_a_send_waits_for_no_later_step(form, name):
    actors = form()
    with InputNode() as value:
        output = actors[1].apply.bind(receive, actors[0].apply.bind(send, value, name), name)
    with output.compile() as graph:
        assert graph.execute(1).get(SECONDS) == 1
        with pytest.raises(Exception, match="bad batch"):
            graph.execute(-2).get(SECONDS)
        on(actors[1:], lambda _index: eventually(lambda: has_discarded(name)))
        assert graph.execute(3).get(SECONDS) == 3


def has_discarded(name):
    peer = groups._memberships[name].pairing._peers[0]
    return not peer.sends and not peer.unheard


def test_a_send_may_be_received_after_its_execution_until_one_fails(form, name):
    def only_send(loaded, rank, name):
        return None if rank else send(loaded[0], name)

    actors = form()
    with graph_of(actors, name, only_send) as graph:
        get(graph.execute((5, {})))
        assert on(actors[1:], receive, name) == [5]
        with pytest.raises(Exception, match="bad batch"):
            get(graph.execute((6, {0: "load"})))
        all_fail(start(actors[1:], receive, name), ChannelBrokenError, "bad batch")


def test_on_simulated_gpus(spawn, name):
    with simulated_gpus():
        actors = [spawn(num_gpus=1), spawn(num_gpus=1)]
        col.create_collective_group(actors, 2, [0, 1], "nccl", name)
        assert on(actors, members.transport, name) == ["NcclCommunicator"] * 2
        check_failures_stay_in_their_executions(actors, name)
        check_an_interrupt_ends_the_group(actors, name, lambda: col.barrier(name))
        col.destroy_collective_group(name)


@pytest.mark.parametrize("fails_first", [False, True])
def test_a_failure_ends_a_group_that_has_a_member_outside_the_graph(form, name, fails_first):
    inside, outside = form()
    with graph_of([inside], name) as graph:
        if not fails_first:
            theirs = start([outside], lambda _index: work((1, None), 1, name))
            assert get(graph.execute((1, {}))) + members.ray.get(theirs) == right(1)
        theirs = start([outside], lambda _index: work((2, None), 1, name))
        with pytest.raises(Exception, match="bad batch"):
            get(graph.execute((2, {0: "load"})))
        with pytest.raises(ChannelBrokenError, match="bad batch"):
            get(graph.execute((30, {})))
        all_fail(theirs, ChannelBrokenError, "bad batch")


def test_a_graph_that_ends_well_leaves_the_group_to_a_member_outside_it(form, name):
    inside, outside = actors = form()
    with graph_of([inside], name) as graph:
        theirs = start([outside], lambda _index: work((1, None), 1, name))
        assert get(graph.execute((1, {}))) + members.ray.get(theirs) == right(1)
    assert on(actors, add, name) == [3, 3]


def test_a_failure_ends_a_group_that_steps_call_on_threads_of_their_own(form, name):
    def on_a_thread(*arguments):
        with ThreadPoolExecutor() as pool:
            return pool.submit(work, *arguments).result()

    with graph_of(form(), name, on_a_thread) as graph:
        assert get(graph.execute((1, {}))) == right(1)
        for order in (2, {0: "load"}), (30, {}):
            with pytest.raises(Exception, match="bad batch"):
                get(graph.execute(order))


def test_an_async_actor_tells_its_steps_from_the_calls_beside_them(spawn, name, gate):
    class Member:
        async def apply(self, function, *args):
            return await asyncio.to_thread(function, *args)

    def hold_and_fail(*_):
        gate.pass_through()
        raise ValueError("bad batch")

    def add_on_all():
        return members.ray.get([it.apply.remote(add, 0, name) for it in actors], timeout=SECONDS)

    actors = [spawn(Member), spawn(Member)]
    col.create_collective_group(actors, 2, [0, 1], "shm", name)
    with graph_of(actors[:1], name, hold_and_fail) as graph:
        refs = graph.execute((1, {}))
        gate.wait_until_reached()
        assert add_on_all() == [3, 3]
        gate.open()
        with pytest.raises(Exception, match="bad batch"):
            get(refs)
        assert add_on_all() == [3, 3]
    check_failures_stay_in_their_executions(actors, name)
    col.destroy_collective_group(name)


def test_a_failure_does_not_harm_a_group_that_the_graph_does_not_use(form, name):
    actors = form(size=3)
    with graph_of(actors[:2], name, lambda *_: None) as graph:
        with pytest.raises(Exception, match="bad batch"):
            get(graph.execute((1, {0: "load"})))
        assert on(actors, add, name) == [6] * 3


def test_a_step_is_not_matched_with_a_call_outside_it(form, name):
    def only_rank_1(loaded, rank, name):
        return rank and work(loaded, rank, name)

    actors = form()
    with graph_of(actors, name, only_rank_1) as graph:
        early = start(actors[:1], lambda _index: work((1, None), 0, name))
        with pytest.raises(ChannelError, match="rank 0 is in a call outside that execution"):
            get(graph.execute((30, {})))
        late = start(actors[1:], lambda _index: work((1, None), 1, name))
        assert members.ray.get(early + late, timeout=SECONDS) == right(1)


def hear_of_the_recv(_index, name):
    eventually(lambda: groups._memberships[name].pairing._peers[1].stuck_at == 0)


@pytest.mark.parametrize("size", [2, 3])
def test_a_late_step_does_not_join_a_collective_that_has_been_given_up(form, name, size):
    actors = form(size=size)
    with graph_of(actors, name) as graph:
        received = start(actors[1:2], receive, name)  # it holds up that actor's step
        on(actors[:1], hear_of_the_recv, name)
        with pytest.raises(ChannelError, match="rank 1 is in a call outside that execution"):
            get(graph.execute((2, {})))
        on(actors[:1], lambda _index: send(5, name))
        assert members.ray.get(received, timeout=SECONDS) == [5]
        assert get(graph.execute((30, {}))) == right(30, size)


def test_a_graph_that_stops_frees_a_step_that_waits_for_a_call(form, name, gate):
    def only_rank_1(loaded, rank, name):
        if rank:
            gate.pass_through()
            note_error(loaded, rank, name)

    actors = form()
    with InputNode() as order:
        outputs = [it.apply.bind(only_rank_1, order, rank, name) for rank, it in enumerate(actors)]
    with MultiOutputNode(outputs).compile(teardown_timeout=0) as graph:
        graph.execute(0)
        gate.wait_until_reached()
        gate.open()
        graph.teardown()
    assert (
        "the graph has stopped"
        in on(actors[1:], lambda i: eventually(has_error) and pop_error(i))[0]
    )
    assert on(actors, add, name) == [3, 3]


def has_error():
    return bool(errors)
