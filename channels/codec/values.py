"""Values to messages and back."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

from .._native._core import LEASE_MIN_BYTES, dump_plain
from ..imported import imported
from ..platform import current_host
from . import wire
from .delivery import AS_THEY_ARE, Delivery, uploading
from .failures import Failure
from .pickling import HostChanged, Pickled, dump, reference_at, tensor_codec
from .references import Fetchable, Registered, drop_fetches, expire, ref_key_frame, release_dropped
from .wire import PICKLE, Message

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_BYTES_FRAME = bytes([wire.BYTES])
_TUPLE_FRAME = bytes([wire.TUPLE])
_LONGEST_SHORT_TUPLE = 32


class Encoder:
    """Encodes the values of one edge. The frames may share memory with the value."""

    def __init__(self, readers: int, namespace: str, delivery: Delivery = AS_THEY_ARE) -> None:
        self._readers = readers
        self._namespace = namespace
        self._delivery = delivery
        self._has_fast_path = delivery.leaves_host_tensors_alone
        self._host = current_host()
        self._without_ray = not self._host.reference_types
        #: Whether any message has carried references.
        self.registered = False

    def encode(self, value: Any) -> Message:
        if (plain := dump_plain(value)) is not None:
            return plain
        kind = type(value)
        if kind in ATOMS:
            if kind is bytes and len(value) >= LEASE_MIN_BYTES:
                return [_BYTES_FRAME, value]
            return pickle.dumps(value, 5)
        if kind is Failure:
            return value.message  # type: ignore[no-any-return]
        if self._has_fast_path and imported("torch"):
            frames = None
            if kind is tuple:
                frames = _encode_tuple(value)
            elif kind.__name__ == "Tensor":
                frames = tensor_codec().encode_plain(value)
            if frames is not None:
                return frames
        try:
            # The flag is read before the host and written after it, for other threads' sake.
            check_host = self._without_ray
            stream, buffers, references = dump(value, self._host, self._delivery, check_host)
        except HostChanged:
            self._host, self._without_ray = current_host(), False
            self._delivery.clear()
            return self.encode(value)
        if references:
            self.registered = True
            ref_key = self._host.ref_registry.register(references, self._readers, self._namespace)
            return Registered([ref_key_frame(ref_key), stream, *buffers])
        return [stream, *buffers] if buffers else stream

    def withdraw(self, message: object) -> None:
        """Free the references of a message that will not be sent."""
        if type(message) is Registered:
            drop_fetches(message, self._readers)
            release_dropped()

    def expire(self) -> None:
        """Free the references that readers have not fetched."""
        if self.registered:
            expire(self._namespace)


def _encode_tuple(value: tuple[Any, ...]) -> list[Any] | None:
    """The fast path for what steps often return: a few plain tensors among small values."""
    if len(value) > _LONGEST_SHORT_TUPLE:
        return None
    head, rest, frames, seen = bytearray(_TUPLE_FRAME), list(value), [], set()
    for position, item in enumerate(value):
        if type(item).__name__ == "Tensor":
            if id(item) in seen or (own := tensor_codec().encode_plain(item)) is None:
                return None
            seen.add(id(item))
            head.append(position)
            frames += own
            rest[position] = None
    pickled = dump_plain(rest) if frames else None
    return None if pickled is None else [head, pickled, *frames]


def _decode_tuple(message: Any) -> tuple[Any, ...]:
    positions, items = bytes(message[0])[1:], pickle.loads(message[1])
    fits = type(items) is list and max(positions, default=len(items)) < len(items)
    if not fits or len(message) != 2 + 2 * len(positions):
        raise ValueError("malformed message: its tensors do not fit its tuple")
    for number, position in enumerate(positions, start=1):
        items[position] = tensor_codec().decode_plain(message[2 * number], message[2 * number + 1])
    return tuple(items)


def decode(message: Message) -> Any:
    """The value takes over the message's memory. A failure is returned, not raised.

    Raises ValueError for a malformed message, and whatever loading the value raises.
    """
    if type(message) is bytes:
        return pickle.loads(message) if message and message[0] == PICKLE else Failure.parse(message)
    head: Any = message[0]
    tag = head and (head[0] if type(head) is bytearray else memoryview(head)[0])
    if tag == PICKLE:
        return pickle.loads(head, buffers=message[1:])
    if len(message) == 1:
        return Failure.parse(bytes(head))
    if tag == wire.TENSOR:
        return tensor_codec().decode_plain(head, message[1])
    if tag == wire.TUPLE:
        return _decode_tuple(message)
    if tag == wire.BYTES:
        return bytes(message[1])
    if tag == wire.REF_KEY and isinstance(message, Fetchable):
        return load(message[1], message[2:], message.fetch())
    raise ValueError(f"malformed message: its tag is {tag!r}")


class _Unpickler(pickle.Unpickler):
    references: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.references.__getitem__ if found is reference_at else found


def load(stream: Any, buffers: list[Any], references: list[Any]) -> Any:
    """Its GPU tensors are ready for any stream. Constants, and values whose references must be
    fetched, are often loaded by another thread than their user's."""
    unpickler = _Unpickler(io.BytesIO(stream), buffers=buffers)
    unpickler.references = references
    gpu_streams: set[Any] = set()
    token = uploading.set(gpu_streams)
    try:
        value = unpickler.load()
    finally:
        uploading.reset(token)
    for gpu_stream in gpu_streams:
        gpu_stream.synchronize()
    return value


@dataclass(frozen=True)
class Bundle:
    """A snapshot of a value, to pass in a Ray call. It opens as if it came over a channel."""

    pickled: Pickled

    @classmethod
    def of(cls, value: Any) -> "Bundle":
        stream, buffers, references = dump(value, current_host(), AS_THEY_ARE)
        return cls((stream, [bytes(buffer) for buffer in buffers], references))

    def open(self) -> Any:
        stream, buffers, references = self.pickled
        return load(stream, [bytearray(buffer) for buffer in buffers], references)
