"""One value for several users in a process, none of whom may see another's changes."""

import io
import pickle
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from .._native._core import Lease
from ..platform import current_host
from .delivery import Delivery, arrived
from .failures import Failure
from .pickling import dump
from .references import Fetchable
from .values import ATOMS, decode, load
from .wire import Message

_MUTABLE = (list, dict, set, deque, bytearray)
_IMMUTABLE = ATOMS | {Failure}


class Copies:
    """Stands for a value, of which `take` gives a new copy each time."""

    __slots__ = ("take",)

    def __init__(self, take: Callable[[], Any]) -> None:
        self.take = take


def of_message(users: int, message: Message) -> Any:
    """Copies for this many users, or the value itself if nobody can change it."""
    first = decode_copy(message)
    if _is_immutable(first):
        return first
    later = [partial(decode_copy, message)] * (users - 2)
    return _in_turn([partial(_decode_last, message), *later, lambda: first])


def of_value(users: int, value: Any, device: str | None) -> Any:
    """The same for a value that did not come as one message. Tensors on `device` stay there."""
    if _is_immutable(value):
        return value
    delivery = Delivery(carried_device=device)
    stream, buffers, references = dump(value, current_host(), delivery)

    def make() -> Any:
        token = arrived.set([tensor.clone() for tensor in delivery.set_aside])
        try:
            return load(stream, list(map(bytearray, buffers)), references)
        finally:
            arrived.reset(token)

    return _in_turn([lambda: value, *[make] * (users - 1)])


def of_constant(value: Any) -> Any:
    """Endless copies of the built-in containers in a value, or the value if it has none. Other
    objects in it, which may be a model's weights, are never copied."""
    if not _may_need_copying(value):
        return value
    if _is_flat(value):
        return Copies(value.copy)
    outliner = _Outliner(file := io.BytesIO())
    outliner.dump(value)
    if not outliner.has_mutable:
        return value
    outline, parts, flat = file.getvalue(), outliner.parts, outliner.flat

    def make() -> Any:
        own = parts.copy()
        for index in flat:
            own[index] = own[index].copy()
        filler = _Filler(io.BytesIO(outline))
        filler.persistent_load = own.__getitem__  # type: ignore[method-assign]
        return filler.load()

    return Copies(make)


class _Outliner(pickle.Pickler):
    """Pickles only the containers that hold others, and lists the rest in `parts`. `deepcopy`
    would also copy the attributes of a subclass, and fails on some that pickle can take."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.parts: list[Any] = []
        #: Where in `parts` the containers are that their own `copy` can copy, which is far quicker.
        self.flat: list[int] = []
        self.has_mutable = False
        self._indexes: dict[int, int] = {}

    def persistent_id(self, part: Any) -> int | None:
        if (index := self._indexes.get(id(part))) is not None:
            return index
        if _may_need_copying(part):
            self.has_mutable |= not isinstance(part, tuple)
            if not _is_flat(part):
                return None
            self.flat.append(len(self.parts))
        self.parts.append(part)
        return self._indexes.setdefault(id(part), len(self.parts) - 1)


class _Filler(pickle.Unpickler):
    """On some versions of Python, only a subclass can be given a `persistent_load`."""


def _may_need_copying(part: Any) -> bool:
    return isinstance(part, (*_MUTABLE, tuple)) and not _is_immutable(part)


def _is_flat(container: Any) -> bool:
    kind = type(container)
    parts = chain(container, container.values()) if kind is dict else container
    return kind is bytearray or (kind in _MUTABLE and not any(map(_may_need_copying, parts)))


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    return type(value) in _IMMUTABLE


def _in_turn(makers: list[Callable[[], Any]]) -> Copies:
    """From the last to the first. Each is dropped once used, with the memory that it holds."""
    return Copies(lambda: makers.pop()())


def decode_copy(message: Any) -> Any:
    """Leaves the message as it is."""
    if type(message) is bytes:
        return decode(message)
    frames = [frame.copy() for frame in message[1:]]  # the first is only ever read
    if isinstance(message, Fetchable):
        return load(frames[0], frames[1:], message.fetch())
    return decode([message[0], *frames])


def _decode_last(message: Any) -> Any:
    if type(message) is not bytes:
        message[:] = [f.copy() if type(f) is Lease and f.backs_copies else f for f in message]
    return decode(message)
