"""Runs a script once, and waits for it."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ..modes import REPLICA
from ..plan.chunked import ChunkedArray, Storage, next_number
from ..plan.device import Device
from ..plan.replicas import copy_from_owners
from ..plan.script import SCRATCH, Script
from . import sweeper
from .devices import checked
from .graphs import graph_for
from .interpreter import FloatError
from .traffic import counters

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: The script of the function that `compile` is tracing.
tracing: ContextVar[Script | None] = ContextVar("tracing", default=None)
by_number = attrgetter("number")
_FLOAT_ERRORS = {
    "divide by zero": "divide",
    "overflow": "over",
    "underflow": "under",
    "invalid value": "invalid",
}


def new_script() -> Script:
    return Script(sweeper.real_storage)


def perform(
    planner: Callable[Concatenate[Script, _P], _T], /, *args: _P.args, **kwargs: _P.kwargs
) -> _T:
    """Plans an operation and runs it, or adds it to the function that is being traced."""
    script = tracing.get()
    if script is None:
        result = planner(script := new_script(), *args, **kwargs)
        run(script)
        return result
    now, edits = _errstate(), script.edits
    script.treatments = {e: now[kind] for e, kind in _FLOAT_ERRORS.items() if now[kind] != "call"}
    try:
        return planner(script, *args, **kwargs)
    except BaseException as error:
        if script.edits != edits:  # half of the operation has been recorded
            script.invalidated_by = script.invalidated_by or error
        raise


def trace(script: Script, function: Callable[[], Any]) -> Any:
    """Records the operations that it calls. "call" marks a floating-point error that it has set
    no treatment for, which is left to each caller's."""
    outside = _errstate()

    def in_driver(error: str, _flags: int) -> None:
        _treat_float_error(error, outside[_FLOAT_ERRORS[error]], "a compiled function")

    def traced() -> Any:
        tracing.set(script)
        with np.errstate(all="call", call=in_driver):
            return function()

    return copy_context().run(traced)  # so that Ctrl-C cannot leave this thread tracing


def refuse_tracing(what: str) -> None:
    if (script := tracing.get()) is not None:
        error = RuntimeError(
            f"{what} needs an array's values, which do not exist while arrays.compile() traces a "
            "function; return the array, and do this outside"
        )
        script.invalidated_by = script.invalidated_by or error
        raise error


class _Temporaries:
    """Those that must last from one execution to the next are an array like any other."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.number = next_number()
        sweeper.free_with(self, self.number, devices)


def note_failure(written: Iterable[Storage]) -> None:
    """Of a run that may have written on some devices and not on others."""
    for storage in written:
        if storage.mode is REPLICA and storage.layout.has_overlaps:
            storage.failed_writes += 1


def repair(storages: Iterable[Storage | None]) -> None:
    """Makes their replicas equal again, where a failure may have left them different. That waits
    for their next use, since an error is raised at once, while other devices may still be busy."""
    for storage in storages:
        if storage is not None and (failed := storage.failed_writes) != storage.repaired_writes:
            copy_from_owners(script := new_script(), ChunkedArray(storage), storage.layout.firsts)
            _run(script)
            storage.repaired_writes = failed


def run(script: Script) -> dict[Device, list[Any]]:
    """Returns each device's replies. An operation changes an array's values only in its last
    execution, so Ctrl-C finds that done wholly or not at all."""
    repair(script.slots)
    return _run(script)


def _run(script: Script) -> dict[Device, list[Any]]:
    stages = script.finish({SCRATCH})
    devices = sorted({device for stage in stages for device in stage}, key=by_number)
    if not devices:
        return {}
    temporaries = _Temporaries(devices) if len(stages) > 2 else None
    scratch = None if temporaries is None else temporaries.number
    numbers = [scratch if storage is None else storage.number for storage in script.slots]
    reports: list[tuple[Device, Any]] = []
    try:
        for position in range(max(len(stages) - 1, 1)):
            graph = graph_for(checked(devices), script.stages[position].pairs)
            garbage = [device.garbage.copy() for device in devices]
            requests = []
            for device, collected in zip(devices, garbage, strict=True):
                before = stages[position].get(device, [])
                after = stages[position + 1].get(device, []) if stages[1:] else []
                if position + 2 < len(stages):
                    after, stages[position + 1][device] = _split_after_arrivals(after)
                values = _values_taken(script.values.get(device, ()), [*before, *after])
                requests.append((tuple(collected), numbers, values, before, after))
            reports += zip(devices, [ref.get() for ref in graph.execute(*requests)], strict=True)
            forget_garbage(devices, garbage)
    except BaseException:
        note_failure(script.written)
        raise
    finally:
        del temporaries  # or a traceback would keep them
    return account(script.values.values(), reports)


def forget_garbage(devices: Sequence[Device], sent: Sequence[set[int]]) -> None:
    """Once the execution has succeeded: one that fails may not have begun on every device."""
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
    errors: list[FloatError] = []
    for device, (answers, _, noted) in reports:
        replies.setdefault(device, []).extend(answers)
        errors += noted
    for traffic in counters.get():
        traffic.from_driver += sum(map(_bytes_in, values))
        traffic.between_devices += sum(report[1] for _, report in reports)
        traffic.to_driver += sum(map(_bytes_in, replies.values()))
    for error, treatment in dict.fromkeys(errors):
        treatment = treatment or _errstate()[_FLOAT_ERRORS[error]]
        _treat_float_error(error, treatment, "a distributed array")
    return replies


def _bytes_in(values: Sequence[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _errstate() -> dict[str, str]:
    return {kind: str(treatment) for kind, treatment in np.geterr().items()}


def _treat_float_error(error: str, treatment: str, where: str) -> None:
    message = f"{error} encountered in {where}"
    if treatment == "raise":
        raise FloatingPointError(message)
    if treatment != "ignore":
        warnings.warn(message, RuntimeWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    frame: Any = sys._getframe(1)
    level, ours = 1, ("tensorwire.arrays", "contextlib", "numpy")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    return level
