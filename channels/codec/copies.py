"""One value for several users in a process, none of whom may see another's changes."""

import copy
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
    first = _decode_copy(message)
    if _is_immutable(first):
        return first
    later = [partial(_decode_copy, message)] * (users - 2)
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
    kept: dict[int, Any] = {}
    flat: list[Any] = []
    pending, seen, is_mutable = [value], set(), False
    while pending:
        item = pending.pop()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        if not _may_need_copying(item):
            kept[id(item)] = item
            continue
        is_mutable |= not isinstance(item, tuple)
        parts = [] if type(item) is bytearray else _parts(item)
        if type(item) in _MUTABLE and not any(map(_may_need_copying, parts)):
            flat.append(item)
        else:
            pending += parts
    if not is_mutable:
        return value
    if flat and flat[0] is value:
        return Copies(value.copy)
    # What the memo holds already is not visited, which is many times quicker.
    return Copies(lambda: copy.deepcopy(value, kept | {id(item): item.copy() for item in flat}))


def _may_need_copying(part: Any) -> bool:
    return isinstance(part, (*_MUTABLE, tuple)) and not _is_immutable(part)


def _parts(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return list(chain.from_iterable(container.items()) if is_dict else container)


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return ATOMS.issuperset(map(type, value))
    return type(value) in _IMMUTABLE


def _in_turn(makers: list[Callable[[], Any]]) -> Copies:
    """From the last to the first. Each is dropped once used, with the memory that it holds."""
    return Copies(lambda: makers.pop()())


def _decode_copy(message: Any) -> Any:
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
