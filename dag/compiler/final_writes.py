"""Finds the writes after which an actor has no further use for a value's memory. Only those may
hand over a `shared_empty` buffer, since its reader is free to write to it."""

from collections.abc import Sequence

from .plan import Compute, Operation, Write


def final_writes(operations: Sequence[Operation]) -> set[Write]:
    """A step's result may be a view of its other results, or of an earlier step's that it took."""
    parent: dict[int, int] = {}  # union-find, of the slots that may share memory

    def root(slot: int) -> int:
        while parent[slot] != slot:
            parent[slot] = parent[parent[slot]]
            slot = parent[slot]
        return slot

    for operation in operations:
        if isinstance(operation, Compute):
            first = operation.results[0]
            parent.update(dict.fromkeys(operation.results, first))
            parent.update({root(slot): first for slot in operation.uses if slot in parent})
    last: dict[int, Operation] = {}
    for operation in operations:
        if isinstance(operation, (Compute, Write)):
            used = operation.uses if isinstance(operation, Compute) else (operation.slot,)
            last.update({root(slot): operation for slot in used if slot in parent})
    return {operation for operation in last.values() if isinstance(operation, Write)}
