"""torch tensors as raw bytes beside the pickle.

A view is sent without the rest of its storage. Strides are kept when the elements are dense
(transposed, channels-last). A view that repeats its elements (expanded, unfolded) goes as the
memory under it, and any other arrives contiguous. Sparse tensors go as their parts, and device
tensors as a copy on the host. Quantized and nested tensors, and subclasses that take over dispatch
or pickling, go by their own pickle, whose inner dense tensors come back here.
"""

import math
from collections.abc import Callable, Container
from functools import cache, lru_cache
from pickle import PickleBuffer
from typing import Any

import msgpack
import torch
from torch import Tensor
from torch._utils import _get_obj_state, _set_obj_state

from .._native._core import Lease, copy_to, span_at
from ..accelerator.context import arrival_device
from . import staging, wire
from .delivery import Delivery, arrived_at, is_relayed, uploading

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
#: An attribute of a relayed tensor on the host: the type of device that it is bound for.
_BOUND_FOR = "_tensorwire_bound_for"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorCodec:
    def encode_plain(self, tensor: Any) -> list[Any] | None:
        """The fast path for the commonest value: one contiguous tensor and nothing else."""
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

    def is_lone(self, tensor: Tensor, device: str | None) -> bool:
        """Whether it is on this device, and is nothing but its elements."""
        return (
            (not tensor.__dict__ if type(tensor) is Tensor else _is_devices_own_class(tensor))
            and not tensor.requires_grad
            and _is_strided(tensor)
            and str(tensor.device) == device
            and not _lacks_memory(tensor)
            and not _repeats_elements(tensor)
        )

    def reduce(
        self, tensor: Tensor, delivery: Delivery, registered: Container[type], streams: set[Any]
    ) -> Any:
        """What it gives is whole once the streams that it adds have been waited for."""
        kind, state = type(tensor), None
        if kind is not Tensor and _is_devices_own_class(tensor):
            kind = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor
        elif kind is not Tensor and (
            kind in registered
            or kind.__reduce_ex__ not in _STOCK_PICKLING
            or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return NotImplemented
        else:
            state = _get_obj_state(tensor)  # type: ignore[no-untyped-call]
            if type(state) is dict and _BOUND_FOR in state:
                state = {name: value for name, value in state.items() if name != _BOUND_FOR}
        with torch._C.DisableTorchFunctionSubclass():
            rebuild, arguments = _reduce_elements(tensor, delivery, streams)
            if kind is not Tensor or tensor.requires_grad:
                rebuild, arguments = _rebuild_as, (kind, tensor.requires_grad, rebuild, arguments)
        if state is None or (type(state) is dict and not state):
            return rebuild, arguments
        # As state, and not as an argument, so that it may refer back to the tensor.
        return rebuild, arguments, state, None, None, _restore_state


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _is_raw(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_strided(tensor)


def _is_devices_own_class(tensor: Tensor) -> bool:
    """A device that is written in Python has a subclass for its ordinary tensors."""
    with torch._C.DisableTorchFunctionSubclass():
        is_custom = tensor.device.type == torch._C._get_privateuse1_backend_name()
        return is_custom and type(tensor) is _class_on(tensor.device)


@cache
def _class_on(device: torch.device) -> type:
    return type(torch.empty(0, device=device))


def _reduce_elements(
    tensor: Tensor, delivery: Delivery, streams: set[Any]
) -> tuple[Callable[..., Tensor], Any]:
    if _is_strided(tensor) and _lacks_memory(tensor):
        if not tensor._is_zerotensor():
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not delivery.keeps_shapes and _repeats_elements(tensor):
        rebuild, (base, *layout) = _reduce_repeating(tensor.detach())
        return rebuild, (_bound_like(tensor, base), *layout)
    if delivery.device == "cpu" and not (tensor.is_meta or tensor.layout in _SPARSE_PARTS):
        tensor = _on_host(tensor, streams)
    if not _is_strided(tensor) or tensor.is_meta:
        return _reduce_unusual(_bound_like(tensor, tensor.detach()))  # type: ignore[no-any-return]
    if delivery.device == "default" and (target := tensor.__dict__.get(_BOUND_FOR)):
        return _rebuild_on, (target, *_describe(tensor))
    if delivery.carried_device and str(tensor.device) == delivery.carried_device:
        delivery.set_aside.append(tensor.detach())
        return arrived_at, (len(delivery.set_aside) - 1,)
    if tensor.is_cpu and delivery.device != "gpu":
        return _rebuild, _describe(tensor)
    target = "gpu" if delivery.device == "gpu" else tensor.device.type
    return _rebuild_on, (target, *_describe(_on_host(tensor, streams)))


def _on_host(tensor: Tensor, streams: set[Any]) -> Tensor:
    if tensor.is_cpu:
        return tensor
    if tensor.device.type in staging.CUDA_TYPES and _is_strided(tensor):
        return staging.download(_dense(tensor.detach()), streams)
    return tensor.detach().cpu()


def _bound_like(source: Tensor, tensor: Tensor) -> Tensor:
    if _BOUND_FOR in source.__dict__:
        tensor.__dict__[_BOUND_FOR] = source.__dict__[_BOUND_FOR]
    return tensor


@lru_cache(maxsize=1024)
def _header(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    return bytes([wire.TENSOR, *msgpack.packb((_name(dtype), tuple(shape)))])


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """Starts with the size in bytes. An empty tensor never takes the fast path."""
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


def _is_expanded(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _extent(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _repeats_elements(tensor: Tensor) -> bool:
    if not _is_strided(tensor) or tensor.is_contiguous() or tensor.is_meta:
        return False
    return _is_expanded(tensor) or _extent(tensor) < tensor.numel()


def _reduce_repeating(tensor: Tensor) -> tuple[Callable[..., Tensor], Any]:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if not _is_expanded(tensor):
        return _rebuild_view, (tensor.as_strided((_extent(tensor),), (1,)), shape, strides)
    unexpanded = [n if step else 1 for n, step in zip(shape, strides, strict=True)]
    return _rebuild_view, (tensor.as_strided(unexpanded, strides), shape, None)


def _is_freed(tensor: Tensor) -> bool:
    """Sharded training resizes storages to nothing, and torch would read the views' address."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


def _lacks_memory(tensor: Tensor) -> bool:
    """Some other devices give no tensor an address."""
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return False
    return not tensor.data_ptr() or _is_freed(tensor)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not (tensor.is_contiguous() or _is_dense(tensor)):
        # As integers, because torch cannot copy some of its dtypes.
        dtype = tensor.dtype
        tensor = tensor.detach().view(_INTEGERS.get(dtype.itemsize, dtype)).contiguous().view(dtype)
    return tensor


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    tensor = _dense(tensor)
    memory = PickleBuffer(span_at(tensor.data_ptr(), tensor.nbytes, tensor))
    return memory, _name(tensor.dtype), tuple(tensor.shape), tensor.stride()


def _reduce_unusual(tensor: Tensor) -> Any:
    if names := _SPARSE_PARTS.get(tensor.layout):
        # torch's own pickle adds each sparse tensor to a list that only torch.load empties.
        parts = [_bound_like(tensor, getattr(tensor, name)()) for name in names]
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


def _rebuild_view(base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Tensor:
    view = base.expand(shape) if strides is None else base.as_strided(shape, strides)
    return _bound_like(base, view.detach())


def _rebuild_on(device_type: str, *description: Any) -> Tensor:
    device = arrival_device(device_type)
    if (tensor := staging.upload(device, uploading.get(), *description)) is None:
        tensor = _rebuild(*description).to(device)
    if is_relayed.get() and tensor.is_cpu:
        tensor.__dict__[_BOUND_FOR] = device_type
    return tensor


def _rebuild_sparse(
    layout: str, parts: list[Any], shape: tuple[int, ...], coalesced: bool
) -> Tensor:
    options: dict[str, Any] = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout == "sparse_coo":
        tensor = torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=getattr(torch, layout), **options)
    return _bound_like(parts[-1], tensor)


def _rebuild_as(
    kind: type[Tensor], requires_grad: bool, rebuild: Callable[..., Tensor], arguments: Any
) -> Tensor:
    tensor = rebuild(*arguments)
    if kind is Tensor:
        return tensor.requires_grad_(requires_grad)
    if type(tensor) is not Tensor and kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return _bound_like(tensor, Tensor._make_subclass(kind, tensor, requires_grad))


def _restore_state(tensor: Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
    else:
        _set_obj_state(tensor, state)  # type: ignore[no-untyped-call]
