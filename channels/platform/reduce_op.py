"""Ray's ReduceOp where Ray has one, because communicators written for Ray compare against it."""

from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING

from .error_types import HAS_RAY

__all__ = ["ReduceOp"]


class ReduceOp(Enum):
    """How a collective combines its members' elements. The numbers are NCCL's."""

    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    AVG = 4


if HAS_RAY and not TYPE_CHECKING:
    with suppress(ImportError):
        from ray.experimental.util.types import ReduceOp
