"""torch tensors as raw bytes beside the pickle.

Only a tensor's own elements are sent, never the rest of its storage. Strides are kept when the
elements are dense (transposed, channels-last); any other view arrives contiguous. Sparse,
quantized, nested and device tensors, and subclasses that take over dispatch or pickling, go by
their own pickle, whose inner dense tensors come back here.
"""

from collections.abc import Container
from functools import lru_cache
from pickle import PickleBuffer
from typing import Any

import msgpack
import torch
from torch import Tensor
from torch._utils import _get_obj_state, _set_obj_state

from ..shm._core import Lease, copy_to, span_at
from . import wire

_CPU = torch.device("cpu")
_STOCK_PICKLING = (Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


class TensorCodec:
    def encode_plain(self, tensor: Any) -> list[Any] | None:
        """The short way for the commonest value: one contiguous tensor and nothing else."""
        if (
            type(tensor) is Tensor
            and _is_raw(tensor)
            and tensor.is_contiguous()
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            and not tensor.__dict__
            and (address := tensor.data_ptr())
        ):
            return [_header(tensor.dtype, tensor.shape), span_at(address, tensor.nbytes, tensor)]
        return None

    def decode_plain(self, header: Any, memory: Any) -> Tensor:
        return _wrap(memory, *_parse_header(bytes(header)))

    def reduce(self, tensor: Tensor, to_cpu: bool, registered: Container[type]) -> Any:
        kind = type(tensor)
        if kind is not Tensor and (
            kind in registered
            or kind.__reduce_ex__ not in _STOCK_PICKLING
            or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return NotImplemented
        state = _get_obj_state(tensor)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            data = tensor.cpu() if to_cpu else tensor
            if not _is_raw(data):
                moved: Any = data
                return NotImplemented if moved is tensor else moved.__reduce_ex__(5)
            arguments = _describe(data)
            if kind is not Tensor or tensor.requires_grad:
                arguments += (kind, tensor.requires_grad)
        if not state:
            return _rebuild, arguments
        # As state, and not as an argument, so that it may refer back to the tensor.
        return _rebuild, arguments, state, None, None, _restore_state


def _is_raw(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


@lru_cache(maxsize=1024)
def _header(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    return bytes([wire.TENSOR, *msgpack.packb((_name(dtype), tuple(shape)))])


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    name, shape = msgpack.unpackb(header[1:], use_list=False)
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return getattr(torch, name), shape, tuple(strides)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not (tensor.is_contiguous() or _is_dense(tensor)):
        tensor = tensor.detach().contiguous()
    if tensor.nbytes and not tensor.data_ptr():
        if not tensor._is_zerotensor():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
        tensor = tensor.detach().clone()
    memory = PickleBuffer(span_at(tensor.data_ptr(), tensor.nbytes, tensor))
    return memory, _name(tensor.dtype), tuple(tensor.shape), tensor.stride()


def _wrap(memory: Any, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    if type(memory) is Lease:
        return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)
    # As quick as wrapping a small buffer, and the tensor is aligned and can be resized.
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    copy_to(tensor.data_ptr(), tensor.nbytes, memory)
    return tensor


def _rebuild(
    memory: Any,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    kind: type[Tensor] = Tensor,
    requires_grad: bool = False,
) -> Tensor:
    tensor = _wrap(memory, getattr(torch, dtype), shape, strides)
    if kind is not Tensor:
        return Tensor._make_subclass(kind, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _restore_state(tensor: Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
    else:
        _set_obj_state(tensor, state)  # type: ignore[no-untyped-call]
