"""Finds the writes after which an actor has no further use for a value. Only those may hand over
a `shared_empty` buffer, since its reader is free to write to it."""

from collections.abc import Sequence

from .plan import Compute, Operation, Write


def final_writes(operations: Sequence[Operation]) -> dict[Write, tuple[int, ...]]:
    """Each with the slots that may still refer to its buffers, though nothing will read them."""
    last: dict[int, Operation] = {}
    for operation in operations:
        if isinstance(operation, Compute):
            last.update(dict.fromkeys((*operation.uses, *operation.fills), operation))
        elif isinstance(operation, Write):
            last[operation.slot] = operation
    final: dict[Write, tuple[int, ...]] = {}
    spent: list[int] = []
    for operation in operations:
        if isinstance(operation, Compute):
            spent = [s for s in (*operation.uses, *operation.fills) if last[s] is operation]
        elif isinstance(operation, Write) and last[operation.slot] is operation:
            final[operation] = (operation.slot, *spent)
    return final
