"""One GPU as torch and as CuPy see it: streams, events, and the order of NCCL's launches."""

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from typing import Any, NamedTuple

from ...platform import current_host
from .. import ndarrays
from ..base import Outline
from ..ndarrays import CUPY, TORCH
from . import cupy_binding, events

#: The torch device modules whose memory NCCL can reach. "sim" is the test kit's.
_NCCL_MODULES = ("cuda", "sim")


class Mark(NamedTuple):
    """An event that has been recorded."""

    library: str
    event: Any

    @property
    def address(self) -> int:
        return int(self.event.cuda_event if self.library == TORCH else self.event.ptr)

    def is_done(self) -> bool:
        """Raises if the device has failed."""
        is_cudas = type(self.event).__module__.startswith(("torch.cuda", "cupy."))
        if is_cudas and (answer := events.has_completed(self.address)) is not None:
            return answer
        if self.library == TORCH:
            return bool(self.event.query())
        # CuPy's `done` is False after an error too, and so for ever.
        runtime = import_module("cupy.cuda.runtime")
        status = runtime.eventQuery(self.address)
        if status not in events.COMPLETION:
            raise runtime.CUDARuntimeError(status)
        return events.COMPLETION[status]


class TorchSide:
    library = TORCH

    def __init__(self, module: Any, device: Any) -> None:
        self.module, self.device = module, device
        self.index: int = device.index
        self.name = str(device)
        torch = import_module(TORCH)
        self._tensor, self._strided = torch.Tensor, torch.strided

    def takes_as_is(self, array: Any) -> bool:
        """A quick test for the usual array: a packed tensor with memory on this device."""
        return (
            isinstance(array, self._tensor)
            and array.device == self.device
            and array.layout is self._strided
            and not (array.is_nested or array.is_quantized or array.is_conj() or array.is_neg())
            and array.is_contiguous()
            and array.data_ptr() > array.storage_offset() * array.itemsize
        )

    def keepers(self, tensors: Sequence[Any]) -> list[Any]:
        """They keep the memory even if the caller points a tensor elsewhere, and no graph."""
        return [it.untyped_storage() if type(it) is self._tensor else it.detach() for it in tensors]

    def allocations(self, tensors: Sequence[Any]) -> list[tuple[Any, int]]:
        """What owns the memory of each, and its size."""
        return [(storage := it.untyped_storage(), storage.nbytes()) for it in tensors]

    def select(self) -> AbstractContextManager[Any]:
        return self.module.device(self.device)  # type: ignore[no-any-return]

    def current_stream(self) -> tuple[Any, int]:
        """With its address."""
        stream = self.module.current_stream()
        return stream, stream.cuda_stream

    def is_capturing(self) -> bool:
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())

    def mark(self, stream: Any) -> Mark:
        event = self.module.Event()
        event.record(stream)
        return Mark(TORCH, event)

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        return ndarrays.empty(TORCH, shape, dtype, self.device)

    def empty_tensors(self, outlines: Sequence[Outline]) -> list[Any]:
        named = {dtype for _, dtype in outlines}
        dtypes = {dtype: ndarrays.dtype_in(TORCH, ndarrays.dtype_name(dtype)) for dtype in named}
        empty, device = import_module(TORCH).empty, self.device
        return [empty(size=shape, dtype=dtypes[dtype], device=device) for shape, dtype in outlines]


class CupySide:
    library = CUPY

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"

    def takes_as_is(self, array: Any) -> bool:
        return False

    def keepers(self, arrays: Sequence[Any]) -> list[Any]:
        return list(arrays)

    def allocations(self, arrays: Sequence[Any]) -> list[tuple[Any, int]]:
        return [(it if it.base is None else it.base, it.data.mem.size) for it in arrays]

    def select(self) -> AbstractContextManager[Any]:
        return import_module("cupy.cuda").Device(self.index)  # type: ignore[no-any-return]

    def current_stream(self) -> tuple[Any, int]:
        stream = import_module("cupy.cuda").get_current_stream()
        return stream, stream.ptr

    def is_capturing(self) -> bool:
        stream, address = self.current_stream()
        return bool(address and stream.is_capturing())

    def mark(self, stream: Any) -> Mark:
        event = import_module("cupy.cuda").Event(disable_timing=True)
        event.record(stream)
        return Mark(CUPY, event)

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        with self.select():
            return ndarrays.empty(CUPY, shape, dtype)


Side = TorchSide | CupySide


def find_device() -> Side:
    """torch's view of this process's GPU, or CuPy's where torch has none."""
    from ...accelerator.context import AcceleratorContext, device_module, is_present

    context = AcceleratorContext.get()
    name = context.module_name if context.module_name in _NCCL_MODULES else "cuda"
    with suppress(ImportError):
        if is_present(name):
            if name != context.module_name:
                context = AcceleratorContext(name, context.communicator_cls)
            return TorchSide(device_module(name), context.default_device())
    runtime = cupy_binding.runtime()
    try:
        assigned = current_host().assigned_devices("cuda")  # it may see others too
        if assigned != {} and runtime.getDeviceCount():
            index = runtime.getDevice()
            return CupySide(index if not assigned or index in assigned else next(iter(assigned)))
        reason = "Ray gave it none" if assigned == {} else "CUDA counts none"
    except RuntimeError as error:
        reason = str(error)
    raise RuntimeError(
        f"NCCL needs a GPU, and this process sees none ({reason}); "
        f"give the actor one with num_gpus, or use CPUCommunicator"
    )


class OwnStream:
    """Makes a stream of the communicator's current. It can be entered again, and nested."""

    def __init__(self, side: TorchSide) -> None:
        self._side = side
        with side.select():
            self._stream = side.module.Stream()
        self._local = threading.local()

    def _entries(self) -> list[tuple[Any, ExitStack]]:
        return vars(self._local).setdefault("entries", [])  # type: ignore[no-any-return]

    def __enter__(self) -> Any:
        with self._side.select():
            outer, _ = self._side.current_stream()
        exits = ExitStack()
        exits.enter_context(self._side.module.stream(self._stream))
        self._entries().append((outer, exits))
        return self._stream

    def __exit__(self, *_: object) -> None:
        self._entries().pop()[1].close()

    def share_with_outer(self, tensors: Sequence[Any]) -> None:
        """Tell the allocator that what is received here will be read on the caller's stream."""
        for outer, _ in self._entries():
            for tensor in tensors:
                tensor.record_stream(outer)


class LaunchOrder:
    """NCCL allows one thread at a time on a GPU, and kernels of two communicators can deadlock
    unless they run in the same order everywhere. It orders one communicator's by itself."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._last: tuple[object, int, Mark] | None = None

    def follow(self, owner: object, side: Side, stream: Any, address: int) -> None:
        """Make the stream wait for the last launch, unless it comes after that anyway."""
        if self._last is None:
            return
        last_owner, last_address, mark = self._last
        if last_owner is owner or (last_address == address and mark.library == side.library):
            return
        if mark.library == side.library:
            stream.wait_event(mark.event)
        else:
            cupy_binding.runtime().streamWaitEvent(address, mark.address)

    def note(self, owner: object, address: int, mark: Mark) -> None:
        self._last = owner, address, mark


_orders: dict[int, LaunchOrder] = {}


def launch_order(device_index: int) -> LaunchOrder:
    return _orders.setdefault(device_index, LaunchOrder())


def _forget_parent() -> None:
    for order in _orders.values():
        order.lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
