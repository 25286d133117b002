"""Schedules, run in simulated time by an interpreter that shares no code with the compiler's own
check. A send returns only when its receive has begun, and they are matched as a communicator
matches them: by group and peer, in order, whatever their channel."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from tensorwire.dag import CompileError, InputNode, MultiOutputNode, allreduce, broadcast
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tensorwire.dag.compiler.check import check
from tensorwire.dag.compiler.plan import CollectiveOp, Compute, Read, Receive, Send, Write
from tests.accelerators.test_placement import CPU, GPU0, GPU1, GPU2
from tests.dag.helpers import repeat
from tests.dag.test_compiler import plan_of, step, with_operations


def waits_of(plan, party, cost):
    """One execution, as (what to wait for, its key, what must agree, how long it takes)."""
    for op in plan.actors[party - 1].operations:
        if isinstance(op, CollectiveOp):
            yield "rendezvous", (op.group, plan.groups[op.group].members), op.label, cost(op.label)
        elif isinstance(op, Compute):
            yield "work", None, None, cost(op.label)
        elif isinstance(op, (Read, Write)):
            route = plan.channels[op.channel].route
            if isinstance(op, (Send, Receive)):
                for reader in route.readers if isinstance(op, Send) else (party,):
                    key = plan.channels[op.channel].type.group, (route.writer, reader)
                    yield "rendezvous", key, op.channel, 0
            elif isinstance(op, Write):
                yield from (("put", (route.id, r), None, 0) for r in route.readers if r)
            elif route.writer:
                yield "take", (route.id, party), None, 0


def finishing_time(plan, cost=lambda _: 1, executions=1):
    """None if it deadlocks. A channel holds one message."""
    parties = range(1, len(plan.actors) + 1)
    left = {party: list(waits_of(plan, party, cost))[::-1] * executions for party in parties}
    now, queued, emptied = dict.fromkeys(parties, 0), {}, defaultdict(int)

    def advance(party):
        kind, key, label, duration = left[party][-1]
        together = key[1] if kind == "rendezvous" else (party,)
        if any(not left[p] or left[p][-1][:2] != (kind, key) for p in together):
            return False
        if kind in ("put", "take") and (key in queued) == (kind == "put"):
            return False
        assert all(left[p][-1][2] == label for p in together), "the wrong transfers were matched"
        time = max(now[p] for p in together) + duration
        if kind == "put":
            time = queued[key] = max(time, emptied[key])
        elif kind == "take":
            time = emptied[key] = max(time, queued.pop(key))
        for member in together:
            now[member] = time
            left[member].pop()
        return True

    while sum(advance(party) for party in parties if left[party]):
        pass
    return None if any(left.values()) else max(now.values())


def random_plan(rng):
    names, values, steps = "ABCDE"[: rng.randint(2, 5)], [], []
    with InputNode() as inp:
        for index in range(rng.randint(2, 25)):
            latest = {node._actor: node for node in rng.sample(values, len(values))}
            if len(latest) > 1 and rng.random() < 0.25:
                inputs = rng.sample(list(latest.values()), rng.randint(2, len(latest)))
                made = rng.choice([allreduce, broadcast]).bind(inputs)
            else:
                args = rng.sample([inp, *values], min(rng.randint(0, 3), len(values) + 1))
                made = [step(rng.choice(names), f"s{index}", *args)]
            if steps and rng.random() < 0.15:
                made[0].after(rng.choice(steps))
            for node in made:
                node.with_tensor_transport(rng.choice(["nccl", "nccl", "auto", "shm"]))
            values += made
            steps.append(made[0])
    flow, _ = trace(MultiOutputNode(rng.sample(values, 2)), [node._call for node in steps])
    choices = rng.choice([[CPU], [GPU0, GPU1, GPU2], [CPU, GPU0, GPU1]])
    return make_plan(flow, [CPU, *(rng.choice(choices) for _ in flow.actors)], Sizing())


@pytest.mark.parametrize("seeds", [range(300), repeat(range(300, 1500))], ids=str)
def test_no_random_graph_deadlocks_with_rendezvous_sends(seeds):
    kinds = set()
    for seed in seeds:
        plan = random_plan(random.Random(seed))
        assert finishing_time(plan, executions=3) is not None, f"seed {seed}\n{plan}"
        kinds.update(type(op) for actor in plan.actors for op in actor.operations)
    assert kinds >= {Send, Receive, CollectiveOp, Read, Write}


def exchange():
    with InputNode() as inp:
        a, b = (step(name, "f", inp).with_tensor_transport("nccl") for name in "AB")
        return MultiOutputNode([step("A", "g", b), step("B", "g", a)])


def test_both_simulations_see_the_deadlock_of_sending_first_on_both_sides():
    def send_first(operations):
        send = next(op for op in operations if isinstance(op, Send))
        first = next(i for i, op in enumerate(operations) if isinstance(op, (Send, Receive)))
        operations.remove(send)
        return [*operations[:first], send, *operations[first:]]

    plan = plan_of(exchange())
    assert finishing_time(plan) == 2
    broken = with_operations(with_operations(plan, 1, send_first), 2, send_first)
    assert finishing_time(broken) is None
    with pytest.raises(CompileError, match="would deadlock"):
        check(broken)


def test_the_check_sees_members_that_disagree_on_a_collective():
    with InputNode() as inp:
        plan = plan_of(allreduce.bind([step(name, "f", inp) for name in "AB"])[0])
    changed = with_operations(
        plan,
        2,
        lambda ops: [replace(o, op=None) if isinstance(o, CollectiveOp) else o for o in ops],
    )
    with pytest.raises(CompileError, match="waits on a collective"):
        check(changed)


def one_f_one_b(stages, batches, rng):
    """Bound in a random one of the orders that give each stage its 1F1B sequence."""
    todo = []
    for stage in range(stages):
        warm = min(stages - stage - 1, batches)
        order = [("F", batch) for batch in range(warm)]
        for batch in range(batches):
            order += [("F", batch + warm)] * (batch + warm < batches) + [("B", batch)]
        todo.append(order)
    bound = {}
    with InputNode() as inp:
        while any(todo):
            stage = rng.choice([stage for stage in range(stages) if todo[stage]])
            kind, batch = todo[stage][0]
            source = ("F", stage - 1) if kind == "F" else ("B", stage + 1)
            source = ("F", stage) if source == ("B", stages) else source
            value = inp if source == ("F", -1) else bound.get((*source, batch))
            if value is not None:
                node = step(f"S{stage}", kind, value).with_tensor_transport("nccl")
                bound[kind, stage, batch] = node
                todo[stage].pop(0)
    return MultiOutputNode([bound["B", 0, batch] for batch in range(batches)])


@pytest.mark.parametrize(("forward", "backward"), [(1, 1), (1, 2), (2, 7)])
@pytest.mark.parametrize(
    ("stages", "batches"), [(2, 2), (2, 8), (3, 5), (4, 2), (4, 8), repeat(8, 32)]
)
def test_1f1b_keeps_its_textbook_bubble(stages, batches, forward, backward):
    for seed in range(5):
        plan = plan_of(one_f_one_b(stages, batches, random.Random(seed)))
        assert len(plan.groups) == 1
        time = finishing_time(plan, lambda label: forward if label.endswith("F") else backward)
        bubble = time - batches * (forward + backward)
        assert bubble == (stages - 1) * (forward + backward)
