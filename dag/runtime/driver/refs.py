"""What `execute` returns, and waiting for several of them."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from operator import attrgetter
from typing import Any, NoReturn, Protocol, TypeVar, cast

from ....channels._native import _core
from ....channels.arguments import Deadline, check_count, check_timeout
from ....channels.codec import Bundle
from ...compat.ref_base import RefBase
from ...errors import ResultTimeoutError

#: Searching for early failures takes about one part in this many of the time.
_SEARCH_RARITY = 20

_Ref = TypeVar("_Ref", bound="CompiledDAGRef")


class Resolver(Protocol):
    """What a ref needs of its graph's session."""

    graph_id: str
    #: If not, it is also a `_Watchable`.
    is_ordered: bool

    def resolve(self, entry: _core.Entry, echoes: Bundle | None, timeout: float | None) -> Any: ...

    async def resolve_async(self, entry: _core.Entry, echoes: Bundle | None) -> Any: ...

    def error_of(self, entry: _core.Entry) -> BaseException: ...

    def cancel(self, entry: _core.Entry) -> None: ...


class _Watch(Protocol):
    """A source for `_core.wait`, which is ready when `take` has something to return."""

    def take(self) -> Iterable[_core.Entry]:
        """The finished entries that it has not returned before."""

    def close(self) -> None: ...


class _Watchable(Protocol):
    def watch(self, entries: list[_core.Entry]) -> _Watch: ...


class CompiledDAGRef(RefBase):
    """One output of one execution, for `ray.get`, `get` or `await`.

    It can be read in any order, from any thread, and again, which gives the same object.
    If it is dropped, the execution still runs, and an error that nobody has read is logged.
    """

    __slots__ = ("_echoes", "_entry", "_index", "_session")

    def __init__(
        self, session: Resolver, entry: _core.Entry, index: int, echoes: Bundle | None
    ) -> None:
        self._session = session
        self._entry = entry
        self._index = index
        self._echoes = echoes

    def get(self, timeout: float | None = None) -> Any:
        """None waits for the graph's `get_timeout`, -1 for ever, and 0 not at all."""
        outcome = self._entry.outcome
        if outcome is None:
            outcome = self._session.resolve(self._entry, self._echoes, timeout)
        if type(outcome) is list:
            return outcome[self._index]
        raise self._session.error_of(self._entry)

    def done(self) -> bool:
        """Whether `get` would return or raise without waiting."""
        return self._entry.wait(0)

    def cancel(self) -> None:
        """Give up the execution, unless it has finished. All of its refs then raise
        TaskCancelledError, and its steps that have not begun are skipped. It never blocks."""
        self._session.cancel(self._entry)

    def __enter__(self: _Ref) -> _Ref:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self: _Ref) -> _Ref:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def as_future(self) -> "asyncio.Future[Any]":
        """For `asyncio.wait` and the like. Cancelling the future does not cancel the execution."""
        return asyncio.ensure_future(self)

    def __await__(self) -> Generator[Any, None, Any]:
        if self._entry.outcome is None:
            yield from self._session.resolve_async(self._entry, self._echoes).__await__()
        return self.get()

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "a compiled graph's ref cannot be copied or sent to another process; "
            "pass on its value, from ref.get()"
        )

    def __copy__(self) -> NoReturn:
        self.__reduce__()

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__reduce__()

    def __repr__(self) -> str:
        graph_id, execution = self._session.graph_id, self._entry.number
        return f"CompiledDAGRef({graph_id}, execution={execution}, output={self._index})"

    __str__ = __repr__


def _listed(refs: Iterable[CompiledDAGRef], caller: str) -> list[CompiledDAGRef]:
    if isinstance(refs, CompiledDAGRef):
        raise TypeError(f"{caller}() takes a list of refs, not one ref")
    listed = list(refs)
    for ref in listed:
        if not isinstance(ref, CompiledDAGRef):
            raise TypeError(f"{caller}() takes the refs that execute() returns, not {ref!r}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{caller}() was given the same ref twice")
    return listed


class _Watched:
    """The unfinished refs of unordered graphs, whose sessions say which have finished."""

    def __init__(self, refs: Iterable[CompiledDAGRef], cleanup: ExitStack) -> None:
        self.refs: dict[_core.Entry, list[CompiledDAGRef]] = defaultdict(list)
        entries: dict[Resolver, list[_core.Entry]] = defaultdict(list)
        for ref in refs:
            if ref._entry not in self.refs:
                entries[ref._session].append(ref._entry)
            self.refs[ref._entry].append(ref)
        #: With how many entries each has yet to return.
        self.watches: dict[_Watch, int] = {}
        for session, own in entries.items():
            watch = cast(_Watchable, session).watch(own)
            cleanup.callback(watch.close)
            self.watches[watch] = len(own)

    def take(self) -> list[CompiledDAGRef]:
        done: list[CompiledDAGRef] = []
        for watch in list(self.watches):
            for entry in watch.take():
                done += self.refs.pop(entry)
                self.watches[watch] -= 1
            if not self.watches[watch]:
                del self.watches[watch]
        return done


def _by_graph(refs: Iterable[CompiledDAGRef]) -> dict[Resolver, deque[CompiledDAGRef]]:
    queues: dict[Resolver, deque[CompiledDAGRef]] = defaultdict(deque)
    for ref in sorted(refs, key=attrgetter("_entry.number")):
        queues[ref._session].append(ref)
    return queues


def _finishing(
    pending: list[CompiledDAGRef], deadline: Deadline
) -> Generator[list[CompiledDAGRef], None, None]:
    """Batches of refs as they finish, until all have or time is up.

    An ordered graph finishes its executions in order, so only its oldest is looked at. One that
    fails or is cancelled may do so out of order, and is found by a look at them all, which is made
    no more often than pays."""
    with ExitStack() as cleanup:
        queues = _by_graph(ref for ref in pending if ref._session.is_ordered)
        watched = _Watched((ref for ref in pending if not ref._session.is_ordered), cleanup)
        order, next_search = {ref: position for position, ref in enumerate(pending)}, 0.0
        pending.clear()  # nothing here may keep a result that has been yielded
        while queues or watched.refs:
            done = watched.take()
            searches, start = time.monotonic() >= next_search, time.thread_time()
            for session, queue in list(queues.items()):
                while queue and queue[0].done():
                    done.append(queue.popleft())
                for _ in range(len(queue) if searches else 0):
                    (done if queue[0].done() else queue).append(queue[0])
                    queue.popleft()
                if not queue:
                    del queues[session]
            if searches:
                next_search = time.monotonic() + _SEARCH_RARITY * (time.thread_time() - start)
            if done:
                done.sort(key=order.pop)
                yield done
                continue
            seconds = deadline.left_up_to(max(next_search - time.monotonic(), 0))
            if not _wait_for_any((queue[0] for queue in queues.values()), watched, seconds):
                everything = chain.from_iterable(queues.values())
                if not _wait_for_any(everything, watched, deadline.left()):
                    return
                next_search = 0.0


def _wait_for_any(refs: Iterable[CompiledDAGRef], watched: _Watched, timeout: float | None) -> bool:
    sources: tuple[Any, ...] = (*(ref._entry for ref in refs), *watched.watches)
    return _core.wait(sources, timeout) is not None


def wait(
    refs: Iterable[CompiledDAGRef], *, num_returns: int = 1, timeout: float | None = None
) -> tuple[list[CompiledDAGRef], list[CompiledDAGRef]]:
    """As `ray.wait`: at most `num_returns` finished refs, and the rest, both in the given order.

    The refs may be of several graphs. A failed or cancelled execution counts as finished.
    """
    listed = _listed(refs, "wait")
    deadline = Deadline(check_timeout(timeout))
    if not listed:
        return [], []
    num_returns = check_count(num_returns, "num_returns", len(listed))
    ready: set[CompiledDAGRef] = set()
    for batch in _finishing(listed.copy(), deadline):
        ready.update(batch[: num_returns - len(ready)])
        if len(ready) == num_returns:
            break
    return [ref for ref in listed if ref in ready], [ref for ref in listed if ref not in ready]


def as_completed(
    refs: Iterable[CompiledDAGRef], timeout: float | None = None
) -> Iterator[CompiledDAGRef]:
    """Yield each ref as it finishes. `timeout` is for them all, counted from this call."""
    listed = _listed(refs, "as_completed")
    batches = _finishing(listed, Deadline(check_timeout(timeout)))

    def generate(left: int) -> Iterator[CompiledDAGRef]:
        for batch in batches:
            left -= len(batch)
            batch.reverse()
            while batch:
                yield batch.pop()
        if left:
            raise ResultTimeoutError(f"{left} result(s) were not finished within {timeout} s")

    return generate(len(listed))
