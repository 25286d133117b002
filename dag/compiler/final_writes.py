"""Finds the writes after which an actor has no further use for a value's memory. Only those may
hand over a `shared_empty` buffer, since its reader is free to write to it."""

from collections.abc import Sequence

from .plan import Compute, Operation, Write


def final_writes(operations: Sequence[Operation]) -> set[Write]:
    """A step's result may be a view of its other results, or of an earlier step's that it took."""
    kin: dict[int, int] = {}

    def family(slot: int) -> int:
        while kin[slot] != slot:
            kin[slot] = kin[kin[slot]]
            slot = kin[slot]
        return slot

    for operation in operations:
        if isinstance(operation, Compute):
            first = operation.results[0]
            kin.update(dict.fromkeys(operation.results, first))
            kin.update({family(slot): first for slot in operation.uses if slot in kin})
    last: dict[int, Operation] = {}
    for operation in operations:
        if isinstance(operation, (Compute, Write)):
            used = operation.uses if isinstance(operation, Compute) else (operation.slot,)
            last.update({family(slot): operation for slot in used if slot in kin})
    return {operation for operation in last.values() if isinstance(operation, Write)}
