"""Says which process chooses the replica for each pool, and what it waits for first."""

from collections.abc import Callable

from ...nodes.base import upstream_first
from ..flow import DRIVER
from ..mailbox import Kind
from .homes import Homes
from .pools import arguments_of
from .tasks import (
    EXECUTION,
    Input,
    Merged,
    Network,
    Output,
    Pool,
    Site,
    Source,
    State,
    Task,
    is_prefix,
    once_only,
    parts_of,
)


def add_choosers(network: Network, homes: Homes) -> None:
    """In the order of their first steps, so a pool's chooser has its own already."""
    position = {task: index for index, task in enumerate(network.tasks)}
    entries = {task.loop: task for task in network.tasks if task.kind is Kind.ENTER}
    for pool in sorted(network.pools.values(), key=lambda pool: position[pool.steps[0]]):
        _Chooser(network, homes, pool).add(entries.get(pool.loop))


class _Chooser:
    def __init__(self, network: Network, homes: Homes, pool: Pool) -> None:
        self._network, self._homes, self._pool = network, homes, pool

    def add(self, entry: Task | None) -> None:
        pool, first = self._pool, self._pool.steps[0]
        own = first.guards if pool.takes_items else once_only(first.guards)
        needed = [*arguments_of(first), *first.after]
        if own != pool.guards:  # its arguments may never be made
            needed = [own[len(pool.guards)].test]
        pool.can_start = own == pool.guards and first.scope is pool.scope and not first.iterators
        if not pool.takes_items:
            needed = [part for one in needed for part in _before_loop(one)]
        pool.can_start &= not any(map(self._is_later, needed))
        needed = [one for one in needed if not self._is_later(one)]
        pool.awaited = [
            one
            for one in needed
            if one.scope in (EXECUTION, pool.scope) and self._maker(one) is not None
        ]
        others: list[Source] = [guard.test for guard in reversed(pool.guards)]
        if entry is not None and not pool.takes_items:
            others.append(Output(entry))
            pool.awaited.append(Output(entry))
        keys = [] if pool.key is None else [pool.key]
        found = next(filter(None, map(self._maker, [*keys, *needed, *others])), None)
        if found is None and not (pool.takes_items or others) and _is_input(pool.key):
            return
        pool.chooser = self._fitting(found or self._homes.any_actor())
        self._add_tasks()

    def _is_later(self, source: Source) -> bool:
        """`after` may name a step that is bound later, or one of the pool's own."""
        maker = self._network.pools.get(self._maker(source) or DRIVER)
        if maker is None:
            return False
        order: Callable[[Task], int] = self._network.tasks.index
        return order(maker.steps[0]) >= order(self._pool.steps[0])

    def _maker(self, source: Source) -> int | None:
        """None if it needs only inputs and constants."""
        for one in upstream_first([source], _parts_of_floating):
            if isinstance(one, (Merged, State)):
                return self._homes.best(one) or self._homes.any_actor()
            if isinstance(one, Output) and one.task.site is not None:
                return one.task.site.party
        return None

    def _fitting(self, party: int) -> int:
        """A pool can choose only if it is sure to have a call whenever this one needs one."""
        pool, pools = self._pool, self._network.pools
        while (other := pools.get(party)) is not None:
            fits = is_prefix(other.guards, pool.guards) and other.loop in (None, pool.loop)
            if other.takes_items:
                is_as_often = once_only(other.guards) == once_only(pool.guards)
                fits = fits and other.scope is pool.scope and is_as_often
            if fits and other is not pool:
                break
            party = other.chooser or self._homes.any_actor()
        return party

    def _add_tasks(self) -> None:
        pool, first = self._pool, self._pool.steps[0]
        loop = None if pool.takes_items else pool.loop
        place = first.line, pool.scope, pool.guards, loop, Site(pool.chooser)
        pool.choice = choice = Task(Kind.CHOOSE, f"replica for {first.label}", *place, pool=pool)
        choice.after = list(pool.awaited)
        if pool.key is not None:
            key = Task(Kind.KEY, f"key of {first.label}", *place, args=(pool.key,))
            key.after = _iterated(pool)
            self._network.tasks.append(key)
            choice.args = (Output(key),)
        choice.after += _iterated(pool)
        self._network.tasks.append(choice)
        if pool.takes_items:
            other = self._network.pools.get(pool.chooser)
            head = other.window.task if other is not None and other.window else choice
            pool.window = Output(head, head.returns)
            head.returns += 1


def _before_loop(source: Source) -> list[Source]:
    """What a state starts from. A loop's own tasks give nothing if it is left before they run."""
    if not isinstance(source, State):
        return [source]
    initial = source.initial
    is_own = isinstance(initial, Output) and initial.task.loop is source.scope
    return parts_of(initial) if is_own else [initial]


def _iterated(pool: Pool) -> list[Source]:
    """Something that has an item for each call, unless the guards or a loop's turns do."""
    first = pool.steps[0]
    tests = [guard.test for guard in first.guards[len(pool.guards) :][:1]]
    candidates = [*pool.awaited, *tests, *([pool.key] if pool.key else [])]
    return [one for one in candidates if one.scope is pool.scope is not EXECUTION][:1]


def _parts_of_floating(source: Source) -> list[Source]:
    is_floating = isinstance(source, Output) and source.task.site is None
    return source.task.sources() if is_floating else []  # type: ignore[union-attr]


def _is_input(key: Source | None) -> bool:
    return key is None or isinstance(key, Input)
