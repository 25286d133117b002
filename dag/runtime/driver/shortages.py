"""Works out whether actors cannot start because others hold their resources."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

#: Ray counts resources in ten-thousandths.
UNIT = 10_000

#: Units, by the name of the resource.
Amounts = Mapping[str, int]


class Claim(NamedTuple):
    """What one actor asks for."""

    class_name: str
    amounts: Amounts
    #: None until the actor is alive. It may then be waiting, or only starting slowly.
    node: str | None


def scarce_resources(
    totals: Mapping[str, Amounts], own: Collection[Claim], others: Collection[Claim]
) -> set[str]:
    """The resources for lack of which `own` cannot all start while `others` live. There are none
    if they might all start, or if they could not even without the others.

    It goes by the nodes' totals, since what is free now also depends on tasks, which end."""
    needs = [claim.amounts for claim in own if claim.node is None]
    rooms = _rooms(totals, [*own, *others])
    if _might_fit(needs, rooms) or not _might_fit(needs, _rooms(totals, own)):
        return set()
    names = {name for need in needs for name in need}
    alone = {name: [{name: need[name]} for need in needs if name in need] for name in names}
    return {name for name in names if not _might_fit(alone[name], rooms)} or names


def total_of(claims: Iterable[Claim]) -> Counter[str]:
    return sum((Counter(claim.amounts) for claim in claims), Counter())


def _rooms(totals: Mapping[str, Amounts], claims: Iterable[Claim]) -> list[Counter[str]]:
    rooms = {node: Counter(amounts) for node, amounts in totals.items()}
    for claim in claims:
        if claim.node in rooms:
            rooms[claim.node] -= Counter(claim.amounts)
    return list(rooms.values())


def _might_fit(needs: Collection[Amounts], rooms: list[Counter[str]]) -> bool:
    """Packing them is hard in general. This errs only by saying True."""
    wanted = [Counter(need) for need in needs]
    for shape in {frozenset(need.items()) for need in needs}:
        as_large = sum(all(need[name] >= units for name, units in shape) for need in wanted)
        if as_large > sum(min(room[name] // units for name, units in shape) for room in rooms):
            return False
    return sum(wanted, Counter()) <= sum(rooms, Counter())
