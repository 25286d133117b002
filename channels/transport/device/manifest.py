"""Splits a value into the tensors that stay on a device and a message for the rest.

The message is the value's ordinary one, with those tensors left out, and two more kinds of frame
at its end: any that the transport adds, then the manifest. A lone tensor needs no ordinary
message, and a Failure has nothing else. CuPy arrays go as tensors (codec/cupy_arrays.py).

    manifest   MANIFEST tag, msgpack [[dtype, shape] for each tensor or nil, extra frames, note]
"""

import sys
from typing import Any, NamedTuple, TypeAlias

import msgpack

from ...codec import Encoder, Failure, Message, decode, wire
from ...codec.delivery import Delivery, arrived
from ...codec.pickling import tensor_codec
from ...communicators import ndarrays
from . import flat

#: The dtype and shape of each tensor.
Layout: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_TAG = bytes([wire.MANIFEST])


class Split(NamedTuple):
    #: None for a lone tensor.
    rest: Message | None
    #: Packed.
    tensors: list[Any]
    layout: Layout


class Splitter:
    """Keeps the promises of a hint: a change of shape or a missing tensor is a ValueError."""

    def __init__(
        self,
        readers: int,
        namespace: str,
        delivery: Delivery,
        static_shape: bool,
        direct_return: bool,
    ) -> None:
        self.encoder = Encoder(readers, namespace, delivery)
        self._delivery = delivery
        delivery.keeps_shapes = static_shape
        self._static_shape = static_shape
        self._direct_return = direct_return
        #: With a static shape, the layout that has been sent.
        self.fixed_layout: Layout | None = None

    def split(self, value: Any, copies: bool = False) -> Split:
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        if self._direct_return and not (is_tensor or _is_cupy_array(value)):
            raise ValueError(
                f"direct_return=True promises one tensor, but this is a {type(value).__name__}"
            )
        rest, found, device = None, self._delivery.set_aside, self._delivery.carried_device
        packed: list[Any] = []
        try:
            if is_tensor and tensor_codec().is_lone(value, device):
                found.append(value)
            else:
                value, packed = flat.take_tensors(value, device) or (value, packed)
                rest = self.encoder.encode(value)
            name_of = ndarrays.dtype_name
            layout = tuple([(name_of(t.dtype), tuple(t.shape)) for t in found + packed])
            if (fixed := self.fixed_layout) is not None and layout != fixed:
                raise ValueError(
                    f"static_shape=True promises tensors like the first, [{show(fixed)}], "
                    f"but these are [{show(layout)}]; remove static_shape to let them change"
                )
            snapshots = self._delivery.snapshots
            tensors = [
                _packed_copy(one) if copies and position not in snapshots else ndarrays.packed(one)
                for position, one in enumerate(found)
            ]
            tensors += map(_copy, packed) if copies else packed
            return Split(rest, tensors, layout)
        except BaseException:
            self.encoder.withdraw(rest)
            raise
        finally:
            self._delivery.clear()

    def fix_layout(self, layout: Layout) -> None:
        """Once its message has been sent."""
        if self._static_shape:
            self.fixed_layout = layout


def _is_cupy_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _packed_copy(tensor: Any) -> Any:
    packed = ndarrays.packed(tensor)
    return _copy(tensor) if packed is tensor else packed


def _copy(packed: Any) -> Any:
    """`clone` is far quicker, but cannot copy every dtype."""
    is_usual = ndarrays.dtype_name(packed.dtype) in ndarrays.NCCL_TYPES
    return packed.clone() if is_usual else ndarrays.snapshot(packed)


def show(layout: Layout) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in layout)


def assemble(
    rest: Message | None, layout: Layout | None, frames: list[Any], note: Any = None
) -> Message:
    manifest = _TAG + msgpack.packb((layout, len(frames), note))
    if not isinstance(rest, list):
        rest = [] if rest is None else [rest]
    rest += (*frames, manifest)  # in place, as its class tells whether it has references
    return rest


class Parts(NamedTuple):
    rest: Message | None
    layout: Layout | None
    frames: list[Any]
    note: Any


def take_apart(message: Message) -> Parts | Failure:
    frames = [message] if isinstance(message, bytes) else message
    last = bytes(frames.pop())
    if not frames and not last.startswith(_TAG):
        return Failure.parse(last)
    layout, count, note = wire.read_header(last, wire.MANIFEST, (tuple, type(None)), int, object)
    extra = frames[len(frames) - count :]
    del frames[len(frames) - count :]
    return Parts(frames or None, layout, extra, note)


def rejoin(rest: Message | None, tensors: list[Any]) -> Any:
    if rest is None:
        return tensors[0]
    token = arrived.set(tensors)
    try:
        return decode(rest)
    finally:
        arrived.reset(token)
