"""What a batched method returns."""

from collections.abc import Mapping, Set
from typing import Any, TypeAlias, cast

#: Of an error and its causes.
Tracebacks: TypeAlias = list[tuple[BaseException, Any]]


class Returned:
    """It takes the tracebacks off the errors among the results. The method's frame holds those
    errors, so each would be in a cycle that keeps all of the batch's arguments."""

    __slots__ = ("results", "tracebacks")

    def __init__(self, results: Any) -> None:
        self.results = results
        entries = enumerate(results) if isinstance(results, (list, tuple)) else ()
        #: By the index of the entry.
        self.tracebacks = {n: tracebacks_of(e) for n, e in entries if isinstance(e, BaseException)}
        for tracebacks in self.tracebacks.values():
            take_off(tracebacks)


def as_list(returned: Any, count: int, label: str) -> list[Any]:
    """A tuple serves too, and so do the rows of an array."""
    if type(returned) is not list:
        is_table = hasattr(type(returned), "columns")  # iterating over a DataFrame gives those
        is_one = is_table or isinstance(returned, (str, bytes, bytearray, Mapping, Set))
        if is_one or not hasattr(returned, "__len__") or getattr(returned, "ndim", 1) == 0:
            raise TypeError(
                f"{label} is batched, so it must return a list with a result for each call, but "
                f"it returned one {type(returned).__name__}"
            )
        returned = list(returned)
    if len(returned) != count:
        raise ValueError(
            f"{label} was given a batch of length {count}, but returned a list of length "
            f"{len(returned)}"
        )
    return cast(list[Any], returned)


def tracebacks_of(error: BaseException) -> Tracebacks:
    found: dict[int, tuple[BaseException, Any]] = {}
    pending: list[BaseException | None] = [error]
    while pending:
        if (one := pending.pop()) is not None and id(one) not in found:
            found[id(one)] = one, one.__traceback__
            pending += one.__cause__, one.__context__
    return list(found.values())


def take_off(tracebacks: Tracebacks) -> None:
    for error, _ in tracebacks:
        BaseException.with_traceback(error, None)
