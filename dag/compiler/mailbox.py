"""The part of an unordered graph's plan that says how one party's mailbox is laid out.

channels/_native/exec/mailbox.h describes how it works. Ports, edges and blocks are numbered within
their party.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum

#: The scope of the execution itself, which has one item.
ROOT = 0


class PortMode(IntEnum):
    #: Item i of a stream is for item i of the block.
    ITEMS = 0
    #: One value, which is used once.
    SINGLE = 1
    #: One value, which is used for every item.
    HELD = 2


@dataclass(frozen=True)
class Port:
    """A queue of one input of one block, or of one of the driver's results."""

    label: str
    mode: PortMode
    #: For a guard: the block runs only for the items at which the port has this value.
    wanted: bool | None = None
    #: Whether it says which replica the block's value goes to.
    is_route: bool = False


@dataclass(frozen=True)
class Edge:
    """One value's way into, out of or within a party."""

    label: str
    #: None if it stays in this party.
    channel: int | None
    #: The block that writes it. None if another party does, or `execute`.
    block: int | None
    #: The ports here that it feeds, each with what is added to an item's index: 1 for the state of
    #: a loop's next turn, and else 0. None of them if it leaves this party.
    taps: tuple[tuple[int, int], ...]
    is_stream: bool
    #: Whether any reader, in any party, adds 1. Such an edge may always hold two items.
    is_back_edge: bool = False
    #: The party at the other end, if either is a pool. Each lane then has a ring for it.
    far_party: int | None = None
    #: Whether it carries no items, but the end and the credit of those that replicas send.
    is_window: bool = False
    #: If a block writes it to a pool: the port that has the route.
    route_port: int | None = None
    #: In the driver: the pool whose route it carries.
    route_of: int | None = None


class Kind(Enum):
    """What a block does. The built-in kinds have one `Builtin` in place of a `Compute`."""

    #: A user's method, or a collective.
    CALL = "call"
    #: Calls a generator method, and puts the generator on a local edge.
    OPEN = "open"
    #: Built in. As OPEN, for the items of its one argument.
    EACH = "each"
    #: Built in. Takes an item from the generator in its one argument. Its index counts those items.
    ADVANCE = "advance"
    #: Built in. These two keep their one argument for the EMIT block that `partner` names.
    COLLECT = "collect"
    LAST = "last"
    #: Built in. Once the blocks that it follows have ended, it gives what `partner` kept, or None.
    EMIT = "emit"
    #: Built in. Gives `bool` of its one argument.
    TEST = "test"
    #: Built in. Gives its one argument, with new copies of the constants in it.
    FORWARD = "forward"
    #: Built in. Gives None, the first turn, once its loop has a place.
    ENTER = "enter"
    #: Built in. Gives None, the next turn, or ends the loop. Its argument, if any, is `until`.
    REPEAT = "repeat"
    #: Has no operations. Its last port is read by the async step of the block `partner`.
    ITERATOR = "iterator"
    #: Built in. Gives the hash of its one argument, which is the key of some replicas.
    KEY = "key"
    #: Has no operations. Gives the route of a call of `pool`. Its last port has the hash, if any.
    CHOOSE = "choose"


class Lag(IntEnum):
    """How far another block of the actor must be, for item i of this one to run."""

    SAME_ITEM = 0
    PREVIOUS_ITEM = 1
    END = 2


@dataclass(frozen=True)
class Batch:
    """The limits of a batched step. Its actor has the `size` and the `key`."""

    max_size: int
    max_wait: float = 0.0


@dataclass(frozen=True)
class Block:
    """One step's operations on its actor. It is ready for an item when its ports have that item,
    the blocks that it follows are far enough, and its edges have credit."""

    label: str
    kind: Kind
    #: Of the items that its index counts.
    scope: int
    #: Positions in the actor's operations: each Take and Iterate, one Compute, each Put and Write.
    operations: range
    #: Its guards come first, outermost first. A port with no Take only holds the block back.
    ports: range
    follows: tuple[tuple[int, Lag], ...]
    #: Its operations have this many slots, of their own.
    slots: int
    #: From slot to key in `ActorPlan.constants`.
    constants: Mapping[int, int]
    partner: int | None = None
    #: The scope of the loop that it is a part of, ENTER and the FORWARDs of constants included.
    loop: int | None = None
    #: An index in `Dataflow.joints`.
    joint: int | None = None
    #: Whether the driver must be told if it stops reading its stream early.
    is_exit: bool = False
    #: For a batched step, and for a collective of such steps' results.
    batch: Batch | None = None
    #: For a CHOOSE: the party that it chooses for.
    pool: int | None = None
    #: On a replica: whether its first item lets the chooser send another call.
    answers: bool = False


@dataclass(frozen=True)
class Link:
    """The channels of envelopes between this party and another. Either may be None."""

    peer: int
    outgoing: int | None
    incoming: int | None


@dataclass(frozen=True)
class MailboxPlan:
    #: An actor's first is the driver's.
    links: tuple[Link, ...]
    edges: tuple[Edge, ...]
    ports: tuple[Port, ...]
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Scope:
    label: str
    #: "execution", "generator", "each", "loop", or "cond" for a stream that a branch chooses.
    kind: str
    max_active: int | None = None
    max_turns: int | None = None
    #: For a loop: the party with its ENTER, and all that have blocks of it.
    leader: int = 0
    parties: tuple[int, ...] = ()


@dataclass(frozen=True)
class Joint:
    """Blocks that run an item together or not at all, or the ends of a communicator's edge."""

    label: str
    #: In the order in which they are reserved, which is the same in every graph.
    parties: tuple[int, ...]
    #: Of the edge.
    channel: int | None = None


@dataclass(frozen=True)
class Pool:
    """The steps that run on one replica together. They are one party, which has many members."""

    party: int
    #: Of its first step.
    label: str
    #: An index in the bindings. Several pools may have the same replicas.
    replicas: int
    chooser: int
    #: How many unanswered calls a member may have from one chooser. 0 is no limit.
    limit: int
    is_keyed: bool
    #: Whether a call is one item. If not, it is all of an execution's steps in the pool.
    takes_items: bool
    #: The parties that each member has lanes to, besides the driver.
    neighbours: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dataflow:
    #: Why the graph is unordered, such as "Model.generate is a generator".
    reason: str
    scopes: tuple[Scope, ...]
    joints: tuple[Joint, ...]
    #: The actors that have a step outside any branch, or one for its side effect. A result waits
    #: until these are done with its execution.
    awaited: frozenset[int]
    pools: tuple[Pool, ...] = ()

    def pool_of(self, party: int) -> Pool | None:
        return next((pool for pool in self.pools if pool.party == party), None)


@dataclass(frozen=True)
class Take:
    port: int
    slot: int

    def __str__(self) -> str:
        return f"TAKE     %{self.slot} <- port {self.port}"


@dataclass(frozen=True)
class Iterate:
    """Makes an async iterator over the port of this ITERATOR block."""

    block: int
    slot: int

    def __str__(self) -> str:
        return f"ITERATE  %{self.slot} <- block {self.block}"


@dataclass(frozen=True)
class Put:
    """Onto a local edge. With `copies`, its readers get a snapshot."""

    edge: int
    slot: int
    copies: bool = False
    #: Whether the value is the whole input of collectives, and has no other reader on this edge.
    is_for_collectives: bool = False

    def __str__(self) -> str:
        return f"{'COPY' if self.copies else 'PUT':8} %{self.slot} -> edge {self.edge}"
