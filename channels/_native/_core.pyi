"""The C core. Each call is atomic against other threads and against Ctrl-C.

A timeout is in seconds: None waits for ever, and 0 tries once. A message is bytes or a list of
buffers. Bytes of LEASE_MIN_BYTES or more arrive as a list of one frame. A member opens its end of
a ring once.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias, final

from typing_extensions import Self

_Message: TypeAlias = bytes | list[Any]

class _HasFileno(Protocol):
    def fileno(self) -> int: ...

#: Ready when it is readable, or for one of the `poll` events that it is paired with.
_Polled: TypeAlias = _HasFileno | int | tuple[_HasFileno | int, int]
_Source: TypeAlias = (
    RingReader | RingWriter | ResultTable | Entry | Mailbox | Condition | Latch | _Polled
)

OPEN: int
CLOSED: int
BROKEN: int
LEASE_MIN_BYTES: int
#: What a slot holds.
INLINE_BYTES: int
# exec/mailbox.h explains these.
BLOCK_BRIEF: int
BLOCK_EXPANDS: int
BLOCK_PASSIVE: int
BLOCK_NOTIFIES: int
BLOCK_CHOOSES: int
BLOCK_ANSWERS: int
BLOCK_ROUTES: int
WANTS_ROUTE: int
BLOCK_ONCE: int
VERDICT_SUSPENDED: int
VERDICT_EXHAUSTED: int
VERDICT_ENDED: int

class RingClosed(Exception):
    """The ring was shut, or this process has left its arena."""

class ResultTableFull(Exception):
    """The result table's in-flight limit is reached."""

@final
class Descriptor:
    """Owns a file descriptor, which a forked child does not keep."""

    def __new__(cls, fd: int, /) -> Descriptor: ...
    @classmethod
    def opened(cls, opener: Callable[..., int], /, *args: Any) -> Descriptor:
        """Own what a built-in function opens, with no room for Ctrl-C in between."""
    def fileno(self) -> int: ...
    def close(self) -> None: ...

@final
class Notifier:
    """What a party sleeps on. It keeps a duplicate of the eventfd."""

    def __new__(cls, eventfd: int, may_include: bool = False, /) -> Notifier: ...
    def include(self, other: Notifier, /) -> None:
        """Its sleepers also wake when the other is signalled, until `exclude`."""
    def exclude(self, other: Notifier, /) -> None: ...
    def interrupt(self) -> None:
        """Make this process's waiters look at their sources again."""
    def subscribe(self) -> Subscription: ...
    def close(self) -> None: ...

@final
class Subscription:
    """A descriptor that is readable from when its notifier is signalled until `clear`."""

    def fileno(self) -> int: ...
    def clear(self) -> None: ...
    def close(self) -> None: ...

@final
class Latch:
    """A source that is ready once set. Interrupt the waiter's notifier after setting it."""

    def set(self) -> None: ...
    def clear(self) -> None: ...

class Window:
    """What one end of a route between hosts has passed on, and how much of that is credited."""

    count: int
    credited: int

@final
class FastPath:
    """A relay's work for short messages; py/fast_path.c has the rules. `sockets` is an epoll of the
    connections, and `wakeups` an epoll of that, on which the relay sleeps."""

    is_open: bool
    #: Set when it has left bytes in a route's `unsent`.
    has_unsent: bool
    def __new__(cls, sockets: int, wakeups: int, relay: Notifier, /) -> FastPath: ...
    @property
    def is_taken(self) -> bool:
        """Whether a waiter is watching the sockets."""
    def serve(self, waiters: Notifier, read_rest: Callable[[], None] | None, /) -> None:
        """A waiter that nothing can interrupt calls `read_rest`, in place of waking the relay."""
    def set_routes(
        self,
        routes: tuple[tuple[int, bytearray, int, int, Window, RingReader | RingWriter], ...],
        /,
    ) -> None: ...
    def close(self) -> None: ...

@final
class Arena:
    """One member's attachment. `admit` may refuse a large new block with MemoryError."""

    def __new__(
        cls,
        memfd: int,
        member: int,
        notifiers: tuple[Notifier | None, ...],
        admit: Callable[[int], None],
        /,
    ) -> Arena: ...
    def leave(self) -> None:
        """Fail local waiters and give up everything but the leases."""
    def mark_dead(self, member: int, /) -> None:
        """Free what a member held, once the writer is gone too, unless it had left in good order.

        It must really be dead: the values that it holds are zeroed.
        """
    def trim(self, idle_seconds: float, keep_bytes: int, /) -> None: ...
    def lend(self, size: int, /) -> Lease | None:
        """A block for the writer's own use, or None if this process can lease no more."""
    def shut(self, ring: int, state: int, cause: bytes = b"", /) -> None: ...
    def state(self, ring: int, /) -> int: ...
    def cause(self, ring: int, /) -> bytes:
        """The start of the cause that came with the ring's state. It may be empty."""

@final
class PreparedMessage:
    """A message copied into shared memory and not yet sent.

    A frame of LEASE_MIN_BYTES or more may be staged as its length. One thread then fills it, by
    its index among the large frames, before it sends the prepared message.
    """

    def put(self, frame: int, offset: int, data: Any, /) -> None: ...
    def receive(self, frame: int, offset: int, most: int, socket: int, /) -> int:
        """As `recv_into` on a socket that does not block."""

@final
class Lease:
    """A writable buffer over a block, which is released with the last view."""

    def copy(self) -> Lease | bytearray:
        """Of a lease that has not been written to. A large one's pages are copied when written."""

    @property
    def backs_copies(self) -> bool:
        """Whether a write to it would show in a copy."""

@final
class Span:
    """A flat view of another object's memory."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class RingWriter:
    """Ready when there is room. `alarm` is signalled if reader `alarm_reader` is in the way."""

    def __new__(
        cls,
        arena: Arena,
        ring: int,
        byte_budget: int,
        alarm: Notifier = ...,
        alarm_reader: int = 0,
        /,
    ) -> RingWriter: ...
    #: Whether a frame that is a lent block is sent itself, in place of a copy.
    takes_loans: bool
    #: Whether its last reader is a relay, for which its notifier's `FastPath` may send.
    is_relayed: bool
    def stage(self, message: _Message, /) -> PreparedMessage | bytes: ...
    def send(
        self, message: _Message | PreparedMessage, timeout: float | None = None, /
    ) -> bool: ...
    @property
    def absent_readers(self) -> int:
        """How many have not opened their ends yet."""

@final
class RingReader:
    """Ready when there is a message. One sent as a subclass of list arrives as `tracked`."""

    def __new__(cls, arena: Arena, ring: int, tracked: type[list[Any]], /) -> RingReader: ...
    def receive(self, timeout: float | None = None, /) -> _Message | None: ...
    def receive_into(self, messages: list[_Message], timeout: float | None, /) -> None:
        """Append the message, if one comes. Ctrl-C could lose one that was returned."""
    def put_back(self, messages: list[_Message], /) -> None:
        """Make these the next to be received."""
    @property
    def has_writer(self) -> bool:
        """Whether the writer has opened its end."""
    #: Whether a message that was received still takes up room in the ring, until `release`.
    holds_slots: bool
    def release(self, count: int, /) -> None:
        """Give back the slots of the first `count` messages."""
    @property
    def has_message(self) -> bool: ...
    @property
    def received(self) -> int: ...
    #: A transport adds what comes beside the ring.
    received_bytes: int
    @property
    def queued_sum(self) -> int:
        """Over all receives, of the messages that were there, that one included."""
    @property
    def queued_peak(self) -> int: ...

@final
class ActorLock:
    """A fair lock for an actor's calls and steps. Each waiter calls `on_wait` before it sleeps."""

    #: Given to an executor's `on_state` when it has changed.
    state: Any
    #: How many graphs the actor both drives and is in. With any, waits for a graph lend the lock.
    own_graphs: int
    def __new__(cls, on_wait: Callable[[], object], /) -> ActorLock: ...
    def acquire(self, is_own_graph: bool = False, /) -> None:
        """Does nothing if this thread has it."""
    def release(self) -> None:
        """Does nothing unless this thread has it."""
    def time_call(self) -> None:
        """Until it releases the lock, count the time for which this thread has it as a call's."""
    def wake_waiters(self) -> None:
        """Make them call `on_wait` again."""
    @property
    def owner(self) -> int:
        """A thread's ident, or 0."""
    @property
    def is_wanted(self) -> bool: ...

def call_lending_actor(function: Callable[[], bool], /) -> bool:
    """The steps of the actor's own graphs may run meanwhile, as they may in `wait`."""

def lends_actor() -> bool:
    """Whether this thread's waits for a graph lend out an ActorLock."""

def fail_step(error: BaseException, /) -> bool:
    """If this thread is in a guarded step, give the error to `on_error` once the step returns."""

@final
class Latencies:
    """A histogram of nanoseconds. exec/latencies.h describes it."""

    def add(self, ns: int, /) -> None: ...
    def read(self) -> tuple[dict[int, int], int, int, int, int, int, int, int, int]:
        """`Timings` in dag/observe/latencies.py names the fields."""

@final
class ThreadUsage:
    """What a thread that runs the steps of several graphs has been used for."""

    def begin_wait(self) -> None:
        """Until `end_wait`, it waits for a graph of another thread."""
    def end_wait(self) -> None: ...

@final
class Executor:
    """Runs actions, and keeps count in an empty memfd. `readers` has each action's, or None."""

    def __new__(cls, memfd: int, token: int, readers: list[RingReader | None], /) -> Executor: ...
    def run(self, actions: tuple[Callable[[Any], Any], ...], argument: Any, /) -> None:
        """Call each with the argument, until one raises. Not atomic."""
    def run_next(
        self, clock: RingReader, actions: tuple[Callable[[Any], Any], ...], blank: list[Any], /
    ) -> None:
        """Run on a copy of `blank`. It may move this thread off the core of the clock's writer."""
    def run_aside(
        self, action: int, call: Callable[[], object], execution: int = ..., item: int = ..., /
    ) -> None:
        """Call it under the lock, as a part of that action which is not counted."""
    def serve(
        self,
        stop: Latch,
        gate: RingReader,
        clock: RingReader,
        actions: tuple[Callable[[Any], Any], ...],
        blank: list[Any],
        /,
    ) -> bool:
        """A few times, wait for the gate, take a tick and `run_next`. False once `stop` is set."""
    def guard(
        self,
        lock: ActorLock,
        is_own_graph: bool,
        modes: bytes,
        rooms: tuple[tuple[tuple[int, RingWriter | Callable[[], object]], ...], ...],
        on_state: Callable[[Any], object],
        on_error: Callable[[Any, int, BaseException], object],
        /,
    ) -> None:
        """Run under the lock, as exec/executor.c describes. `close` drops the callbacks."""
    def run_on(self, thread: ThreadUsage, /) -> None:
        """Before the first run: count the time of the others that are given this too."""
    def unlock(self) -> None:
        """Run the rest of the current action without the lock."""
    @property
    def is_running(self) -> bool:
        """Whether the calling thread is inside one of its actions."""
    @property
    def current(self) -> int | None:
        """The action in progress, or the one that raised."""
    def read(self) -> bytes: ...
    def record(self, limit: int, /) -> bytes:
        """Return the events so far, and record up to this many from now on."""
    def close(self) -> None:
        """Let go of the file and the readers. It can still be read."""

@final
class ResultTable:
    """Matches requests with replies. Ready when `commit` would not wait. Limit 0 is none.

    Its ends must share one notifier. A waiter watches one reader at a time, so someone must `drain`
    when a replier's alarm is signalled.
    """

    def __new__(
        cls, writers: tuple[RingWriter, ...], readers: tuple[RingReader, ...], limit: int, /
    ) -> ResultTable: ...
    #: Of the requests.
    latencies: Latencies
    #: Set it to refuse every request that has not begun, with RingClosed.
    refuses: bool
    #: Set it before `hold` to make exempt entries wait too.
    holds_exempt: bool
    def begin(self, is_exempt_from_holds: bool = False, /) -> Entry:
        """For `with`: a pending entry, which is abandoned unless the block commits it."""
    def pending(self) -> list[Entry]:
        """The newest first."""
    def commit(
        self,
        messages: tuple[_Message | PreparedMessage, ...],
        timeout: float | None,
        begun: Entry = ...,
        /,
    ) -> Entry | None:
        """Send one message on each writer, or on none. A begun entry is sent at most once."""
    def commit_plain(self, value: object, /) -> Entry | None:
        """Commit an empty message and `dump_plain(value)`; or None if that cannot be done now."""
    def drain(self) -> None:
        """Move the replies that have arrived into their entries."""
    def fail(self, number: int, failure: object, /) -> Entry | None:
        """Make an entry ready ahead of its replies. Returns it, if it is still alive."""
    def count_cancel(self, number: int, /) -> None:
        """For a request whose entry has been dropped. `Entry.cancel` counts by itself."""
    def marker(self) -> Entry | None:
        """An entry without replies, ready when all that was committed so far is complete."""
    def without_result(self) -> list[Entry]: ...
    def hold(self, holds: int, /) -> None:
        """Make commits wait while this is not 0."""
    def close(self) -> None: ...
    @property
    def id(self) -> int: ...
    @property
    def neighbours(self) -> list[ResultTable]:
        """While there are any, a commit's first message is replaced by the `id` and `submitted`
        of each that has unfinished requests, as uint64s. Empty the list to break its cycles."""
    @property
    def submitted(self) -> int: ...
    @property
    def completed(self) -> int: ...

@final
class Entry:
    """One request. Ready when it is complete, has a failure, or can get no more replies."""

    #: Its caller may put its prepared messages here, for any thread to commit.
    messages: tuple[_Message | PreparedMessage, ...] | None
    def __enter__(self) -> Entry: ...
    def __exit__(self, *_: object) -> None: ...
    @property
    def thread(self) -> int:
        """The one that called `begin`."""
    @property
    def is_submitted(self) -> bool: ...
    def wait(self, timeout: float | None, /) -> bool: ...
    def set_result(self, outcome: Any, /) -> Any:
        """Replace the replies by an outcome. The first call wins; all return its outcome."""
    def cancel(self, outcome: Any, numbers: list[int], /) -> bool:
        """Unless it is ready: set its outcome, count it as dropped, and list its number."""
    def set_plain_result(self) -> Any:
        """Wait. If all replies are as from `dump_plain`, their list is the result; else None."""
    @property
    def number(self) -> int: ...
    @property
    def replies(self) -> list[Any] | None:
        """By reader: None, a message, or the error met in receiving it. None after `set_result`."""
    @property
    def failure(self) -> Any: ...
    @property
    def outcome(self) -> Any: ...
    @property
    def complete(self) -> bool: ...
    @property
    def unclaimed_before(self) -> int:
        """How many older entries that have no result yet this one would pass over."""

@final
class Mailbox:
    """One party's end of an unordered graph. Ready when there is an event or a block to run.

    peer   writer or a function that returns whether it took some bytes, reader, whether it has
           blocks, whether results wait for it
    edge   channel or -1, block or -1, peers, (port, offset) of each tap, is a stream, is a back
           edge, whether short bytes go with their envelope, whether a message gets an envelope,
           ring or a function that sends a message and returns its size, what replaces an arrival
    port   mode, the wanted bool or -1
    block  first action, end of actions, first port, end of ports, flags, (block, lag) of each that
           it follows, blank slots

    With replicas there is more:

    peer   its party, whether it gets each execution's number as an event once that is over
    edge   the far party if it has lanes, whether it is a window, its route's port, the pool whose
           route the driver sends on it; each number or -1
    block  the index of the pool that it chooses for
    replication  this process, its party, 1 if it is a replica or 2 if one that takes single items,
           and of each pool its party, its limit, and whether it has keys, results wait for it, and
           this party chooses for it

    The driver's has an alarm, and is for any thread. In an actor, other threads may only add
    events, and use an activation's `peek`, `ending`, `del`, `watch` and `progress`. Close it, as
    the collector does not see its references.
    """

    def __new__(
        cls,
        peers: tuple[tuple[Any, ...], ...],
        edges: tuple[tuple[Any, ...], ...],
        ports: tuple[tuple[int, int], ...],
        blocks: tuple[tuple[Any, ...], ...],
        max_items: int,
        max_bytes: int,
        alarm: Notifier | None,
        replication: tuple[Any, ...] = ...,
        /,
    ) -> Mailbox: ...
    def exchange(self) -> None:
        """Receive all that has come, and send what there is room for. Any wait does so too."""
    def flush(self) -> None: ...
    def unsent(self) -> list[int]:
        """The parties for which envelopes are left. Until this has named one whose writer is a
        function, the mailbox is ready, since only the caller can wait for room there."""
    def notice(self, party: int, message: bytes, /) -> None:
        """It becomes the event `(message,)` there. One from `tell_pool` has the activation too."""
    def find(self, execution: int, /) -> Activation | None:
        """None once the execution is over in this party."""
    def live(self) -> list[Activation]: ...
    def traffic(self) -> list[tuple[int, int, int, int, int, int]]:
        """By edge: items, bytes, the sum and the peak of the items queued at each arrival, the
        items that came too late for their execution, and those that are unread now."""
    @property
    def max_items(self) -> int: ...
    def close(self) -> None:
        """In an actor, every block ends, and there may be events for that."""
    @property
    def is_closed(self) -> bool: ...
    @property
    def is_dirty(self) -> bool:
        """Whether something may be left to send."""
    @property
    def completed(self) -> int: ...

    # With replicas.
    def attach_lane(
        self, party: int, pool: int, seed: int, writer: Any, reader: Any, ends: tuple[Any, ...], /
    ) -> None:
        """Each end has an edge, the last four of an edge's usual fields, and what packs for it."""
    def detach(self, member: int, error: BaseException, /) -> None:
        """After receiving all that has come. The error stands for each message that has not."""
    def ticket_on(self, edge: int, /) -> int:
        """Of the call that the running block's value on this edge is for, or 0."""
    def deliver(self, peer: int, edge: int, message: object, call: list[int], /) -> None:
        """As if it had come on the peer's lane, in an envelope. `call` has the execution, the item,
        the size, the priority, the reader's ticket and the writer's key."""
    def enable(self, members: tuple[int, ...], /) -> None:
        """Give calls to these members, and to no others."""
    def loads(self) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]]]:
        """Of the pools that this party chooses for: each one's party and the calls held back, and
        each member's id, the calls given to it, and how many of those have not ended."""
    def is_idle(self, member: int, /) -> bool:
        """In the driver: whether all its calls are done, and all that it has sent is here."""
    @property
    def lost(self) -> list[tuple[Activation, int, int, Any]]:
        """In the driver, for Python to take: the calls that will not be done. Each has a pin on its
        activation, its pool, its item, and its member, an error, or None if there was no member."""
    @property
    def unsent_inputs(self) -> list[Any]:
        """The messages with references that were held back and dropped, for Python to withdraw."""
    @property
    def holds_calls(self) -> bool: ...
    @property
    def exchanges(self) -> int: ...
    #: Whether a thread sends the calls that are held back. If not, the next one raises the alarm.
    is_tended: bool

    # In the driver.
    holds: int
    holds_exempt: bool
    #: Of executions whose outputs are not full, and of all. 0 is no limit for the second.
    max_running: int
    max_live: int
    #: The fewest places that a loop has, or 0.
    max_active: int
    def begin(self) -> Activation: ...
    def stage(self, messages: tuple[_Message, ...], /) -> tuple[Any, ...]:
        """One for each outgoing edge."""
    def has_room(self, is_exempt: bool, /) -> bool: ...
    def commit(self, activation: Activation, staged: tuple[Any, ...], is_exempt: bool, /) -> bool:
        """Number it and send its inputs, once, if there is room. Returns whether that is done."""
    #: For the driver to set before the first commit: those of the executions, and then by port
    #: those of a stream's first items.
    latencies: tuple[Latencies | None, ...]
    @property
    def submitted(self) -> int: ...
    @property
    def oldest(self) -> int | None: ...
    @property
    def tracked(self) -> list[Callable[[], Any]]:
        """Weak references to the messages with references that have come, for Python to take."""

    # In an actor.
    #: An action sets it to end its block's run there.
    verdict: int
    def attach(self, executor: Executor, actions: tuple[_Action, ...], /) -> None: ...
    def dispatch(self) -> bool:
        """Run blocks for a short while. Returns whether there are events or garbage."""
    def hold(self, below: int, /) -> None:
        """Run no block of the executions under this number."""
    @property
    def held_below(self) -> int: ...
    @property
    def unseen(self) -> set[int]:
        """The executions under `submitted` of which it has not heard."""
    @property
    def events(self) -> list[Any]:
        """For Python to take. A block's end is (activation, block, memo, whether a guard ended
        it), and comes with a pin on the activation."""
    @property
    def garbage(self) -> list[Any]:
        """The user's objects that ports have let go of, for Python to free."""
    @property
    def activation(self) -> Activation:
        """Inside an action."""
    @property
    def item(self) -> int: ...
    @property
    def rank(self) -> tuple[int, int] | None:
        """Of what is to be done next: its negated priority, and since when it has been ready."""
    def dispatch_before(self, rank: tuple[int, int], /) -> bool:
        """As `dispatch`, but it runs no block that comes after this rank."""
    def batch(self, block: int, lookahead: int, /) -> None:
        """Make it a batched block, of which an activation may have so many calls waiting."""
    def run_batch(
        self,
        block: int,
        at: int,
        execution: int,
        item: int,
        step: _Action,
        took_ns: int,
        gathers: bool,
        /,
    ) -> None:
        """`step` fills a list with an (activation, slots, action) for each call that is done. The
        action takes the place of action `at`, and is None if the slots have the results. With
        `gathers`, it first takes the calls that have arrived, and may return to make way for
        events."""
    @property
    def is_receiving(self) -> bool:
        """Whether something has arrived only in part."""

@final
class Activation:
    """One execution's state in one party."""

    priority: int
    #: It will not be committed.
    is_abandoned: bool
    has_failed: bool
    #: Let go of when the execution is over.
    owner: Callable[[], Any] | None
    def peek(self, port: int, ahead: int = 0, /) -> tuple[int, int, Any] | None:
        """An item's index, and its edge and message, or -1 and the object itself."""
    def __delitem__(self, port_first_and_count: tuple[int, int, int], /) -> None:
        """Use up the next items. Raises IndexError if `first` is no longer the next."""
    def ending(self, port: int, /) -> bytes | bool | None:
        """Once it has no next item and never will: a report, True at the end, or else False."""
    def is_complete(self, port: int, /) -> bool: ...
    def close_port(self, port: int, /) -> None: ...
    def keep_all(self) -> None:
        """Give credit for the items that have come, read or not."""
    def keep_rest(self) -> None:
        """As `keep_all`, and for those that come later too."""
    def cancel(self) -> None: ...
    def fail(self, failure: object, is_cancel: bool = False, /) -> bool:
        """Keep the first, and wake the waiters. Returns False if it has succeeded."""
    @property
    def failure(self) -> Any: ...
    def watch(self, token: object, woken: list[Any], /) -> None:
        """Append the token to the list at the next change."""
    def unwatch(self, token: object, /) -> None: ...
    def notify(self) -> None:
        """Count a change that Python has made."""
    def pin(self) -> None:
        """Keep the execution from being over here, until `unpin`."""
    def unpin(self) -> None: ...
    def stop(self, block: int, limit: int, report: bytes | None, /) -> None:
        """The block runs no item from `limit` on. Its edges get the report in that item's place."""
    def resume(self, block: int, at: int, action: _Action, slots: _Slots, took_ns: int, /) -> None:
        """Go on with a suspended block, with `action` in the place of action `at`."""
    def deliver(self, edge: int, index: int, message: object, size: int, /) -> None: ...
    def memo(self, block: int, replacement: object = ..., /) -> Any:
        """What the block holds until it ends, or held before the replacement."""
    def tell_pool(self, pool: int, notice: bytes, /) -> None:
        """In the driver: send it to the execution's calls in that pool, now and in future."""
    def calls(self) -> list[tuple[int, int, int]]:
        """In the driver: the pool, the member and the item of each call that is not done."""
    @property
    def held_inputs(self) -> object | None:
        """In the driver: None unless it waits for replicas with room."""
    @property
    def key(self) -> int:
        """What `find` takes: its number, or on a replica its call's ticket."""
    def is_finished(self, block: int, /) -> bool: ...
    def limit(self, block: int, /) -> int:
        """The first item that the block will not run, or 0 once it has ended."""
    def progress(self, block: int, /) -> tuple[str, int, str | None, int]:
        """Its phase and its item, and any "port", "block" or "edge" that it waits for. One that
        is ready only to skip the item has "guard" there."""
    @property
    def number(self) -> int: ...
    @property
    def began_ns(self) -> int: ...
    @property
    def changes(self) -> int: ...
    @property
    def missing(self) -> int:
        """In the driver: how many results and awaited actors are not done."""
    @property
    def full_edges(self) -> int: ...
    @property
    def is_live(self) -> bool: ...
    @property
    def is_submitted(self) -> bool: ...
    @property
    def is_cancelled(self) -> bool: ...

@final
class Call:
    """One call of a batched step."""

    args: tuple[Any, ...]
    size: float
    key: Any
    #: What fails it, in its turn.
    problem: Any
    @property
    def queue(self) -> CallQueue: ...
    @property
    def item(self) -> int: ...
    @property
    def level(self) -> int:
        """The negated priority."""
    @property
    def since_ns(self) -> int:
        """When its block was ready for it."""
    @property
    def added_ns(self) -> int: ...

@final
class CallQueue:
    """The calls of one activation that have not been given, in order. It is its block's memo."""

    #: Whether a batch that has begun has some of them.
    is_busy: bool
    #: In lockstep, the first item that not all members have.
    agreed: int
    then: Callable[[], None] | None
    def close(self, then: Callable[[], None], /) -> None:
        """Its block has ended. Keep `then`, and call `on_close`."""
    @property
    def activation(self) -> Activation: ...
    @property
    def calls(self) -> list[Call]: ...

@final
class CallList:
    """Those that wait for one block's batches: by priority, and then oldest first."""

    def __new__(cls, mailbox: Mailbox, block: int, /) -> Self: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Call]: ...
    def __contains__(self, call: Call, /) -> bool: ...
    def keep(self, args: tuple[Any, ...], on_close: Callable[[CallQueue], None], /) -> Call:
        """In the action of the block's step, which it suspends."""
    def first(self, most: int, /) -> list[Call] | None:
        """None if one of them has failed, or may not run now."""
    def remove(self, calls: list[Call], /) -> None:
        """Those that wait. They stay in their queues."""
    def take_out(
        self,
        calls: list[Call],
        outcomes: list[Any],
        results: list[Any] = ...,
        slots: tuple[int, ...] = ...,
        /,
    ) -> list[int]:
        """From their queues, with an outcome for `run_batch` for each. Returns the indexes of
        those whose slots it has not filled, such as for an exception."""

class Condition:
    """A source that is ready when `is_met()`, or the mailbox is closed. Subclass it directly."""

    def __new__(cls, mailbox: Mailbox, /, *_: Any) -> Self: ...
    @property
    def mailbox(self) -> Mailbox: ...

class ExecutionBase(Condition):
    """One execution in the driver, with a new activation. It is ready once it is settled. Any
    subclass is a source."""

    @property
    def activation(self) -> Activation: ...
    @property
    def outcome(self) -> Any: ...
    @property
    def is_settled(self) -> bool:
        """Whether its results are all there, or it has failed."""

    def is_met(self) -> bool: ...
    def wait(self, timeout: float | None, /) -> bool: ...
    def commit_plain(self, inputs: list[bytes | None], value: object, /) -> bool:
        """Submits it, if `dump_plain` takes the value and there is room now. `inputs` has a short
        message for each outgoing edge, or None where the value goes. If it is empty, this declines.
        The activation's owner becomes a weak reference to this object."""

    def set_result(self, outcome: Any, /) -> Any:
        """The first call wins. Returns the outcome."""

    def set_plain_result(self) -> Any:
        """If it has succeeded and each port holds a plain value: `set_result` with a list of those,
        and the ports are closed. Otherwise None."""

def create_arena(members: int, rings: tuple[tuple[int, tuple[int, ...]], ...], /) -> int:
    """A memfd with a ring for each (capacity, reading members)."""

def wait(sources: tuple[_Source, ...], timeout: float | None = None, /) -> int | None:
    """The index of the first ready source, or None on time-out."""

def sleep(sources: tuple[_Source, ...], /) -> int:
    """As `wait`, with no spinning first."""

def linger(sources: tuple[_Source, ...], seconds: float, /) -> bool:
    """Wait without sleeping, and return whether a source is ready."""

def arm(sources: tuple[_Source, ...], /) -> bool:
    """Ask for the sources' notifiers to be signalled, and return whether one is ready already."""

def unfetched_finalizer(report: Callable[[Any], object], /) -> Callable[[Any], object]:
    """A `__del__` for a tracked type, which runs no Python code. It reports the first frame of a
    message whose `references` is None."""

def memfd_create(name: str, /) -> int:
    """As in `os`, which has neither this nor the next in conda's Pythons. Closed on exec."""

def pidfd_open(pid: int, /) -> int: ...
def dump_plain(value: object, /) -> bytes | None:
    """A pickle that fits in a slot, for a small value of built-in types; otherwise None."""

_Slots: TypeAlias = list[Any]
_Action: TypeAlias = Callable[[_Slots], Any]
_Otherwise: TypeAlias = Callable[[_Slots, Any], None]

def reading(
    ring: RingReader, unpack: Callable[[Any], Any], slot: int, otherwise: _Otherwise, /
) -> _Action:
    """`unpack` is skipped for what `dump_plain` has made."""

def writing(
    ring: RingWriter,
    pack: Callable[[Any], Any],
    slot: int,
    otherwise: Callable[..., None],
    spent: tuple[int, ...] = (),
    /,
) -> _Action:
    """`pack` is skipped where `dump_plain` serves. `otherwise` also gets a message that was
    packed and could not be sent. If the message has loans, the `spent` slots are emptied, and a
    loan that something still refers to is then copied."""

def taking(
    mailbox: Mailbox,
    port: int,
    load: Callable[[int, Any], Any],
    slot: int,
    otherwise: _Otherwise,
    /,
) -> _Action:
    """`load` gets an edge and a message. It is skipped for a plain one that is used once."""

def putting(
    mailbox: Mailbox,
    edge: int,
    pack: Callable[[Any], Any] | None,
    slot: int,
    otherwise: Callable[..., None],
    spent: tuple[int, ...] = (),
    /,
) -> _Action:
    """As `writing`. On a local edge, `pack` replaces a value that could be changed."""

def calling(
    function: Callable[..., Any],
    arguments: tuple[int, ...],
    slot: int,
    refused: tuple[type, type],
    stopped: Latch,
    otherwise: _Otherwise,
    /,
) -> _Action | None:
    """Once stopped, or if an argument or the last slot is of a refused type, it calls `otherwise`
    with None for the exception. There is no action for more than 8 arguments."""

def span_of(contiguous: object, /) -> Span: ...
def span_at(address: int, size: int, owner: object, /) -> Span: ...
def copy_to(address: int, size: int, source: object, /) -> None: ...
def native_reducer(name: str, /) -> Callable[[Any, Any], None] | None:
    """For a name such as "float32_SUM", if the core has that reduction. The function takes `out`
    and a sequence of parts, all buffers of one size. `out` may be one of the parts."""

class Rounds:
    """The base of Messenger. Each peer is a link, its rank, its writer, its reader and its inbox.

    `locate` gives the address, bytes and dtype of an array that is not of `array_type`, or None.
    `make_plan` takes this object, a dtype, a number of bytes and an operation. The subclass has
    `_await_room`, `_await_piece`, `_catch_up` and `_raise_why_shut`, and Ctrl-C can come in those.
    """

    _thread: int
    _brief: float
    _notice: Any
    def __init__(
        self,
        rank: int,
        peers: tuple[tuple[Any, int, RingWriter, RingReader, Any], ...],
        array_type: type,
        locate: Callable[[Any], tuple[int, int, Any] | None],
        make_plan: Callable[..., tuple[bytes, Any, int] | None],
        /,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def calls(self) -> int: ...
    @property
    def _header(self) -> bytes: ...
    def _begin(self, words: bytes, /) -> None: ...
    def _swap(self, pieces: list[Any], /) -> None:
        """Each peer is sent the piece with its rank, which the buffer that it sent replaces."""

    def allreduce(self, send_buf: Any, recv_buf: Any, op: Any, /) -> bool:
        """A whole call, if the arrays are plain and have a plan. Otherwise it does nothing, and
        returns False. If it raises once `calls` has moved, the call has begun."""

def copy_parts(
    whole: object,
    rows: int,
    parts: tuple[object, ...],
    widths: tuple[int, ...],
    is_packing: bool,
    /,
) -> None:
    """Between `whole` and parts that are buffers or addresses. Each has its width in each row."""

def copy_arrays(pairs: tuple[tuple[Any, Any], ...], /) -> None:
    """Each pair is a target and a source. If it raises, nothing has been copied."""

def before_fork() -> None: ...
def after_fork_in_parent() -> None: ...
def after_fork_in_child() -> None: ...
