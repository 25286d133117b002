"""Keeps the ObjectRefs and actor handles of unread results alive, and frees the graph's others."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from ....channels._native._core import Entry, ResultTable
from ....channels.codec.references import Fetchable, expire_except
from ....channels.platform import current_host
from ....channels.transport.base import EdgeWriter


class GraphReferences:
    """For the reactor's thread. Its Ray calls are made in the background."""

    def __init__(
        self,
        namespace: str,
        result_table: ResultTable,
        writers: Sequence[EdgeWriter],
        actors: Iterable[int],
    ) -> None:
        self._namespace = namespace
        self._result_table = result_table
        self._writers = writers
        #: The actors that have not said that they sent none.
        self.possible_senders = set(actors)
        self._first_unseen = 0

    def fetch_new(self) -> None:
        """Ray learns that the registry holds a reference only when the sender drops its own. If the
        sender is killed first, Ray frees an object that the driver owns and no longer holds."""
        first, self._first_unseen = self._first_unseen, self._result_table.completed
        newest_first = self._result_table.without_result()
        for reply in _fetchables(takewhile(lambda entry: entry.number >= first, newest_first)):
            if not reply.is_wanted:
                reply.is_wanted = True
                current_host().call_in_background(reply.fetch)

    def close(self) -> None:
        if self.possible_senders or any(writer.has_sent_references for writer in self._writers):
            expire_except(self._namespace, _fetchables(self._result_table.without_result()))


def _fetchables(entries: Iterable[Entry]) -> list[Fetchable]:
    replies = (reply for entry in entries for reply in entry.replies or ())
    return [reply for reply in replies if isinstance(reply, Fetchable)]
