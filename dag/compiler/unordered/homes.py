"""Chooses an actor for the built-in tasks whose arguments come from no one step."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from .tasks import (
    Input,
    Network,
    Output,
    Pool,
    Source,
    State,
    Task,
    is_prefix,
    parts_of,
    sources_in,
)


class Homes:
    """Knows which actors make a value, looking through states, conds and floating templates."""

    def __init__(self, network: Network, any_actor: Callable[[], int]) -> None:
        self._pools, self.any_actor = network.pools, any_actor
        pending = [source for task in network.tasks for source in _used_by(task)]
        pending += sources_in(list(network.outputs))
        users: dict[Source, list[Source]] = defaultdict(list)
        #: At most two each, which is enough to tell one from several.
        self._parties: dict[Source, list[int]] = {}
        changed: list[Source] = []
        while pending:
            source = pending.pop()
            if source in self._parties:
                continue
            self._parties[source] = []
            if isinstance(source, Output) and source.task.site is not None:
                if source.task.site.party is not None:
                    self._parties[source].append(source.task.site.party)
                    changed.append(source)
                continue
            for part in parts_of(source):
                users[part].append(source)
                pending.append(part)
        for source in changed:
            for user in users[source]:
                known = self._parties[user]
                merged = list(dict.fromkeys([*known, *self._parties[source]]))[:2]
                if merged != known:
                    self._parties[user] = merged
                    changed.append(user)

    def only(self, source: Source) -> int | None:
        parties = self._parties.get(source, [])
        if len(parties) != 1:
            return None
        pool = self._pools.get(parties[0])
        is_there = pool is None or isinstance(source, Output) or _hosts(pool, source)
        return parties[0] if is_there else None

    def best(self, source: Source, guest: Task | None = None) -> int | None:
        """A state's later values outnumber its first. A pool is chosen only for a `guest` that it
        is sure to have a call for."""
        for one in (source.next, source) if isinstance(source, State) else (source,):
            for party in self._parties.get(one, ()):
                if (pool := self._pools.get(party)) is None or (guest and _hosts(pool, guest)):
                    return party
        return None

    def for_template(self, template: Task) -> int:
        """Where a floating template runs if the driver reads it."""
        tests = [guard.test for guard in reversed(template.guards)]
        turn = [] if template.scope.turn is None else [template.scope.turn]
        parties = (self.best(one, template) for one in [*template.sources(), *tests, *turn])
        return next(filter(None, parties), None) or self.any_actor()


def _hosts(pool: Pool, guest: Task | Source) -> bool:
    """A call of one item cannot hold a loop's state."""
    is_sure = is_prefix(pool.guards, guest.guards) and pool.loop in (None, guest.scope)
    return is_sure and not pool.takes_items


def choose_sites(network: Network, any_actor: Callable[[], int]) -> Homes:
    homes = Homes(network, any_actor)
    tasks = [(task, task.site) for task in network.tasks if task.site is not None]
    for _, site in tasks:
        if site.party is None and site.near is not None:
            site.party = homes.best(site.near) or site.otherwise
    # First beside the earliest reader, and then backwards along chains of built-in tasks.
    for task, site in (*tasks, *reversed(tasks)):
        for source in () if site.party in network.pools else _used_by(task):
            if isinstance(source, Output) and (made_at := source.task.site) is not None:
                made_at.party = made_at.party or site.party
    for _, site in tasks:
        site.party = site.party or any_actor()
    return Homes(network, any_actor)


def _used_by(task: Task) -> Iterator[Source]:
    yield from (source for source in task.sources() if not isinstance(source, Input))
    yield from task.after
    yield from (guard.test for guard in task.guards)
    if task.site is not None and task.site.key is not None:
        yield task.site.key
    if task.scope.turn is not None:
        yield task.scope.turn
