"""Tells apart the joins of one name, for groups from `init_collective_group`.

A member may give up a join before the group has formed, and join again. A slower member's first
join must not then meet its second. So each process counts its joins, and the members compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass

__all__ = ["JoinCount", "ranks_ahead"]


@dataclass
class JoinCount:
    """Of one name in one process."""

    total: int = 0
    #: Those that have ended without a group, since the last that had one.
    given_up: int = 0


def ranks_ahead(counts: Sequence[JoinCount]) -> list[int]:
    """The members whose join is a later one than some other member's.

    Equal totals are enough, as a member can leave a group just before it hears that it has formed.
    They are not needed, as a new process can take a rank."""
    if len({count.total for count in counts}) == 1:
        return []
    most = max(count.given_up for count in counts)
    ahead = [rank for rank, count in enumerate(counts) if count.given_up == most]
    return ahead if len(ahead) < len(counts) else []
