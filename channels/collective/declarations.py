"""What `create_collective_group` leaves in Ray's store for its actors.

    rank/<actor>/<token>/<rank>/<world size>   the GroupConfig; the token tells creations apart
    declaring/<token>                          there while those keys are being written
    leader/<token>                             the leader's address, while the group forms

A member's group lasts as long as its key, and the member removes the key when it leaves.
"""

import io
import pickle
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..platform import current_host
from ..platform.store import open_store
from .backends import Choice

__all__ = ["Assignment", "Declarations", "GroupConfig", "dead_ranks", "dumps", "leader_key"]


@dataclass(frozen=True)
class GroupConfig:
    choice: Choice
    #: Seconds that a call waits for all members to come.
    timeout: float | None
    #: By the wall clock. An execution that failed before this has left out none of its calls.
    created_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Assignment:
    """One actor's rank in a created group."""

    actor_id: str
    token: str
    rank: int
    world_size: int

    @property
    def key(self) -> str:
        return f"rank/{self.actor_id}/{self.token}/{self.rank}/{self.world_size}"


class Declarations:
    """The keys of one group name."""

    def __init__(self, group_name: str) -> None:
        self.store = open_store(f"collective/{group_name}")

    def declare(self, actor_ids: Sequence[str], ranks: Sequence[int], config: GroupConfig) -> None:
        token, value, pairs = uuid.uuid4().hex, dumps(config), zip(actor_ids, ranks, strict=True)
        assignments = [Assignment(actor_id, token, rank, len(ranks)) for actor_id, rank in pairs]
        try:
            self.store.set(f"declaring/{token}", b"yes")
            for assignment in assignments:
                self.store.set(assignment.key, value)
        except BaseException:
            self.withdraw(assignments)
            raise
        self.store.delete(f"declaring/{token}")

    def withdraw(self, assignments: Sequence[Assignment]) -> None:
        """Remove all keys of these groups, whose creator or leader may have been killed."""
        for assignment in assignments:
            self.store.delete(assignment.key)
        for token, assignment in {each.token: each for each in assignments}.items():
            self.store.delete(f"declaring/{token}")
            self.store.delete(leader_key(assignment))

    def is_complete(self, token: str) -> bool:
        """Whether all assignments have been written, so that a missing one has been given up."""
        return self.store.get(f"declaring/{token}") is None

    def assignments(self, actor_id: str | None = None) -> list[Assignment]:
        keys = self.store.keys("rank/" if actor_id is None else f"rank/{actor_id}/")
        rows = (key.split("/")[1:] for key in keys)
        return [Assignment(actor, token, int(rank), int(size)) for actor, token, rank, size in rows]

    def config(self, assignment: Assignment) -> GroupConfig | None:
        found = self.store.get(assignment.key)
        return None if found is None else pickle.loads(found)


def leader_key(assignment: Assignment | None) -> str:
    return f"leader/{assignment.token if assignment else ''}"


def dumps(value: object) -> bytes:
    """With Ray's pickler, which takes classes that other processes cannot import."""
    file = io.BytesIO()
    current_host().pickler(file).dump(value)
    return file.getvalue()


def dead_ranks(assignments: Sequence[Assignment]) -> list[int]:
    from ..platform.ray_members import is_actor_dead

    return [each.rank for each in assignments if is_actor_dead(each.actor_id)]
