"""Counts the bytes of array data that move."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Traffic:
    between_devices: int = 0
    from_driver: int = 0
    to_driver: int = 0


counters: ContextVar[tuple[Traffic, ...]] = ContextVar("counters", default=())


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """The bytes of elements that this thread's operations move within the block."""
    traffic = Traffic()
    token = counters.set((*counters.get(), traffic))
    try:
        yield traffic
    finally:
        counters.reset(token)
