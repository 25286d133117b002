"""The places that `create_collective_group` holds for its actors.

Each is a key, `place/<actor>/<token>/<rank>/<world size>`, and the token tells one creation from
the next. A member's group lasts as long as its key, and it removes the key when it leaves.
While they are being written, there is also a key `declaring/<token>`.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from .backends import Choice
from .notes import Notes

__all__ = [
    "Place",
    "Terms",
    "dead_ranks",
    "declare",
    "finish",
    "is_complete",
    "is_standing",
    "places",
]


@dataclass(frozen=True)
class Terms:
    choice: Choice
    #: Seconds that a call waits for the members to meet.
    timeout: float | None


@dataclass(frozen=True)
class Place:
    actor_id: str
    token: str
    rank: int
    world_size: int

    @property
    def key(self) -> str:
        return f"place/{self.actor_id}/{self.token}/{self.rank}/{self.world_size}"


def declare(notes: Notes, actor_ids: Sequence[str], ranks: Sequence[int], terms: Terms) -> None:
    token = uuid.uuid4().hex
    held = [Place(id_, token, rank, len(ranks)) for id_, rank in zip(actor_ids, ranks, strict=True)]
    try:
        notes.put(f"declaring/{token}", True)
        for place in held:
            notes.put(place.key, terms)
    except BaseException:
        for place in held:
            notes.store.delete(place.key)
        raise
    finally:
        finish(notes, token)


def finish(notes: Notes, token: str) -> None:
    notes.store.delete(f"declaring/{token}")


def is_complete(notes: Notes, token: str) -> bool:
    """Whether all its places have been written, so that a missing one has been given up."""
    return notes.get(f"declaring/{token}") is None


def places(notes: Notes, actor_id: str | None = None) -> list[Place]:
    keys = notes.store.keys("place/" if actor_id is None else f"place/{actor_id}/")
    fields = (key.split("/")[1:] for key in keys)
    return [Place(actor, token, int(rank), int(size)) for actor, token, rank, size in fields]


def is_standing(held: Sequence[Place]) -> bool:
    """Whether these are all the places of a group, and none of its actors is dead."""
    return bool(held) and len(held) >= held[0].world_size and not dead_ranks(held)


def dead_ranks(held: Sequence[Place]) -> list[int]:
    from ..platform.ray_members import is_actor_dead

    return [place.rank for place in held if is_actor_dead(place.actor_id)]
