"""Sends values into pools. Each goes through a gate: a FORWARD that waits for the route."""

from ..bindings import Binder
from ..flow import DONE, DRIVER
from ..mailbox import Kind
from .tasks import EXECUTION, Input, Made, Network, Output, Pool, Site, Source, Task


class Gates:
    """It adds them to the network's tasks, for the placer to connect."""

    def __init__(self, network: Network, binder: Binder) -> None:
        self._network, self._binder = network, binder
        self._gates: dict[tuple[Source, bool, Pool], Output] = {}

    def into_execution(self, made: Made, pool: Pool) -> Made:
        """For a pool that has one call in an execution. A stream stays a stream."""
        if isinstance(made, Input):
            party = pool.chooser  # the driver would have to wait for the route
        else:
            party, maker = made.task.party, self._network.pools.get(made.task.party)
            if maker is not None and maker.window and maker.window.task.party != pool.party:
                party = maker.window.task.party  # where the stream has its end and its credit
        if party == DRIVER or (isinstance(made, Output) and made.task.party == pool.party):
            return made
        is_done = isinstance(made, Output) and made.part == DONE
        return self._gate(Output(made.task) if is_done else made, is_done, pool, party)  # type: ignore[union-attr]

    def into_item(self, source: Source, is_done: bool, pool: Pool) -> Output:
        """For a pool that has a call for each item. Even a single value is sent with each."""
        party = pool.chooser
        if isinstance(source, Output) and (site := source.task.site) is not None:
            maker = self._network.pools.get(site.party or DRIVER)
            party = party if maker is not None and maker.takes_items else site.party or party
        return self._gate(source, is_done, pool, party)

    def _gate(self, source: Source, is_done: bool, pool: Pool, party: int) -> Output:
        if (key := (source, is_done, pool)) in self._gates:
            return self._gates[key]
        scope = pool.scope if pool.takes_items else source.scope
        guards = (*pool.guards, *(one for one in source.guards if one not in pool.guards))
        label = f"end of {source.label}" if is_done else source.label
        # One that waits for a route must close with the loop, as that route may then never come.
        loop = pool.loop or (source.task.loop if isinstance(source, Output) else None)
        place = scope, guards, loop if scope is EXECUTION else None, Site(party)
        task = Task(Kind.FORWARD, label, pool.steps[0].line, *place, pool=pool, party=party)
        task.args = (self._binder.constant(None, label) if is_done else source,)
        task.after = [source] if is_done else []
        self._network.tasks.append(task)
        self._gates[key] = Output(task)
        pool.may_wait |= self._may_be_late(source, pool)
        return self._gates[key]

    def _may_be_late(self, source: Source, pool: Pool) -> bool:
        if isinstance(source, Input) or source == pool.route or source in pool.awaited:
            return False
        chooser = self._network.pools.get(pool.chooser)
        return chooser is None or source != chooser.route

    def add_windows(self) -> None:
        """Once every task is connected."""
        pools = self._network.pools
        readers = [
            t for t in self._network.tasks if t.party not in pools or not pools[t.party].window
        ]
        for inlet in (*self._network.results, *(one for task in readers for one in task.inlets)):
            for made, offset in list(inlet.feeds):
                pool = pools.get(made.task.party) if isinstance(made, Output) else None
                if pool is not None and pool.window and (pool.window, offset) not in inlet.feeds:
                    inlet.feeds.append((pool.window, offset))
