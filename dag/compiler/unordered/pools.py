"""Groups the replicated steps into pools, and moves the built-in tasks that do not fit there."""

from collections import defaultdict
from collections.abc import Iterator

from ...errors import CompileError
from ...nodes.base import upstream_first
from ..bindings import Binder
from ..cycles import Partition
from ..mailbox import Kind, Lag
from .tasks import (
    EXECUTION,
    Guards,
    Network,
    Output,
    Pool,
    Scope,
    Site,
    Source,
    Task,
    once_only,
    parts_of,
)

_STEPS = (Kind.CALL, Kind.OPEN)


def form_pools(network: Network, binder: Binder) -> None:
    steps = [task for task in network.tasks if task.kind in _STEPS and _replicas_of(task)]
    if not steps:
        return
    index_of = {task.site: index for index, task in enumerate(steps)}
    groups, indirect = Partition(len(steps)), set[Task]()
    for index, step in enumerate(steps):
        for maker, is_direct in _makers(step):
            if _replicas_of(maker) is _replicas_of(step):
                groups.merge(index, index_of[maker.site])
                indirect.update(() if is_direct else [step])
    members = defaultdict(list)
    for index, step in enumerate(steps):
        members[groups.find(index)].append(step)
    for own in members.values():
        pool = _pool_of(own, indirect.isdisjoint(own), binder)
        network.pools[pool.party] = pool
    _move_built_ins(network, binder)
    _await_shared_turns(network, binder)


def _replicas_of(task: Task) -> object:
    return None if task.site is None else task.site.replicas


def arguments_of(step: Task) -> list[Source]:
    """Its iterators' streams included."""
    return [*step.sources(), *(one for task in step.iterators for one in task.sources())]


def _makers(step: Task) -> Iterator[tuple[Task, bool]]:
    """The steps whose values it gets as they are, and whether no state or cond is in between."""
    arguments = arguments_of(step)
    for source in upstream_first(arguments, parts_of):
        if not isinstance(source, Output):
            continue
        task = source.task
        if task.kind in _STEPS or (task.kind is Kind.ADVANCE and task.scope.kind == "generator"):
            yield task, source in arguments


def _pool_of(steps: list[Task], is_direct: bool, binder: Binder) -> Pool:
    first = steps[0]
    assert first.site is not None
    takes_items = is_direct and all(
        step.kind is Kind.CALL and step.scope is first.scope for step in steps
    )
    scope = first.scope if takes_items else EXECUTION
    guards = _common_guards(steps)
    key = first.site.key
    if key is not None and key.scope not in (EXECUTION, scope):
        raise CompileError(
            f"the key of {first} is a stream, but one replica must run it for a whole execution, "
            "since it is a generator, keeps a loop's state, or shares values with such a step; "
            "use a single value as the key"
        )
    party, replicas = binder.add_pool(first.site.replicas)
    for step in steps:
        assert step.site is not None
        step.site.party = party
    guards = once_only(guards) if scope is EXECUTION else guards
    return Pool(party, replicas, steps, scope, guards, key, _limited_loop(steps))


def _common_guards(steps: list[Task]) -> Guards:
    guards = steps[0].guards
    for step in steps:
        pairs = zip(guards, step.guards, strict=False)
        guards = tuple(one for one, other in pairs if one is other)
    return guards


def _limited_loop(steps: list[Task]) -> Scope | None:
    scope = steps[0].scope
    is_inside = all(step.scope is scope and step.kind is Kind.CALL for step in steps)
    return scope if is_inside and scope.max_active else None


def _move_built_ins(network: Network, binder: Binder) -> None:
    """They were given the site of the step whose value they take."""
    staying: set[Task] = set()
    moved: dict[Site, Site] = defaultdict(Site)
    for task in list(network.tasks):
        if task.site is None or task.site.replicas is None:
            continue
        site, pool = task.site, network.pools[task.site.party or 0]
        if _stays(task, pool, staying):
            staying.add(task)
            continue
        task.site = moved[site]
        for position, (other, lag) in enumerate(task.follows):
            if lag is Lag.END and other in staying:  # only all the calls together have an end
                task.follows[position] = _add_end(network, binder, other, task.site), lag


def _await_shared_turns(network: Network, binder: Binder) -> None:
    """A call of one turn does not tell the loop's leader of its end. So some task of the loop must
    wait for it, or the execution would give up its place while the step runs."""
    entries = {task.loop: task for task in network.tasks if task.kind is Kind.ENTER}
    awaited = {
        source.task
        for task in network.tasks
        for source in (*task.sources(), *task.after)
        if isinstance(source, Output) and not task.is_template
        if (task.loop, task.guards) == (source.task.loop, source.guards)
    }
    for pool in network.pools.values():
        for step in pool.steps if pool.takes_items else ():
            if step.loop is not None and step.loop.max_active and step not in awaited:
                _add_end(network, binder, step, entries[step.loop].site)


def _add_end(network: Network, binder: Binder, task: Task, site: Site | None) -> Task:
    """It runs there after each item of the task."""
    label = f"end of {task.label}"
    end = Task(Kind.FORWARD, label, task.line, task.scope, task.guards, task.loop, site)
    end.args, end.after = (binder.constant(None, label),), [Output(task)]
    network.tasks.append(end)
    return end


def _stays(task: Task, pool: Pool, staying: set[Task]) -> bool:
    if task.kind is Kind.ENTER and task.loop is not None and task.loop.max_active:
        return False  # one process counts the places
    if pool.loop is not None and not pool.takes_items:
        return _stays_in_limited_loop(task, pool, staying)
    if not pool.takes_items or task.kind is Kind.CALL:
        return True
    is_of_one_item = task.is_template and task.scope is pool.scope
    return is_of_one_item and all(
        isinstance(source, Output) and source.task in staying for source in task.sources()
    )


def _stays_in_limited_loop(task: Task, pool: Pool, staying: set[Task]) -> bool:
    """If the loop is left, the pool has no call or is sent nothing more. So only what stops with
    the loop can stay, and what follows from a fold that keeps it from being left."""
    if task.kind is Kind.EMIT:
        return task.partner in staying
    if task.kind in (Kind.COLLECT, Kind.LAST) and task.guards != pool.guards:
        return False
    makers = [source.task for source in task.sources() if isinstance(source, Output)]
    return pool.loop in (task.scope, task.loop) or not staying.isdisjoint(makers)
