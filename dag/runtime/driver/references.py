"""Keeps the ObjectRefs and actor handles of unread results alive, and frees the graph's others."""

import time
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ....channels._native._core import Entry, ResultTable
from ....channels.arguments import Deadline
from ....channels.codec.references import Fetchable, expire_except
from ....channels.platform.running import is_ray_running
from ....channels.transport.base import EdgeWriter
from .unordered.table import ExecutionTable

#: How long teardown waits for each fetch. Only a Ray that is in trouble takes so long.
FETCH_SECONDS = 1.0
_POLL_SECONDS = 0.002


class GraphReferences:
    """Its Ray calls are made in the background. All but the wait is for the reactor's thread."""

    def __init__(
        self,
        namespace: str,
        result_table: ResultTable | ExecutionTable,
        writers: Sequence[EdgeWriter],
        actors: Iterable[int],
    ) -> None:
        self._namespace = namespace
        self._result_table = result_table
        self._writers = writers
        #: The actors that have not said that they sent none.
        self.possible_senders = set(actors)
        self._first_unseen = 0
        self._is_fetching = False

    def fetch_new(self) -> None:
        """Ray learns that the registry holds a reference only when the sender drops its own. If the
        sender is killed first, Ray frees an object that the driver owns and no longer holds."""
        for reply in self._new():
            reply.fetch_in_background()

    def _new(self) -> list[Fetchable]:
        if isinstance(table := self._result_table, ExecutionTable):
            return table.new_fetchables()
        first, self._first_unseen = self._first_unseen, table.completed
        return _fetchables(takewhile(lambda entry: entry.number >= first, table.without_result()))

    def _unread(self) -> list[Fetchable]:
        if isinstance(table := self._result_table, ExecutionTable):
            return table.fetchables()
        return _fetchables(table.without_result())

    def close(self) -> None:
        if self.possible_senders or any(writer.has_sent_references for writer in self._writers):
            kept = self._unread()
            self._is_fetching = bool(kept)
            expire_except(self._namespace, kept)

    def wait_until_fetched(self) -> None:
        """After `close`, for as long as the fetches make progress."""
        if self._is_fetching:
            all(map(_wait_for_fetch, self._unread()))
            self._is_fetching = False


def _wait_for_fetch(reply: Fetchable) -> bool:
    deadline = Deadline(FETCH_SECONDS)
    while reply.references is None and is_ray_running() and not deadline.passed:
        time.sleep(_POLL_SECONDS)
    return reply.references is not None


def _fetchables(newest_first: Iterable[Entry]) -> list[Fetchable]:
    """Oldest first, which is the order of the fetches."""
    replies = [reply for entry in newest_first for reply in entry.replies or ()]
    return [reply for reply in reversed(replies) if isinstance(reply, Fetchable)]
