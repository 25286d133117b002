"""What `execute` returns, and waiting for several of them."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, NoReturn, Protocol

from ....channels._native import _core
from ....channels.arguments import Deadline, check_count, check_timeout
from ....channels.codec import Bundle
from ...compat.ref_base import RefBase
from ...errors import ResultTimeoutError

#: Searching for early failures takes about one part in this many of the time.
_SEARCH_RARITY = 20


class Resolver(Protocol):
    """What a ref needs of its graph's session."""

    graph_id: str

    def resolve(self, entry: _core.Entry, echoes: Bundle | None, timeout: float | None) -> Any: ...

    async def resolve_async(self, entry: _core.Entry, echoes: Bundle | None) -> Any: ...

    def error_of(self, entry: _core.Entry) -> BaseException: ...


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


def _by_graph(refs: list[CompiledDAGRef]) -> dict[Resolver, deque[CompiledDAGRef]]:
    queues: dict[Resolver, deque[CompiledDAGRef]] = defaultdict(deque)
    for ref in sorted(refs, key=attrgetter("_entry.number")):
        queues[ref._session].append(ref)
    return queues


def _finishing(pending: list[CompiledDAGRef], deadline: Deadline) -> Iterator[list[CompiledDAGRef]]:
    """Batches of refs as they finish, until all have or time is up.

    A graph finishes its executions in order, so only its oldest is looked at. One that fails may
    do so out of order, and is found by a look at them all, which is made no more often than
    pays."""
    queues = _by_graph(pending)
    order, next_search = {ref: position for position, ref in enumerate(pending)}, 0.0
    pending.clear()  # nothing here may keep a result that has been yielded
    while queues:
        done: list[CompiledDAGRef] = []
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
        if not _wait_for_any((queue[0] for queue in queues.values()), seconds):
            if not _wait_for_any(chain.from_iterable(queues.values()), deadline.left()):
                return
            next_search = 0.0


def _wait_for_any(refs: Iterable[CompiledDAGRef], timeout: float | None) -> bool:
    return _core.wait(tuple(ref._entry for ref in refs), timeout) is not None


def wait(
    refs: Iterable[CompiledDAGRef], *, num_returns: int = 1, timeout: float | None = None
) -> tuple[list[CompiledDAGRef], list[CompiledDAGRef]]:
    """As `ray.wait`: at most `num_returns` finished refs, and the rest, both in the given order.

    The refs may be of several graphs. A failed execution counts as finished.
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
