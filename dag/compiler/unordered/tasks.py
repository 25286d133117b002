"""What the passes work on: tasks, each of which becomes one block, and the values between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ....channels import ChannelType
from ...nodes.inputs import InputKey, label_of
from ...nodes.patterns import Pattern, leaves
from ..flow import DONE, DRIVER, Collective, Fixed
from ..mailbox import ROOT, Batch, Kind, Lag, PortMode


@dataclass(eq=False, repr=False)
class Scope:
    number: int
    kind: str
    label: str
    line: str = ""
    #: The streams that its items are made from, or that a cond chooses between.
    parents: tuple["Scope", ...] = ()
    max_active: int | None = None
    max_turns: int | None = None
    #: For a loop: None, in each turn that is known to run.
    turn: "State | None" = None

    def __str__(self) -> str:
        return f"{self.label} ({self.line})"


EXECUTION = Scope(ROOT, "execution", "execution")


@dataclass(eq=False, repr=False)
class Guard:
    """One branch of a cond."""

    test: "Output"
    wanted: bool
    line: str


#: Outermost first. Those whose tests are made once in an execution come before the others.
Guards: TypeAlias = tuple[Guard, ...]


class Context(NamedTuple):
    """What all that is bound in one loop or branch has in common."""

    scope: Scope = EXECUTION
    guards: Guards = ()
    loop: Scope | None = None


@dataclass(eq=False, repr=False)
class Site:
    """Where some tasks run. If no step says, that is where `near` is made, or else is used."""

    party: int | None = None
    near: "Source | None" = None
    #: The party to take if `near` is made on no actor.
    otherwise: int | None = None
    #: For one step: the Replicas that it was bound on, and their key.
    replicas: Any = None
    key: "Source | None" = None


@dataclass(frozen=True)
class Input:
    key: InputKey
    scope = EXECUTION
    guards = ()

    @property
    def label(self) -> str:
        if self.route_of is not None:
            return "route"
        return "start" if self.key == DONE else label_of(self.key)

    @property
    def route_of(self) -> int | None:
        """The pool, if it is the route that the driver has chosen there."""
        return DONE - self.key if isinstance(self.key, int) and self.key < DONE else None


#: The None that the driver sends to blocks that have nothing else to wait for.
START = Input(DONE)


@dataclass(frozen=True, repr=False)
class Output:
    task: "Task"
    part: int = 0

    @property
    def scope(self) -> Scope:
        return self.task.scope

    @property
    def guards(self) -> Guards:
        return self.task.guards

    @property
    def label(self) -> str:
        if self.part == DONE:
            return f"end of {self.task.label}"
        if self.task.kind is Kind.CHOOSE:
            return "window" if self.part else "route"
        return self.task.label if self.task.returns == 1 else f"{self.task.label}[{self.part}]"


@dataclass(eq=False, repr=False)
class Merged:
    """A cond's value. Only one of `options` is made, for each item."""

    label: str
    scope: Scope
    guards: Guards
    loop: Scope | None
    options: tuple["Source", "Source"]


@dataclass(eq=False, repr=False)
class State:
    """Item 0 is `initial`, and item i + 1 is item i of `next`."""

    label: str
    scope: Scope
    guards: Guards
    initial: "Source"
    next: "Source" = field(init=False)


#: What one edge carries.
Made: TypeAlias = Input | Output
Source: TypeAlias = Made | Merged | State


@dataclass(frozen=True, repr=False)
class Iterated:
    """A stream as an async iterator."""

    label: str
    stream: Source


@dataclass(eq=False, repr=False)
class Inlet:
    """A port. Each of its `feeds` has what is added to an item's index."""

    label: str
    scope: Scope
    mode: PortMode
    feeds: list[tuple[Made, int]]
    wanted: bool | None = None
    #: Whether its items are an argument.
    is_taken: bool = False
    is_route: bool = False


@dataclass(eq=False, repr=False)
class Task:
    """The leaves of its arguments are Sources, Fixed constants and ITERATOR tasks. Placing it
    replaces each Source with an Inlet."""

    kind: Kind
    label: str
    line: str
    scope: Scope
    guards: Guards
    loop: Scope | None
    #: None for a template that runs on each actor that uses it.
    site: Site | None
    args: tuple[Pattern, ...] = ()
    kwargs: Mapping[str, Pattern] = field(default_factory=dict)
    #: It waits until these have been made, and is not sent them.
    after: list[Source] = field(default_factory=list)
    #: A FORWARD or TEST that does not run itself. Copies of it do, if its value is used.
    is_template: bool = False
    returns: int = 1
    method: str = ""
    concurrency_group: str = ""
    collective: Collective | None = None
    batch: Batch | None = None
    partner: "Task | None" = None
    iterators: tuple["Task", ...] = ()
    follows: list[tuple["Task", Lag]] = field(default_factory=list)
    #: Whether it must run even if nothing reads its value.
    is_effect: bool = False
    #: The pool that a CHOOSE chooses for, or that a FORWARD sends its value to.
    pool: "Pool | None" = None
    #: These are set when it is placed.
    party: int = 0
    inlets: list[Inlet] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.label} ({self.line})"

    def sources(self) -> list[Source]:
        """Its arguments, until it is placed."""
        return sources_in([*self.args, *self.kwargs.values()])

    def waits_for(self, *, with_back_edges: bool) -> Iterator["Task"]:
        """Once it is placed."""
        for inlet in self.inlets:
            for made, offset in inlet.feeds:
                if isinstance(made, Output) and (with_back_edges or not offset):
                    yield made.task
        for task, lag in self.follows:
            if with_back_edges or lag is not Lag.PREVIOUS_ITEM:
                yield task
        yield from self.iterators


@dataclass(eq=False, repr=False)
class Pool:
    """The steps that run on one replica together."""

    party: int
    #: An index in the bindings.
    replicas: int
    #: In the order in which they were bound.
    steps: list[Task]
    #: There is a call for each of its items.
    scope: Scope
    #: There is a call only where these hold, so the members need not test them.
    guards: Guards
    key: Source | None
    #: The loop whose place an execution must have before it is given a replica.
    loop: Scope | None
    #: The rest are set once every task has a site.
    chooser: int = DRIVER
    #: None if the driver chooses.
    choice: Task | None = None
    #: The other actors' values that exist before a call is chosen.
    awaited: list[Source] = field(default_factory=list)
    #: Whether its first step has all that it needs from then on.
    can_start: bool = True
    #: Whether a call may wait for other values too.
    may_wait: bool = False
    #: If it takes items: the end and the credit of its values.
    window: Output | None = None

    @property
    def takes_items(self) -> bool:
        return self.scope is not EXECUTION

    @property
    def route(self) -> Made:
        return Input(DONE - self.party) if self.choice is None else Output(self.choice)


class Together(NamedTuple):
    """Tasks that run an item together or not at all."""

    label: str
    tasks: list[Task]


@dataclass(eq=False, repr=False)
class Network:
    scopes: list[Scope] = field(default_factory=lambda: [EXECUTION])
    tasks: list[Task] = field(default_factory=list)
    #: As a task's arguments, but the driver's.
    outputs: tuple[Pattern, ...] = ()
    #: The driver's ports, once the tasks are placed.
    results: list[Inlet] = field(default_factory=list)
    hints: dict[Any, ChannelType] = field(default_factory=dict)
    joints: list[Together] = field(default_factory=list)
    #: Joints that are dropped if they would make a cycle.
    optional_joints: list[Together] = field(default_factory=list)
    #: By party.
    pools: dict[int, Pool] = field(default_factory=dict)


def sources_in(patterns: list[Pattern]) -> list[Source]:
    return [leaf for leaf in leaves(patterns) if not isinstance(leaf, (Fixed, Task))]


def parts_of(source: Source) -> list[Source]:
    """What it stands for, unless it is an input or a step's own value."""
    if isinstance(source, Merged):
        return list(source.options)
    if isinstance(source, State):
        return [source.next, source.initial]
    return source.task.sources() if isinstance(source, Output) and source.task.is_template else []


def once_only(guards: Guards) -> Guards:
    """Those whose tests are made once in an execution."""
    return tuple(guard for guard in guards if guard.test.scope is EXECUTION)


def is_prefix(outer: Guards, inner: Guards) -> bool:
    return not outer or (len(outer) <= len(inner) and inner[len(outer) - 1] is outer[-1])


def is_window(made: Made) -> bool:
    return isinstance(made, Output) and made.task.kind is Kind.CHOOSE and made.part > 0
