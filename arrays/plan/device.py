"""The driver's record of an actor that holds chunks."""

import weakref
from itertools import count
from typing import Any, TypeAlias

from ...dag import CompiledDAG

_numbers = count()


class Device:
    #: A graph of this device alone, which keeps its store alive.
    anchor: CompiledDAG

    def __init__(self, key: Any, actor: Any, store: object) -> None:
        """`store` arrives in the actor as the store of its chunks."""
        self.key = key
        self.actor = actor
        self.store = store
        self.number = next(_numbers)
        self.is_gpu = False
        self.machine = ""
        #: The arrays that it has yet to be told to free.
        self.garbage: set[int] = set()
        self.was_stopped = False
        #: Every graph that runs on it.
        self.graphs: weakref.WeakSet[CompiledDAG] = weakref.WeakSet()

    def __repr__(self) -> str:
        return name_of(self.key)


#: A sender and a receiver.
Pair: TypeAlias = tuple[Device, Device]


def stays_on_gpu(pair: Pair) -> bool:
    return pair[0].is_gpu and pair[1].is_gpu


def name_of(key: Any) -> str:
    return f"device {key}" if hasattr(key, "__index__") else repr(key)
