"""Stand-ins for absent hardware, and the conformance suite for communicators.

Importing it changes nothing, and does not import torch.
"""

from importlib import import_module
from typing import Any

from .findings import Violation, violations
from .simulation import (
    SimulatedGpus,
    Simulation,
    current_simulation,
    simulate_gpu,
    simulated_gpus,
)
from .streams import MockEvent, MockStream

__all__ = [
    "ConformanceError",
    "MockEvent",
    "MockStream",
    "SimulatedGpus",
    "Simulation",
    "TracedChannel",
    "TracedOperation",
    "Violation",
    "check_communicator",
    "conformance_checks",
    "current_simulation",
    "simulate_gpu",
    "simulated_gpus",
    "violations",
]

_LAZY = {
    **dict.fromkeys(
        ("ConformanceError", "check_communicator", "conformance_checks"), ".conformance"
    ),
    **dict.fromkeys(("TracedChannel", "TracedOperation"), ".traced"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
