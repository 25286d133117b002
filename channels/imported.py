"""Asks whether a library is in use, without importing it."""

import sys
from typing import Any


def imported(name: str) -> Any:
    """The module, or None if it is absent, blocked by a None entry, or still being imported."""
    module = sys.modules.get(name)
    is_partial = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return None if is_partial else module
