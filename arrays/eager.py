"""Runs a script once, and waits for it."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import numpy as np

from .devices import Device
from .graphs import graph_for
from .script import SCRATCH, Script
from .spread import next_number
from .traffic import counters

#: The script of the function that `compile` is tracing.
tracing: ContextVar[Script | None] = ContextVar("tracing", default=None)
by_number = attrgetter("number")
_FLOAT_ERRORS = {
    "divide by zero": "divide",
    "overflow": "over",
    "underflow": "under",
    "invalid value": "invalid",
}


@contextmanager
def planning() -> Iterator[Script]:
    """The script for an operation, which has run by the end of the block unless it is traced."""
    script = tracing.get()
    if script is None:
        yield (script := Script())
        run(script)
    else:
        yield script


def refuse_tracing(what: str) -> None:
    if tracing.get() is not None:
        raise RuntimeError(
            f"{what} needs an array's values, which do not exist while arrays.compile() traces a "
            "function; return the array, and do this outside"
        )


def run(script: Script) -> dict[Device, list[Any]]:
    """Returns each device's replies. An operation writes to existing chunks only in its last
    stage, which is part of one execution, so Ctrl-C finds that done wholly or not at all."""
    stages = script.finish({SCRATCH})
    devices = sorted({device for stage in stages for device in stage}, key=by_number)
    if not devices:
        return {}
    # Temporaries that must last from one execution to the next are an array like any other.
    scratch = next_number() if len(stages) > 2 else None
    numbers = [scratch if storage is None else storage.number for storage in script.slots]
    reports: list[tuple[Device, Any]] = []
    try:
        for position in range(max(len(stages) - 1, 1)):
            graph = graph_for(checked(devices), script.stages[position].pairs)
            garbage = [device.garbage.copy() for device in devices]
            messages = []
            for device, collected in zip(devices, garbage, strict=True):
                before = stages[position].get(device, [])
                after = stages[position + 1].get(device, []) if stages[1:] else []
                if position + 2 < len(stages):
                    after, stages[position + 1][device] = _split_after_arrivals(after)
                values = _values_taken(script.values.get(device, ()), [*before, *after])
                messages.append(((tuple(collected), numbers, values), before, after))
            refs = graph.execute(*messages)
            forget_garbage(devices, garbage)
            reports += zip(devices, [ref.get() for ref in refs], strict=True)
    finally:
        if scratch is not None:
            for device in devices:
                device.discard(scratch)
    return account(script.values.values(), reports)


def checked(devices: Sequence[Device]) -> Sequence[Device]:
    for device in devices:
        device.check()
    return devices


def forget_garbage(devices: Sequence[Device], sent: Sequence[set[int]]) -> None:
    for device, collected in zip(devices, sent, strict=True):
        device.garbage -= collected


def _split_after_arrivals(program: list[Any]) -> tuple[list[Any], list[Any]]:
    count = max((n + 1 for n, (name, *_) in enumerate(program) if name == "receive"), default=0)
    return program[:count], program[count:]


def _values_taken(values: Sequence[Any], program: list[Any]) -> dict[int, Any]:
    return {each[2]: values[each[2]] for each in program if each[0] == "take"} if values else {}


def account(
    values: Iterable[Sequence[Any]], reports: Sequence[tuple[Device, Any]]
) -> dict[Device, list[Any]]:
    """Counts the traffic, and treats floating-point errors as our `numpy.errstate` says."""
    replies: dict[Device, list[Any]] = {}
    errors: list[str] = []
    for device, (answers, _, noted) in reports:
        replies.setdefault(device, []).extend(answers)
        errors += noted
    for traffic in counters.get():
        traffic.from_driver += sum(map(_bytes_in, values))
        traffic.between_devices += sum(report[1] for _, report in reports)
        traffic.to_driver += sum(map(_bytes_in, replies.values()))
    for error in dict.fromkeys(errors):
        _treat_float_error(error)
    return replies


def _bytes_in(values: Sequence[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _treat_float_error(error: str) -> None:
    treatment = dict(np.geterr())[_FLOAT_ERRORS[error]]
    message = f"{error} encountered in a distributed array"
    if treatment == "raise":
        raise FloatingPointError(message)
    if treatment != "ignore":
        warnings.warn(message, RuntimeWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    frame: Any = sys._getframe(1)
    level, ours = 1, (str(__package__), "contextlib", "numpy")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    return level
