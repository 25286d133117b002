"""Works out the tables of `Stops`."""

from collections.abc import Mapping

from ..flow import DRIVER
from ..mailbox import Kind, Lag
from ..stops import COND, STAYS, Address, ScopeStops, Stops
from .tasks import EXECUTION, Network, Output, Scope, Task


def scope_left_by(task: Task) -> Scope | None:
    """The stream that it is an exit of, if any."""
    if task.kind is Kind.ADVANCE:
        return task.scope.parents[0] if task.scope.parents else None
    return task.scope if task.kind in (Kind.ITERATOR, Kind.COLLECT, Kind.LAST) else None


def find_stops(network: Network, address: Mapping[Task, Address]) -> Stops:
    scopes = [ScopeStops() for _ in network.scopes]
    for scope in network.scopes:
        for parent in scope.parents:
            scopes[parent.number].children.append(scope.number)
            if scope.kind == "cond":
                scopes[scope.number].sources.append(parent.number)
                scopes[scope.number].entries.append((COND, scope.number))
                scopes[parent.number].exits.add((COND, scope.number))
    scope_of, needs, openers = {}, {}, {}
    for task in network.tasks:
        block, own = address[task], scopes[task.scope.number]
        scope_of[block] = task.scope.number
        needs[block] = [address[other] for other in task.waits_for(with_back_edges=True)]
        own.blocks.append(block)
        if (left := scope_left_by(task)) is not None:
            scopes[left.number].exits.add(block)
        if task.scope is EXECUTION and task.loop is not None:
            scopes[task.loop.number].openers.append(block)
        if task.kind is Kind.ADVANCE:
            opener = task.args[0].feeds[0][0].task
            needs[block].remove(address[opener])
            openers[block] = address[opener]
            if left is None:
                own.openers.append(address[opener])
                own.entries += [address[iterator] for iterator in opener.iterators]
            else:
                own.entries.append(block)
        elif task.kind is Kind.ITERATOR:
            assert task.partner is not None
            own.owners.append(address[task.partner])
            if task.partner.kind is Kind.ADVANCE:
                own.children.append(task.partner.scope.number)
        awaited = [other for other, lag in task.follows if lag is Lag.END and task.partner is None]
        for other in [*awaited, task] if task.is_effect else awaited:
            # A source and the steps of a loop have done all that is asked when the stream closes.
            if other.scope is not EXECUTION and other.kind is not Kind.ADVANCE and not other.loop:
                scopes[other.scope.number].exits.add(STAYS)
    for joint in network.joints:
        first, *others = (address[task] for task in joint.tasks)
        needs[first] += others
        for block in others:
            needs[block].append(first)
    for port, inlet in enumerate(network.results):
        scope_of[DRIVER, port] = inlet.scope.number
        writers = [made.task for made, _ in inlet.feeds if isinstance(made, Output)]
        needs[DRIVER, port] = [address[task] for task in writers]
        if inlet.scope is not EXECUTION:
            scopes[inlet.scope.number].exits.add((DRIVER, port))
    return Stops(scopes, scope_of, needs, openers, _exits_behind_choices(network, address))


def _exits_behind_choices(
    network: Network, address: Mapping[Task, Address]
) -> dict[Address, list[Address]]:
    """A pool in a branch that is not chosen has no call, so its chooser leaves on its behalf."""
    behind: dict[Address, list[Address]] = {}
    for task in network.tasks:
        pool, may_leave = network.pools.get(task.party), task.kind is Kind.CHOOSE
        if pool is not None and pool.choice is not None and (may_leave or scope_left_by(task)):
            behind.setdefault(address[pool.choice], []).append(address[task])
    return behind
