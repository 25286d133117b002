"""torch tensors as raw bytes beside the pickle.

Only a tensor's own elements are sent, never the rest of its storage. Strides are kept when the
elements are dense (transposed, channels-last); any other view arrives contiguous. Sparse tensors
go as their parts. Quantized, nested and device tensors, and subclasses that take over dispatch or
pickling, go by their own pickle, whose inner dense tensors come back here.
"""

import math
from collections.abc import Callable, Container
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
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorCodec:
    def encode_plain(self, tensor: Any) -> list[Any] | None:
        """The short way for the commonest value: one contiguous tensor and nothing else."""
        if (
            type(tensor) is Tensor
            and _is_raw(tensor)
            and tensor.is_contiguous()
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            and not tensor.__dict__
            and (size := tensor.nbytes)
            and (address := tensor.data_ptr())
            and not (tensor.storage_offset() and _is_freed(tensor))
        ):
            return [_header(tensor.dtype, tensor.shape), span_at(address, size, tensor)]
        return None

    def decode_plain(self, header: Any, memory: Any) -> Tensor:
        size, dtype, shape, strides = _parse_header(bytes(header))
        if memoryview(memory).nbytes != size:
            raise ValueError(f"malformed message: not the bytes of a {dtype} tensor of {shape}")
        return _wrap(memory, dtype, shape, strides)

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
            rebuild: Callable[..., Tensor]
            if _is_raw(data):
                rebuild, arguments = _rebuild, _describe(data)
            else:
                rebuild, arguments = _reduce_unusual(data.detach())
            if kind is not Tensor or tensor.requires_grad:
                rebuild, arguments = _rebuild_as, (kind, tensor.requires_grad, rebuild, arguments)
        if state is None or (type(state) is dict and not state):
            return rebuild, arguments
        # As state, and not as an argument, so that it may refer back to the tensor.
        return rebuild, arguments, state, None, None, _restore_state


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
def _parse_header(header: bytes) -> tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """Starts with the size in bytes. An empty tensor never takes the short way."""
    name, shape = wire.read_header(header, wire.TENSOR, str, tuple)
    dtype = vars(torch).get(name)
    if not (isinstance(dtype, torch.dtype) and all(type(n) is int and n > 0 for n in shape)):
        raise ValueError(f"malformed message: no tensor has dtype {name!r} and shape {shape}")
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return math.prod(shape) * dtype.itemsize, dtype, shape, tuple(strides)


def _name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _is_freed(tensor: Tensor) -> bool:
    """Sharded training resizes storages to nothing, and torch would read the views' address."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.nbytes and (not tensor.data_ptr() or _is_freed(tensor)):
        if not tensor._is_zerotensor():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not (tensor.is_contiguous() or _is_dense(tensor)):
        # As integers, because torch cannot copy some of its dtypes.
        dtype = tensor.dtype
        tensor = tensor.detach().view(_INTEGERS.get(dtype.itemsize, dtype)).contiguous().view(dtype)
    memory = PickleBuffer(span_at(tensor.data_ptr(), tensor.nbytes, tensor))
    return memory, _name(tensor.dtype), tuple(tensor.shape), tensor.stride()


def _reduce_unusual(tensor: Tensor) -> Any:
    if names := _SPARSE_PARTS.get(tensor.layout):
        # torch's own pickle adds each sparse tensor to a list that only torch.load empties.
        parts = [getattr(tensor, name)() for name in names]
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return _rebuild_sparse, (_name(tensor.layout), parts, tuple(tensor.shape), coalesced)
    has_storage = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    if has_storage and tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor = tensor.clone()  # or its pickle would hold the whole storage
    return tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]


def _wrap(memory: Any, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    if type(memory) is Lease:
        return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)
    # As quick as wrapping a small buffer, and the tensor is aligned and can be resized.
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    copy_to(tensor.data_ptr(), tensor.nbytes, memory)
    return tensor


def _rebuild(memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return _wrap(memory, getattr(torch, dtype), shape, strides)


def _rebuild_sparse(
    layout: str, parts: list[Any], shape: tuple[int, ...], coalesced: bool
) -> Tensor:
    options: dict[str, Any] = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=getattr(torch, layout), **options)


def _rebuild_as(
    kind: type[Tensor], requires_grad: bool, rebuild: Callable[..., Tensor], arguments: Any
) -> Tensor:
    tensor = rebuild(*arguments)
    if kind is Tensor:
        return tensor.requires_grad_(requires_grad)
    return Tensor._make_subclass(kind, tensor, requires_grad)


def _restore_state(tensor: Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
    else:
        _set_obj_state(tensor, state)  # type: ignore[no-untyped-call]
