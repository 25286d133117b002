"""Checks a bind against what it calls, so that a mistake shows at the line that makes it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

_METHOD_OPTIONS = ("name", "num_returns", "concurrency_group")


def check_method_options(label: str, options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in _METHOD_OPTIONS and value is not None:
            raise TypeError(
                f"{label}: the option {option!r} cannot be used with bind, which takes only "
                f"{', '.join(_METHOD_OPTIONS)}"
            )
    returns = options.get("num_returns")
    is_count = isinstance(returns, int) and returns >= 0
    if not is_count and returns not in (None, "streaming", "dynamic"):
        raise ValueError(f"{label}: num_returns must be an integer from 0, not {returns!r}")


def parameters_of(function: Any) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # compiled code may have no signature
        return None


def method_parameters(cls: type, name: str) -> list[inspect.Parameter] | None:
    """Those that a caller gives."""
    parameters = parameters_of(getattr(cls, name))
    is_plain = inspect.isfunction(inspect.getattr_static(cls, name, None))
    if is_plain and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        return parameters[1:]
    is_bound = isinstance(inspect.getattr_static(cls, name, None), (staticmethod, classmethod))
    return parameters if is_plain or is_bound else None


def check_arguments(
    label: str,
    parameters: Iterable[inspect.Parameter] | None,
    args: Iterable[Any],
    kwargs: Mapping[str, Any],
) -> None:
    if parameters is None:
        return
    signature = inspect.Signature([p for p in parameters if p.name != "_ray_trace_ctx"])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"cannot bind {label}{signature}: {error}") from None


def is_async(function: Any) -> bool:
    """Whether it is an `async def`, under any decorators."""

    def is_so(layer: Any) -> bool:
        return inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)

    return is_so(inspect.unwrap(function, stop=is_so))


def declared_returns(function: Any) -> Any:
    """The `num_returns` that a call has unless an option says otherwise."""
    declared = getattr(function, "__ray_num_returns__", None)
    if declared is not None:
        return declared
    body = inspect.unwrap(function)
    is_generator = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
    return "streaming" if is_generator else 1
