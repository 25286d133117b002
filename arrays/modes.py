"""What it means when chunks overlap."""

from enum import Enum
from typing import Any

import numpy as np


class Mode(Enum):
    """In REPLICA, the copies of an element agree. Otherwise its value is that reduction of them."""

    REPLICA = None
    SUM = "add"
    PROD = "multiply"
    MIN = "minimum"
    MAX = "maximum"

    def __repr__(self) -> str:
        return self.name

    @property
    def combine(self) -> np.ufunc:
        ufunc: np.ufunc = getattr(np, str(self.value))
        return ufunc

    def identity(self, dtype: np.dtype[Any]) -> Any:
        """The copy that changes no value."""
        if self is Mode.SUM:
            # Adding a positive zero would change the sign of a negative one.
            return -np.zeros((), dtype)[()] if dtype.kind in "fc" else np.zeros((), dtype)[()]
        if self is Mode.PROD:
            return dtype.type(1)
        if dtype.kind in "fc":
            extreme = np.inf if self is Mode.MIN else -np.inf
            return dtype.type(complex(extreme, extreme) if dtype.kind == "c" else extreme)
        if dtype.kind == "b":
            return np.bool_(self is Mode.MIN)
        if dtype.kind in "mM":  # the least integer is NaT
            largest = np.iinfo(np.int64).max
            return np.array(largest if self is Mode.MIN else -largest).view(dtype)[()]
        return dtype.type(np.iinfo(dtype).max if self is Mode.MIN else np.iinfo(dtype).min)


REPLICA, SUM, PROD, MIN, MAX = Mode
_KINDS = {SUM: "biufcm", PROD: "biufc", MIN: "biufcmM", MAX: "biufcmM"}


def check_mode(mode: Any, dtype: np.dtype[Any]) -> Mode:
    """Also takes a mode's name, and None, which is CuPy's REPLICA."""
    found = Mode.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if mode is None:
        return REPLICA
    if not isinstance(found, Mode):
        raise ValueError(f"mode must be one of {', '.join(Mode.__members__)}, not {mode!r}")
    if found is not REPLICA and dtype.kind not in _KINDS[found]:
        raise TypeError(f"the mode {found.name} has no meaning for {dtype}")
    return found
