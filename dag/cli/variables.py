"""Checks the TENSORWIRE_* and RAY_CGRAPH_* variables, with the code that reads them."""

import os
import socket
import warnings
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from importlib import import_module

from .findings import Finding, failed, ok, warning

_PREFIXES = ("TENSORWIRE_", "RAY_CGRAPH_")
_ADDRESS = "TENSORWIRE_ADDRESS"
_OPT_IN = "TENSORWIRE_ALLOW_UNENCRYPTED"
#: These belong to the project's own tests.
_IGNORED = ("TENSORWIRE_TEST_", "TENSORWIRE_HUGE_TESTS")


def set_aside(keep: Collection[str] = ()) -> dict[str, str]:
    """Takes them out of the environment, apart from the settings in `keep`, and returns them."""
    ours = [name for name in sorted(os.environ) if name.upper().startswith(_PREFIXES)]
    kept = {spelling for setting in keep for spelling in _spellings(setting)}
    return {name: os.environ.pop(name) for name in ours if name not in kept}


def examine() -> Finding:
    everything = set_aside()
    given = {n: v for n, v in everything.items() if v.strip() and not n.startswith(_IGNORED)}
    try:
        errors, cautions = [], list(_unknown(given))
        for name, value in given.items():  # singly, as a good one may hide a bad one
            error, warned = _resolve({name: value})
            errors += error
            cautions += warned
        errors = errors or _resolve(given)[0]
    finally:
        os.environ.update(everything)
    if _ADDRESS in given:
        errors += _unusable_address(given[_ADDRESS].strip())
    if errors or cautions:
        severity = failed if errors else warning
        return severity(
            "; ".join(errors + cautions), "Correct or unset each variable that is named."
        )
    return ok(" ".join(f"{name}={value}" for name, value in given.items()) or "none set")


def _spellings(setting: str) -> tuple[str, ...]:
    return f"TENSORWIRE_{setting.upper()}", f"TENSORWIRE_{setting}", f"RAY_CGRAPH_{setting}"


def _unknown(names: Collection[str]) -> Iterator[str]:
    module = import_module("tensorwire.dag.settings")
    settings = [
        f"{name}_s" if name == "read_iteration_timeout" else name for name in module._CHECKS
    ]
    settings += [module.NVTX, module.TORCH_PROFILER, *module._REPLACED_SWITCHES]
    known = [_ADDRESS, _OPT_IN, *(each for setting in settings for each in _spellings(setting))]
    by_capitals = {name.upper(): name for name in reversed(known)}
    for name in names:
        if name not in known:
            close = get_close_matches(name.upper(), by_capitals, 1, 0.85)
            hint = f" (did you mean {by_capitals[close[0]]}?)" if close else ""
            yield f"{name} is not a setting{hint}"


def _resolve(given: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The errors and the warnings that compiling would give with only these variables."""
    settings = import_module("tensorwire.dag.settings").Settings
    os.environ.update(given)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            settings.resolve({}, {})
    except ValueError as error:
        return [str(error)], []
    finally:
        set_aside()
    return [], [str(each.message) for each in warned]


def _unusable_address(address: str) -> list[str]:
    try:
        family, kind, _, _, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as sock:
            sock.bind(place)
    except (OSError, UnicodeError) as error:
        return [f"{_ADDRESS} must be an address of this machine, not {address!r} ({error})"]
    return []
