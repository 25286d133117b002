"""Adds the built-in tasks that streams, loops and branches need."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...nodes.patterns import Pattern
from ..bindings import Binder
from ..mailbox import Kind, Lag
from .rules import scope_of
from .tasks import (
    EXECUTION,
    Context,
    Guards,
    Input,
    Iterated,
    Merged,
    Network,
    Output,
    Scope,
    Site,
    Source,
    State,
    Task,
    once_only,
    sources_in,
)


class Builder:
    def __init__(self, network: Network, binder: Binder) -> None:
        self._network = network
        self._binder = binder
        self._sites: dict[int, Site] = {}
        self._ends: dict[Source, Output] = {}
        self._by_turn: dict[State, Output] = {}
        self._initial: dict[Scope, list[Source]] = {}

    def site_of(self, party: int) -> Site:
        return self._sites.setdefault(party, Site(party))

    def scope(self, kind: str, label: str, line: str, parents: tuple[Scope, ...]) -> Scope:
        self._network.scopes.append(Scope(len(self._network.scopes), kind, label, line, parents))
        return self._network.scopes[-1]

    def add(
        self, kind: Kind, label: str, line: str, context: Context, site: Site | None, **fields: Any
    ) -> Task:
        self._network.tasks.append(Task(kind, label, line, *context, site, **fields))
        return self._network.tasks[-1]

    def template(
        self, kind: Kind, label: str, line: str, argument: Pattern, context: Context
    ) -> Output:
        """A TEST or FORWARD. That of a step's value runs on the step's actor, and others wherever
        they are used. So does a FORWARD of one value for each item, which is then sent once."""
        scope = scope_of(f"{label} ({line})", [argument], context)
        stays = isinstance(argument, Output) and (kind is Kind.TEST or argument.scope is scope)
        site, context = argument.task.site if stays else None, context._replace(scope=scope)
        return Output(
            self.add(kind, label, line, context, site, args=(argument,), is_template=True)
        )

    def advance(self, opener: Task) -> Task:
        parents = () if opener.scope is EXECUTION else (opener.scope,)
        kind = "each" if opener.kind is Kind.EACH else "generator"
        context = Context(self.scope(kind, opener.label, opener.line, parents), opener.guards)
        return self.add(
            Kind.ADVANCE,
            opener.label,
            opener.line,
            context,
            opener.site,
            args=(Output(opener),),
            concurrency_group=opener.concurrency_group,
        )

    def each(self, label: str, line: str, argument: Pattern, context: Context) -> Output:
        opener = self.add(Kind.EACH, label, line, context, _near([argument]), args=(argument,))
        return Output(self.advance(opener))

    def fold(self, kind: Kind, label: str, line: str, stream: Source, guards: Guards) -> Output:
        context = Context(stream.scope, guards)
        keeper = self.add(kind, label, line, context, _near([stream]), args=(stream,))
        emit = self._emit(label, keeper)
        keeper.partner, emit.partner = emit, keeper
        return Output(emit)

    def _emit(self, label: str, task: Task) -> Task:
        context = Context(guards=once_only(task.guards))
        return self.add(Kind.EMIT, label, task.line, context, task.site, follows=[(task, Lag.END)])

    def iterator(self, iterated: Iterated, line: str, guards: Guards, site: Site) -> Task:
        stream = iterated.stream
        if isinstance(stream, State):
            stream = self.by_turn(stream)
        context = Context(stream.scope, guards)
        return self.add(Kind.ITERATOR, iterated.label, line, context, site, args=(stream,))

    def by_turn(self, state: State) -> Output:
        """A state's own port also gets the value for the turn after the last."""
        if state not in self._by_turn:
            context, line = Context(state.scope, state.guards), state.scope.line
            self._by_turn[state] = self.template(Kind.FORWARD, state.label, line, state, context)
        return self._by_turn[state]

    def branch_result(self, label: str, line: str, value: Pattern, branch: Context) -> Source:
        """A value that is made only when this branch is chosen."""
        if isinstance(value, (Output, Merged)) and value.guards == branch.guards:
            return value
        return self.template(Kind.FORWARD, label, line, value, branch)

    def run_after(self, task: Task, source: Source) -> None:
        if source.scope is not EXECUTION and source.scope is not task.scope:
            if source not in self._ends:
                self._ends[source] = Output(
                    self._emit(f"end of {source.label}", self._last(source))
                )
            source = self._ends[source]
        task.after.append(source)

    def _last(self, stream: Source) -> Task:
        """A task that ends when the stream does."""
        assert not isinstance(stream, Input)
        if isinstance(stream, Output):
            return stream.task
        loop = stream.scope if isinstance(stream, State) else stream.loop
        return self.add(
            Kind.FORWARD,
            f"end of {stream.label}",
            stream.scope.line,
            Context(stream.scope, stream.guards, loop),
            _near([stream]),
            args=(self._binder.constant(None, stream.label),),
            after=[stream],
        )

    def enter(self, loop: Scope, initial: Sequence[Pattern], guards: Guards) -> list[State]:
        context = Context(EXECUTION, guards, loop)
        first_turn = Output(self.add(Kind.ENTER, "first turn", loop.line, context, None))
        loop.turn = State("turn", loop, guards, first_turn)
        self._initial[loop] = sources_in(list(initial))
        state = []
        for index, value in enumerate(initial):
            if not isinstance(value, Source):
                value = self.template(Kind.FORWARD, f"initial[{index}]", loop.line, value, context)
                value.task.after += [first_turn] if loop.max_active else []
            state.append(State(f"state[{index}]", loop, guards, value))
        return state

    def repeat(
        self,
        line: str,
        following: Sequence[tuple[State, Pattern]],
        until: list[Pattern],
        context: Context,
    ) -> None:
        loop = context.scope
        for state, value in following:
            if not (isinstance(value, (Output, Merged)) and value.scope is loop):
                value = self.template(Kind.FORWARD, f"next {state.label}", line, value, context)
            state.next = value
        site = _near(until) if any(not isinstance(s, Input) for s in sources_in(until)) else None
        assert loop.turn is not None
        task = self.add(Kind.REPEAT, "next turn", line, context, site, args=tuple(until))
        loop.turn.next = Output(task)

    def finish_loops(self) -> None:
        """Once all of their steps are known."""
        members = defaultdict(list)
        for task in self._network.tasks:
            members[task.loop].append(task)
        for loop, initial in self._initial.items():
            enter, *tasks = members[loop]
            repeat = next(task for task in tasks if task.kind is Kind.REPEAT)
            last = next((task.site for task in reversed(tasks) if task.kind is Kind.CALL), None)
            enter.site = repeat.site = repeat.site or last or Site()
            if last is not None and repeat.site.party is None:
                repeat.site.otherwise = last.party
            if loop.max_active:
                # Or an execution would hold a place in the loop while it waits for them.
                used = [source for task in tasks for source in (*task.sources(), *task.after)]
                enter.after += [
                    source
                    for source in dict.fromkeys([*initial, *used])
                    if source.scope is EXECUTION and not isinstance(source, Input)
                    if source != Output(enter)
                ]


def _near(patterns: list[Pattern]) -> Site:
    """Where the first of these values is made."""
    made = next((source for source in sources_in(patterns) if not isinstance(source, Input)), None)
    if isinstance(made, Output) and made.task.site is not None:
        return made.task.site
    return Site(near=made)
