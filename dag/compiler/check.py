"""Proves a Plan sound before anything is allocated for it."""

from collections import Counter, defaultdict

from ..errors import CompileError
from .flow import DRIVER
from .plan import CLOCK, ActorPlan, Compute, Free, Plan, Read, Write

#: With one buffer to each channel, the second execution meets every wait that a later one can.
_EXECUTIONS = 2


def check(plan: Plan) -> None:
    for actor in plan.actors:
        _check_slots(actor)
    transfers = _transfers(plan)
    _check_ends(plan, transfers)
    _simulate(plan, transfers)


def _check_slots(actor: ActorPlan) -> None:
    filled = set(actor.constants)
    for operation in actor.operations:
        if isinstance(operation, Read):
            filled.add(operation.slot)
        elif isinstance(operation, Free):
            filled.difference_update(operation.slots)
        elif not filled.issuperset(
            operation.uses if isinstance(operation, Compute) else (operation.slot,)
        ):
            raise CompileError(f"invalid plan: {actor.name} has no value for `{operation}`")
        elif isinstance(operation, Compute):
            filled.update(operation.fills)


#: (is a write, channel)
_Transfer = tuple[bool, int]


def _transfers(plan: Plan) -> list[tuple[int, list[_Transfer]]]:
    """Each thread of control, with its party. Results are drained independently."""
    threads = [(DRIVER, [(True, channel) for channel in (CLOCK, *plan.driver.inputs.values())])]
    threads += [(DRIVER, [(False, channel)]) for channel in plan.driver.results]
    for party, actor in enumerate(plan.actors, start=1):
        moves = [op for op in actor.operations if isinstance(op, (Read, Write))]
        threads.append(
            (party, [(False, CLOCK), *((type(op) is Write, op.channel) for op in moves)])
        )
    return threads


def _check_ends(plan: Plan, threads: list[tuple[int, list[_Transfer]]]) -> None:
    ends = Counter((party, *transfer) for party, transfers in threads for transfer in transfers)
    for channel in plan.channels:
        route = channel.route
        ends[route.writer, True, route.id] -= 1
        ends.subtract((reader, False, route.id) for reader in route.readers)
    for (party, is_write, number), excess in ends.items():
        if excess:
            raise CompileError(
                f"invalid plan: {plan.party_name(party)} {'writes' if is_write else 'reads'} "
                f"channel {number} too {'often' if excess > 0 else 'seldom'}"
            )


def _simulate(plan: Plan, threads: list[tuple[int, list[_Transfer]]]) -> None:
    """Run with one buffer to each channel. More buffers only allow more, so they are safe too."""
    written = [0] * len(plan.channels)
    unread = [0] * len(plan.channels)
    progress = [0] * len(threads)
    blocked: dict[int, list[int]] = defaultdict(list)
    runnable = list(range(len(threads)))
    while runnable:
        thread = runnable.pop()
        transfers = threads[thread][1]
        while progress[thread] < _EXECUTIONS * len(transfers):
            execution, position = divmod(progress[thread], len(transfers))
            is_write, channel = transfers[position]
            if unread[channel] if is_write else written[channel] <= execution:
                blocked[channel].append(thread)
                break
            written[channel] += is_write
            unread[channel] += len(plan.channels[channel].route.readers) if is_write else -1
            progress[thread] += 1
            if is_write or not unread[channel]:
                runnable.extend(blocked.pop(channel, ()))
    stuck = [
        f"{plan.party_name(threads[thread][0])} waits on {plan.channels[channel].label}"
        for channel, waiting in blocked.items()
        for thread in waiting
    ]
    if stuck:
        raise CompileError(f"invalid plan: it would deadlock, as {'; '.join(stuck[:6])}")
