"""Proves a Plan sound before anything is allocated for it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ..errors import CompileError
from .flow import DRIVER
from .plan import (
    CLOCK,
    ActorPlan,
    Await,
    CollectiveOp,
    Compute,
    Free,
    Plan,
    Read,
    Receive,
    Send,
    Write,
)

#: With one buffer to each channel, the second execution meets every wait that a later one can.
_EXECUTIONS = 2


def check(plan: Plan) -> None:
    for actor in plan.actors:
        _check_slots(actor)
    waits = _waits(plan)
    _check_ends(plan, waits)
    _simulate(plan, waits)


def _check_slots(actor: ActorPlan) -> None:
    filled, arriving = set(actor.constants), set[int]()
    for operation in actor.operations:
        if isinstance(operation, Read):
            (arriving if isinstance(operation, Receive) else filled).add(operation.slot)
        elif isinstance(operation, Free):
            filled.difference_update(operation.slots)
        elif not isinstance(operation, (Await, Compute, Write)):
            raise CompileError(f"invalid plan: {actor.name} has no mailbox for `{operation}`")
        elif not (arriving if isinstance(operation, Await) else filled).issuperset(
            operation.uses if isinstance(operation, Compute) else (operation.slot,)
        ):
            raise CompileError(f"invalid plan: {actor.name} has no value for `{operation}`")
        elif isinstance(operation, Compute):
            filled.update(operation.fills)
        elif isinstance(operation, Await):
            filled.add(operation.slot)


class _Wait(NamedTuple):
    """A read or a write of a channel, or with no channel, a collective."""

    is_write: bool
    channel: int | None
    #: For a rendezvous: what all its parties agree on, and how many they are.
    rendezvous: tuple[object, int] | None = None


_Threads = list[tuple[int, list[_Wait]]]


def _waits(plan: Plan) -> _Threads:
    """Each thread of control, with its party. Results are drained independently."""
    inputs = (CLOCK, *plan.driver.inputs.values())
    threads = [(DRIVER, [_Wait(True, channel) for channel in inputs])]
    threads += [(DRIVER, [_Wait(False, channel)]) for channel in plan.driver.results]
    for party, actor in enumerate(plan.actors, start=1):
        waits = [_Wait(False, CLOCK)]
        for op in actor.operations:
            if isinstance(op, CollectiveOp):
                call = op.group, op.method, op.op, op.root, len(op.results)
                waits.append(_Wait(False, None, (call, len(plan.groups[op.group].members))))
            elif isinstance(op, (Send, Receive)):
                parties = 1 + len(plan.channels[op.channel].route.readers)
                waits.append(_Wait(isinstance(op, Send), op.channel, (op.channel, parties)))
            elif isinstance(op, (Read, Write)):
                waits.append(_Wait(isinstance(op, Write), op.channel))
        threads.append((party, waits))
    return threads


def _check_ends(plan: Plan, threads: _Threads) -> None:
    ends = Counter((party, w.is_write, w.channel) for party, waits in threads for w in waits)
    for channel in plan.channels:
        if not channel.is_aside:
            route = channel.route
            ends[route.writer, True, route.id] -= 1
            ends.subtract((reader, False, route.id) for reader in route.readers)
    for (party, is_write, number), excess in ends.items():
        if excess and number is not None:
            raise CompileError(
                f"invalid plan: {plan.party_name(party)} {'writes' if is_write else 'reads'} "
                f"channel {number} too {'often' if excess > 0 else 'seldom'}"
            )


def _simulate(plan: Plan, threads: _Threads) -> None:
    """Run with one buffer to each channel, and none to a communicator. More buffers only allow
    more, so they are safe too."""
    written = [0] * len(plan.channels)
    unread = [0] * len(plan.channels)
    progress = [0] * len(threads)
    blocked: dict[object, list[int]] = defaultdict(list)
    runnable = list(range(len(threads)))
    while runnable:
        thread = runnable.pop()
        waits = threads[thread][1]
        while progress[thread] < _EXECUTIONS * len(waits):
            execution, position = divmod(progress[thread], len(waits))
            is_write, channel, rendezvous = waits[position]
            if rendezvous is not None:
                blocked[rendezvous].append(thread)
                if len(blocked[rendezvous]) == rendezvous[1]:
                    for arrived in blocked.pop(rendezvous):
                        progress[arrived] += 1
                        runnable.append(arrived)
                break
            assert channel is not None
            if unread[channel] if is_write else written[channel] <= execution:
                blocked[channel].append(thread)
                break
            written[channel] += is_write
            unread[channel] += len(plan.channels[channel].route.readers) if is_write else -1
            progress[thread] += 1
            if is_write or not unread[channel]:
                runnable.extend(blocked.pop(channel, ()))
    stuck = [
        _describe(plan, threads[thread], progress[thread])
        for waiting in blocked.values()
        for thread in waiting
    ]
    if stuck:
        raise CompileError(f"invalid plan: it would deadlock, as {'; '.join(stuck[:6])}")


def _describe(plan: Plan, thread: tuple[int, list[_Wait]], progress: int) -> str:
    party, waits = thread
    channel = waits[progress % len(waits)].channel
    what = "a collective" if channel is None else plan.channels[channel].label
    return f"{plan.party_name(party)} waits on {what}"
