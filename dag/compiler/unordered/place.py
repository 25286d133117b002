"""Puts every task on an actor, with a port for each value that it waits for."""

from dataclasses import replace
from typing import Any

from ...nodes.patterns import Pattern, leaves, replace_leaves
from ..bindings import Binder
from ..flow import DONE, DRIVER, Fixed
from ..mailbox import Kind, PortMode
from .choosers import add_choosers
from .gates import Gates
from .homes import choose_sites
from .tasks import (
    EXECUTION,
    START,
    Guard,
    Guards,
    Inlet,
    Input,
    Made,
    Merged,
    Network,
    Output,
    Site,
    Source,
    State,
    Task,
    once_only,
)


def place(network: Network, binder: Binder) -> None:
    """Afterwards the network has copies in place of its templates."""
    _Placer(network, binder).run()


class _Placer:
    def __init__(self, network: Network, binder: Binder) -> None:
        self._network = network
        self._binder = binder
        self._homes = choose_sites(network, binder.any_actor)
        add_choosers(network, self._homes)
        self._gates = Gates(network, binder)
        self._copies: dict[tuple[Task, int, bool], Task] = {}
        #: The template that sends a value into a branch. A cond's result may be one already.
        self._forwards: dict[tuple[Source, Guard], Output] = {
            (task.args[0], task.guards[-1]): Output(task)
            for task in network.tasks
            if task.kind is Kind.FORWARD and task.is_template and task.site is not None
            if task.guards and Output(task) not in network.hints
        }

    def run(self) -> None:
        network = self._network
        network.tasks = [task for task in network.tasks if not task.is_template]
        for task in network.tasks:
            assert task.site is not None and task.site.party is not None
            task.party = task.site.party
        self._connect_driver()
        for task in network.tasks:  # which grows, as templates are copied
            self._connect(task)
        self._gates.add_windows()

    def _connect_driver(self) -> None:
        network = self._network

        def add(source: Source, mode: PortMode) -> Inlet:
            feeds = self._feeds(source, DRIVER, ())
            network.results.append(Inlet(source.label, source.scope, mode, feeds))
            return network.results[-1]

        singles: dict[Any, Inlet] = {
            leaf: add(leaf, PortMode.SINGLE)
            for leaf in dict.fromkeys(leaves(network.outputs))
            if isinstance(leaf, (Output, Merged)) and leaf.scope is EXECUTION
        }
        network.outputs = tuple(
            add(output, PortMode.ITEMS)
            if isinstance(output, Source) and output.scope is not EXECUTION
            else replace_leaves(output, lambda leaf: singles.get(leaf, leaf))
            for output in network.outputs
        )

    def _connect(self, task: Task) -> None:
        def argument(pattern: Pattern) -> Pattern:
            inlets: dict[Any, Inlet] = {
                leaf: self._add_inlet(task, leaf, self._feeds(leaf, task.party, task.guards))
                for leaf in dict.fromkeys(leaves([pattern]))
                if not isinstance(leaf, (Fixed, Task))
            }
            for inlet in inlets.values():
                inlet.is_taken = True
            return replace_leaves(pattern, lambda leaf: inlets.get(leaf, leaf))

        self._add_guards(task)
        key, task.args = (task.args, ()) if task.kind is Kind.CHOOSE else ((), task.args)
        task.args = tuple(map(argument, task.args))
        task.kwargs = {name: argument(pattern) for name, pattern in task.kwargs.items()}
        for source in dict.fromkeys(task.after):
            inlet = self._add_inlet(task, source, self._feeds(source, task.party, (), is_done=True))
            inlet.label = inlet.feeds[0][0].label
        if (turn := task.scope.turn) is not None and not any(
            inlet.mode is PortMode.ITEMS and not any(offset for _, offset in inlet.feeds)
            for inlet in task.inlets
        ):
            self._add_inlet(task, turn, self._feeds(turn, task.party, ()))
        for hashed in key:  # it must come last
            self._add_inlet(task, hashed, self._feeds(hashed, task.party, ()))
        if not task.inlets:
            self._add_inlet(task, START, self._feeds(START, task.party, ()))

    def _add_guards(self, task: Task) -> None:
        """A gate's route comes among them: it exists only where the pool's own guards hold."""
        here = self._network.pools.get(task.party)
        target = task.pool if task.kind is Kind.FORWARD else None
        for position in range(len(task.guards) + 1):
            if target is not None and position == len(target.guards):
                feeds = self._feeds(target.route, task.party, ())
                self._add_inlet(task, target.route, feeds).is_route = True
            for guard in task.guards[position : position + 1]:
                if here is None or guard not in here.guards:
                    feeds = self._feeds(guard.test, task.party, ())
                    self._add_inlet(task, guard.test, feeds).wanted = guard.wanted

    def _add_inlet(self, task: Task, source: Source, feeds: list[tuple[Made, int]]) -> Inlet:
        is_generator = task.kind is Kind.ADVANCE and source is task.args[0]
        pool = self._network.pools.get(task.party)
        scope = pool.scope if pool is not None and pool.takes_items else source.scope
        if scope is not EXECUTION:
            mode = PortMode.ITEMS
        else:
            mode = PortMode.SINGLE if task.scope is EXECUTION or is_generator else PortMode.HELD
        task.inlets.append(Inlet(source.label, scope, mode, feeds))
        return task.inlets[-1]

    def _feeds(
        self, source: Source, party: int, guards: Guards, is_done: bool = False
    ) -> list[tuple[Made, int]]:
        """What brings this value, or with `is_done` only the news of it, to a reader there."""
        if (pool := self._network.pools.get(party)) is None:
            return self._direct_feeds(source, party, guards, is_done)
        if not pool.takes_items:
            feeds = self._direct_feeds(source, party, guards, is_done)
            return [(self._gates.into_execution(made, pool), offset) for made, offset in feeds]
        if isinstance(source, Output) and source.task.site and source.task.site.party == party:
            return self._direct_feeds(source, party, (), is_done)
        return [(self._gates.into_item(source, is_done, pool), 0)]

    def _direct_feeds(
        self, source: Source, party: int, guards: Guards, is_done: bool
    ) -> list[tuple[Made, int]]:
        feeds: list[tuple[Made, int]] = []
        pending = [(self._into_branch(source, party, guards), 0)]
        while pending:
            one, offset = pending.pop()
            if isinstance(one, Merged):
                pending += [(option, offset) for option in reversed(one.options)]
            elif isinstance(one, State):
                initial = self._into_branch(one.initial, party, () if is_done else one.guards)
                pending += [(one.next, 1), (initial, 0)]
            elif isinstance(one, Input):
                feeds.append((START if is_done else one, offset))
            elif one.task.is_template:
                feeds.append((Output(self._copy(one.task, party, is_done)), offset))
            else:
                gives_none = one.task.kind in (Kind.ENTER, Kind.EMIT) and one.task.partner is None
                feeds.append(
                    (Output(one.task, DONE) if is_done and not gives_none else one, offset)
                )
        return feeds

    def _into_branch(self, source: Source, party: int, guards: Guards) -> Source:
        """Only the branch that is chosen is sent another actor's value."""
        if source.scope is EXECUTION:
            guards = once_only(guards)  # it is sent once, for all items
        if len(guards) <= len(source.guards) or self._homes.only(source) in (None, party):
            return source
        if isinstance(source, Output) and source.task.site is None:
            return source
        pool = self._network.pools.get(party)
        if pool is not None and guards == pool.guards:  # its gate has them
            return source
        if (source, guards[-1]) not in self._forwards:
            loop = None if source.scope is EXECUTION else guards[-1].test.task.loop
            site, line = Site(self._homes.only(source)), guards[-1].line
            task = Task(
                Kind.FORWARD, source.label, line, source.scope, guards, loop, site, (source,)
            )
            task.is_template = True
            self._forwards[source, guards[-1]] = Output(task)
        return self._forwards[source, guards[-1]]

    def _copy(self, template: Task, party: int, is_done: bool) -> Task:
        if template.site is not None and not is_done:
            assert template.site.party is not None
            party = template.site.party
        elif party == DRIVER:
            party = self._homes.for_template(template)
        if (key := (template, party, is_done)) not in self._copies:
            copy = replace(template, is_template=False, is_effect=False, party=party, inlets=[])
            copy.follows, copy.site = [], Site(party)
            if is_done:
                copy.label = f"end of {template.label}"
                copy.args = (self._binder.constant(None, template.label),)
                copy.after = [*template.after, *template.sources()]
            elif Output(template) in self._network.hints:
                self._network.hints[Output(copy)] = self._network.hints[Output(template)]
            self._copies[key] = copy
            self._network.tasks.append(copy)
        return self._copies[key]
