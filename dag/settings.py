"""A graph's settings, and where they come from.

In order: an argument of `compile`, the DAGContext, `TENSORWIRE_<NAME>`, `RAY_CGRAPH_<name>`.
All are read when the graph is compiled.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..channels.arguments import check_count, check_timeout
from ..channels.communicators.base import is_communicator
from ..channels.control.sockets import (
    DEFAULT_PEER_TIMEOUT,
    PortRange,
    check_peer_timeout,
    check_port_range,
)
from .text import printable

#: In the order of Ray's positional parameters.
_COMPILE_OPTIONS = (
    "submit_timeout",
    "buffer_size_bytes",
    "enable_asyncio",
    "max_inflight_executions",
    "max_buffered_results",
    "overlap_gpu_communication",
    "default_communicator",
    "get_timeout",
    "teardown_timeout",
    "also",
    "port_range",
    "peer_timeout",
    "ordered",
    "stream_buffer_items",
    "stream_buffer_bytes",
    "name",
    "metrics",
)
_LONGEST_NAME = 100
NVTX = "ENABLE_NVTX_PROFILING"
TORCH_PROFILER = "ENABLE_TORCH_PROFILING"
#: Ray's, each with what takes its place.
_REPLACED_SWITCHES = {
    "ENABLE_PROFILING": "graph.profile()",
    "VISUALIZE_SCHEDULE": "graph.explain()",
}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def name_options(args: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    """Give `compile`'s arguments their plain names. Ray spells most with an underscore."""
    if len(args) > _COMPILE_OPTIONS.index("get_timeout"):
        raise TypeError(f"compile() was given {len(args)} positional arguments, which is too many")
    named = dict(zip(_COMPILE_OPTIONS, args, strict=False))
    for spelling, value in options.items():
        name = spelling.removeprefix("_")
        if name not in _COMPILE_OPTIONS:
            known = ", ".join(sorted(_COMPILE_OPTIONS))
            raise TypeError(f"compile() has no option {spelling!r}; it has {known}")
        if name in named:
            raise TypeError(f"compile() was given the option {name!r} twice")
        named[name] = value
    return named


def check_switch(value: object, name: str) -> bool:
    if value in (True, False):
        return bool(value)
    raise ValueError(f"{name} must be true or false, not {value!r}")


def _choose_name(given: object, default: str) -> str:
    if given is None:
        return printable(default)[:_LONGEST_NAME]
    if not isinstance(given, str):
        raise TypeError(f"a graph's name must be a string, not {given!r}")
    if not 0 < len(given) <= _LONGEST_NAME:
        raise ValueError(
            f"a graph's name must have from 1 to {_LONGEST_NAME} characters, not {len(given):,}"
        )
    if given.isspace() or not given.isprintable():
        raise ValueError(f"a graph's name must be one line of visible text, not {given!r}")
    return str.__str__(given)  # the text itself, also of a member of an Enum


def _check_limit(value: object, name: str) -> int | None:
    return None if value == -1 else check_count(value, name)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "submit_timeout": check_timeout,
    "get_timeout": check_timeout,
    "teardown_timeout": check_timeout,
    "read_iteration_timeout": check_timeout,
    "buffer_size_bytes": check_count,
    "max_inflight_executions": _check_limit,
    "max_buffered_results": _check_limit,
    "overlap_gpu_communication": check_switch,
    "port_range": check_port_range,
    "peer_timeout": check_peer_timeout,
    "stream_buffer_items": check_count,
    "stream_buffer_bytes": check_count,
    "metrics": check_switch,
}


def _from_environment(name: str, check: Callable[[Any, str], Any]) -> Any:
    """The checked value as it was written, so that -1 stays distinct from unset."""
    suffix = "read_iteration_timeout_s" if name == "read_iteration_timeout" else name
    spellings = (f"TENSORWIRE_{suffix.upper()}", f"TENSORWIRE_{suffix}", f"RAY_CGRAPH_{suffix}")
    for variable in spellings:
        if text := os.environ.get(variable, "").strip():
            value = _WORDS.get(text.lower(), _number(text))
            try:
                check(value, variable)
            except TypeError as error:
                raise ValueError(str(error)) from None
            return value
    return None


def profiler_in_environment() -> str | None:
    chosen = [name for name in (NVTX, TORCH_PROFILER) if _from_environment(name, check_switch)]
    if len(chosen) > 1:
        raise ValueError(f"{NVTX} and {TORCH_PROFILER} are both set, and exclude each other")
    return chosen[0] if chosen else None


def _number(text: str) -> int | float | str:
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number


class DAGContext:
    """This process's defaults for the graphs that it compiles from now on.

    A field that was not assigned, or was assigned None, follows the environment, and is None
    if that says nothing: no time-out and no limit.
    """

    submit_timeout: float | None
    get_timeout: float | None
    teardown_timeout: float | None
    read_iteration_timeout: float | None
    buffer_size_bytes: int | None
    max_inflight_executions: int | None
    max_buffered_results: int | None
    overlap_gpu_communication: bool | None
    port_range: Any
    peer_timeout: float | None
    stream_buffer_items: int | None
    stream_buffer_bytes: int | None
    metrics: bool | None

    _current: ClassVar["DAGContext"]

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    @staticmethod
    def get_current() -> "DAGContext":
        return DAGContext._current

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _CHECKS:
            raise AttributeError(f"DAGContext has no field {name!r}; it has {', '.join(_CHECKS)}")
        if value is None:
            vars(self).pop(name, None)
        else:
            _CHECKS[name](value, f"DAGContext.{name}")
            vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in _CHECKS:
            raise AttributeError(f"DAGContext has no field {name!r}")
        return _from_environment(name, _CHECKS[name])

    def __repr__(self) -> str:
        return f"DAGContext({', '.join(f'{name}={getattr(self, name)!r}' for name in _CHECKS)})"


DAGContext._current = DAGContext()


@dataclass(frozen=True)
class Settings:
    """Checked values. None is no limit."""

    name: str = ""
    submit_timeout: float | None = None
    get_timeout: float | None = None
    #: How long `teardown` waits for accepted work that makes no progress.
    teardown_timeout: float | None = 30.0
    buffer_size_bytes: int | None = None
    max_inflight_executions: int | None = None
    max_buffered_results: int | None = None
    overlap_gpu_communication: bool = False
    port_range: PortRange | None = None
    peer_timeout: float = DEFAULT_PEER_TIMEOUT
    #: A stream pauses when an edge holds this much of one execution's items.
    stream_buffer_items: int = 64
    stream_buffer_bytes: int = 16 << 20
    metrics: bool = True
    #: NVTX or TORCH_PROFILER.
    profiler: str | None = None

    @classmethod
    def resolve(
        cls, options: Mapping[str, Any], inherited: Mapping[str, Any], default_name: str = ""
    ) -> "Settings":
        """`inherited` is what the user assigned on Ray's own DAGContext."""
        check_switch(options.get("enable_asyncio") or False, "enable_asyncio")
        check_switch(options.get("ordered") or False, "ordered")
        default = options.get("default_communicator")
        if default not in ("create", None) and not is_communicator(default):
            raise ValueError(
                "default_communicator must be 'create', None or a Communicator instance, "
                f"not {default!r}"
            )
        context = DAGContext.get_current()
        chosen: dict[str, Any] = {"name": _choose_name(options.get("name"), default_name)}
        for name, check in _CHECKS.items():
            sources = (options.get(name), vars(context).get(name), inherited.get(name))
            value = next((value for value in sources if value is not None), None)
            if value is None:
                value = getattr(context, name)
            if value is not None:
                chosen[name] = check(value, name)
        chosen.pop("read_iteration_timeout", None)  # bounds a polling delay, and ours is none
        for switch, replacement in _REPLACED_SWITCHES.items():
            if _from_environment(switch, check_switch):
                warnings.warn(f"{switch} has no effect here; use {replacement}", stacklevel=5)
        return cls(**chosen, profiler=profiler_in_environment())
