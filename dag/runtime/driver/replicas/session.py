"""The session of a graph that has replicas."""

from typing import Any

from .....channels.codec import Bundle, Message
from ...keys import hash_key
from ...lanes import LaneWriter
from ...mailbox import detached
from ..inputs import InputSignature
from ..unordered.session import UnorderedSession
from .roster import Roster


class ReplicatedSession(UnorderedSession):
    """An input is packed once for each of its channels. The hashes of the keys follow those."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        driver = self.plan.driver
        parts = [*driver.sent.values(), *driver.echoes, *driver.keys]
        self._signature = InputSignature(parts, driver.positions)
        self._has_lanes = [type(writer) is LaneWriter for writer in self._writers]
        laned = next((writer for writer in self._writers if type(writer) is LaneWriter), None)
        self.mailbox = self._mailbox
        self.roster = self.supervisor.roster = Roster(
            self.plan, self._mailbox, self._control, laned
        )
        self.roster.supervision = self.supervisor

    def _plain_inputs(self) -> list[bytes | None]:
        driver = self.plan.driver
        is_plain = all(type(one) is LaneWriter or one.is_plain for one in self._writers)
        self._may_commit_plain = self._pack_one is not None and is_plain and not driver.keys
        return super()._plain_inputs()

    def _pack(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], Bundle | None]:
        values = self._signature.select(args, kwargs)
        count = len(values) - len(self.plan.driver.keys)
        hashes = tuple(map(hash_key, values[count:]))
        messages, echoes = self._pack_values(values[:count], None)
        return (*messages, *hashes), echoes

    def _stage(self, messages: tuple[Message, ...]) -> tuple[Any, ...]:
        """A call may be held back, so a large input for replicas is copied to private memory."""
        for message, has_lanes in zip(messages[1:], self._has_lanes, strict=False):
            if has_lanes:
                detached(message)
        hashes = messages[1 + len(self._writers) :]
        return self._mailbox.stage((*self._in_order(messages), *hashes))
