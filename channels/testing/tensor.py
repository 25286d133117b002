"""Tensors of the simulated device. Each operation runs on CPU views of the same memory.

A tensor holds nothing but its storage and layout, as a real one does, so `.data = ...` and
in-place changes of shape need no care. The storage carries the block that owns the memory.
"""

import copy
import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from . import backlog, counts, findings, gpus, memory, pinned, streams
from .memory import Access, Allocation, CachedBlock, Region
from .streams import MockStream

torch: Any = import_module("torch")
if TYPE_CHECKING:
    Tensor = Any
else:
    Tensor = torch.Tensor

_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_empty = torch._C._VariableFunctions.empty
_empty_strided = torch._C._VariableFunctions.empty_strided

_EMPTY = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty"}
_EMPTY |= {"new_empty_strided"}
_LAYOUT_ONLY = {"_unsafe_view", "is_same_size", "is_set_to", "is_pinned", "set_", "resize_"}
_COPIES = {"copy_", "_to_copy"}
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_STATISTICS = {"running_mean", "running_var"}  # written, though the schema does not say so


class SimTensor(Tensor):  # type: ignore[misc]
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(func, *args, **(kwargs or {}))

    def data_ptr(self) -> int:
        if not self.numel():
            return 0
        return int(_block_of(self).allocation.address + self.storage_offset() * self.itemsize)

    def record_stream(self, stream: MockStream) -> None:
        if not isinstance(stream, MockStream):
            raise TypeError(f"record_stream takes a stream, not {stream!r}")
        _block_of(self).recorded.add(stream)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"a tensor on {self.device} is not a NumPy array; call .cpu() first")
        return self.detach().cpu().numpy(force=True)

    def __format__(self, specification: str) -> str:
        return format(self.item() if self.dim() == 0 else str(self), specification)

    def __repr__(self) -> str:
        # Unchecked, so that a debugger or a failing assertion changes no clock.
        return f"{repr(_bare_view(self))[:-1]}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied")
        memo[id(self)] = twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, _protocol: Any) -> Any:
        host = self.detach().cpu().resolve_conj().resolve_neg()
        raw = _empty(0, dtype=torch.uint8, device=_CPU).set_(host.untyped_storage())
        layout = (host.dtype, tuple(host.shape), host.stride())
        return rebuild, (raw, *layout, self.device.index, self.requires_grad, vars(self))


def rebuild(
    raw: Any, dtype: Any, shape: Any, strides: Any, index: int, requires_grad: bool, state: Any
) -> Any:
    """In a process that simulates no GPU, the tensor stays on the CPU."""
    tensor = _empty(0, dtype=dtype, device=_CPU).set_(raw.untyped_storage(), 0, shape, strides)
    if hasattr(torch, gpus.DEVICE_TYPE):
        tensor = tensor.to(_device(index if index < len(gpus.ids) else gpus.current.index))
    if state.get("_is_param"):
        tensor = torch.nn.Parameter(tensor, requires_grad)
    vars(tensor).update(state)
    return tensor.requires_grad_(requires_grad)


@cache
def _device(index: int) -> Any:
    return torch.device(gpus.DEVICE_TYPE, index)


def _block_of(tensor: Any) -> CachedBlock:
    block: CachedBlock = tensor.untyped_storage().block
    return block


def _bare_view(tensor: Any) -> Any:
    view = _empty(0, dtype=tensor.dtype, device=_CPU)
    backing = _block_of(tensor).allocation.backing
    view.set_(backing, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_signs(view, tensor)


def _host_view(tensor: Any) -> Any:
    """For a stand-in that computes by itself. It waits for any writes in the backlog."""
    allocation = _block_of(tensor).allocation
    with streams.lock:
        streams.lock.wait_for(lambda: not allocation.postponed[True])
    return _bare_view(tensor)


def _with_signs(tensor: Any, model: Any) -> Any:
    if model.is_conj():
        torch._C._set_conj(tensor, True)
    if model.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def _new_storage(block: CachedBlock) -> Any:
    allocation = block.allocation
    storage = torch._C._construct_storage_from_data_pointer(
        allocation.address, _device(allocation.index), allocation.size
    )
    storage.block = block
    return storage


def _allocate(backing: Any, stream: MockStream, name: str) -> Any:
    allocation = Allocation(backing.data_ptr(), backing.nbytes(), stream.device_index, backing)
    return _new_storage(CachedBlock(allocation, stream, name))


def _point(tensor: Any, storage: Any, host: Any) -> None:
    # The CPU's kernel only sets fields, whatever the device.
    with torch._C._DisableTorchDispatch():
        _SET.redispatch(
            _CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
        )


def _wrap(host: Any, storage: Any) -> Any:
    tensor = Tensor._make_wrapper_subclass(SimTensor, (0,), dtype=host.dtype, device=storage.device)
    _point(tensor, storage, host)
    return _with_signs(tensor, host)


def _access(tensor: Any, writes: bool) -> Access:
    size = tensor.itemsize
    start = tensor.storage_offset() * size
    if tensor.is_contiguous():
        region = Region(start, start + tensor.numel() * size)
    else:
        shape, strides = (*tensor.shape, size), (*(step * size for step in tensor.stride()), 1)
        last = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        region = Region(start, start + last + 1, shape, strides)
    return Access(_block_of(tensor).allocation, region, writes)


class _Traits(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    is_composite: bool
    #: Whether it is work for the GPU, and not only a change of layout or an allocation.
    is_work: bool
    reads: bool
    #: Whether the host has to wait for its result.
    blocks: bool
    is_random: bool


@cache
def _traits(func: Any) -> _Traits:
    name, arguments, tags = func.overloadpacket.__name__, func._schema.arguments, func.tags
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    is_layout = func.is_view or torch.Tag.inplace_view in tags or name in _LAYOUT_ONLY
    is_dynamic = torch.Tag.dynamic_output_shape in tags and name != "index"
    return _Traits(
        name,
        tuple(each.name for each in arguments),
        frozenset(written | (_STATISTICS if name == "native_batch_norm" else set())),
        is_composite=torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
        is_work=not (is_layout or name in _EMPTY),
        reads=not (name.endswith("_like") or name.startswith("new_")),
        blocks=is_dynamic or torch.Tag.data_dependent_output in tags,
        is_random=torch.Tag.nondeterministic_seeded in tags,
    )


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_map(item, function) for item in value])
    return function(value)


class _Operand(NamedTuple):
    tensor: Any
    host: Any
    writes: bool


class _Call:
    """One operation, with its arguments moved to the host."""

    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func = func
        self.traits = traits = _traits(func)
        self.accesses: list[Access] = []
        #: Whether it copies to pinned memory, and the host does not wait.
        self.downloads = False
        self.operands: list[_Operand] = []
        self.storages: list[Any] = []
        self.has_cpu_data = False
        #: The `device` argument.
        self.target: Any = None
        self.args = [self._lower(*pair) for pair in zip(traits.arguments, args, strict=False)]
        self.kwargs = {name: self._lower(name, value) for name, value in kwargs.items()}

    def _lower(self, name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._lower(name, item) for item in value]
        if isinstance(value, SimTensor):
            self.operands.append(_Operand(value, _bare_view(value), name in self.traits.written))
            self.storages.append(value.untyped_storage())
            return self.operands[-1].host
        if isinstance(value, torch.Tensor):
            is_scalar = value.dim() == 0 and name not in self.traits.written
            is_index = name == "indices" and self.traits.name in _TAKE_CPU_INDICES
            self.has_cpu_data |= not (is_scalar or is_index) or self.traits.name in _COPIES
        elif isinstance(value, torch.device):
            self.target = value
            return _CPU if value.type in (gpus.DEVICE_TYPE, "cuda") else value
        elif isinstance(value, torch.UntypedStorage) and hasattr(value, "block"):
            self.storages.append(value)
            return value.block.allocation.backing
        return None if name == "pin_memory" else value

    def enqueue(self) -> MockStream | None:
        """Returns the stream that allocates the results, or None if they are not on a GPU."""
        traits = self.traits
        indexes = list(dict.fromkeys(each.tensor.device.index for each in self.operands))
        is_mixed = len(indexes) + self.has_cpu_data > 1
        if is_mixed and traits.name not in _COPIES and (traits.is_work or traits.name == "set_"):
            names = [str(_device(index)) for index in indexes] + ["cpu"] * self.has_cpu_data
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {traits.name} got tensors "
                f"on {' and '.join(names)}"
            )
        leaves = self.target is not None and self.target.type not in (gpus.DEVICE_TYPE, "cuda")
        if self.target is not None and not leaves:
            indexes.insert(0, gpus.index_of(self.target))
        involved = [streams.current_stream(index) for index in indexes]
        self.stream = stream = involved[0]
        if traits.is_work:
            streams.join(involved)  # torch fences a copy between GPUs on both sides
            self.accesses = [_access(e.tensor, e.writes) for e in self.operands if traits.reads]
            if traits.name in _COPIES and (leaves or self.has_cpu_data):
                if self.args[0].numel():  # torch neither copies nor waits for an empty one
                    self._cross(to_host=any(not each.writes for each in self.operands))
            else:
                memory.declare(stream, traits.name, self.accesses)
                counts.total.kernels += 1
                streams.join(involved)
                if traits.blocks:
                    stream.synchronize()
        elif traits.name == "resize_":  # it may move the memory
            self.accesses = [_access(self.operands[0].tensor, True)]
        return None if leaves else stream

    def _cross(self, to_host: bool) -> None:
        """A copy between the host and a device. One that makes a host tensor pins it, if it is
        not blocking."""
        stream, total = self.stream, counts.total
        named = dict(zip(self.traits.arguments, self.args, strict=False)) | self.kwargs
        is_blocking = not named.get("non_blocking")
        if self.traits.name == "copy_":
            host = self.args[0 if to_host else 1]
        else:
            host = None if to_host else self.args[0]
        is_pinned = not is_blocking
        if host is not None:
            start, size = span_of(host)
            pinned.prepare(stream, start, size, writes=to_host)
            is_pinned = size == host.nbytes and pinned.contains(start, size)
        memory.declare(stream, f"copy {'to' if to_host else 'from'} the host", self.accesses)
        total.copies_to_host += to_host
        total.copies_to_device += not to_host
        total.pageable_copies += not is_pinned
        total.blocking_copies += is_blocking or (to_host and not is_pinned)
        if is_blocking:
            stream.synchronize()
        elif to_host and not is_pinned:  # CUDA waits, though it does not promise to
            total.host_synchronizations += 1
            streams.wait_unseen(stream.clock)
        elif to_host:
            self.downloads = True
        elif is_pinned:
            pinned.begin_read(stream, start, size, host)

    def compute(self, args: Any, kwargs: Any) -> Any:
        try:
            return self.func(*args, **kwargs)
        except NotImplementedError:
            name = self.traits.name
            if name not in _COPIES or (result := _copy_bits(name, args, kwargs)) is None:
                raise
            return result

    def finish(self, result: Any, stream: MockStream | None) -> Any:
        self.follow_layouts()
        return result if stream is None else _map(result, lambda item: self.lift(item, stream))

    def postpone(self, stream: MockStream | None) -> tuple[Any] | None:
        """Its result, which is filled when the backlog gets there. A rehearsal on zeros gives the
        layout. None if it cannot, and then the host has to wait."""
        has_mask = any(each.host.dtype in (torch.bool, torch.uint8) for each in self.operands[1:])
        traits = self.traits
        if traits.is_random or not traits.is_work or (traits.name == "index" and has_mask):
            return None
        doubles = {id(each.host): _blank_like(each.host) for each in self.operands}
        try:
            rehearsed = self.compute(*self._replacing(lambda each: doubles.get(id(each), each)))
        except (RuntimeError, IndexError):
            return None
        if any(_layout(doubles[id(e.host)])[1:] != _layout(e.host)[1:] for e in self.operands):
            return None
        originals = {id(doubles[id(each.host)]): each.host for each in self.operands}
        result = _map(rehearsed, lambda each: originals.get(id(each), each))
        is_download = self.downloads and traits.name == "copy_"
        args, kwargs = self._replacing(
            lambda each: each if id(each) in doubles or is_download else each.clone()
        )
        fresh = [
            (position, each.untyped_storage())
            for position, each in enumerate(_leaves(rehearsed))
            if isinstance(each, torch.Tensor) and id(each) not in originals and not is_download
        ]
        for _, storage in fresh:
            _poison(storage, 0)
        known = len(self.storages)
        lifted = self.finish(result, stream)
        made = [storage.block.allocation for storage in self.storages[known:]]
        accesses = self.accesses + [Access(each, Region(0, each.size), True) for each in made]

        def step() -> bool:
            with torch.inference_mode():
                computed = _leaves(self.compute(args, kwargs))
            for position, storage in fresh:
                storage.copy_(computed[position].untyped_storage())
            return True

        self.operands, self.storages = [], []  # the program decides when its memory is freed
        memory.postpone(backlog.Work(self.stream, step), accesses)
        return (lifted,)

    def _replacing(self, function: Callable[[Any], Any]) -> tuple[Any, Any]:
        """The arguments, with the function applied to each tensor."""

        def replaced(value: Any) -> Any:
            return _map(value, lambda x: function(x) if isinstance(x, torch.Tensor) else x)

        return replaced(self.args), {name: replaced(value) for name, value in self.kwargs.items()}

    def follow_layouts(self) -> None:
        """An operation may have resized, restrided or re-pointed what it writes."""
        for tensor, host, writes in self.operands:
            if not writes:
                continue
            storage, backing = self._storage_of(host), host.untyped_storage()
            if storage is None:
                stream = streams.current_stream(tensor.device)
                storage = _allocate(backing, stream, self.traits.name)
            if (backing.data_ptr(), backing.nbytes()) != (storage.data_ptr(), storage.nbytes()):
                storage = self._moved(storage.block, backing)
            if storage is not tensor.untyped_storage() or _layout(tensor) != _layout(host):
                _point(tensor, storage, host)

    def _moved(self, block: CachedBlock, backing: Any) -> Any:
        old, stream = block.allocation, streams.current_stream(block.allocation.index)
        if (old.address, old.size) != (backing.data_ptr(), backing.nbytes()):
            memory.remove(old)
            new = Allocation(backing.data_ptr(), backing.nbytes(), old.index, backing)
            block.own(new, stream, self.traits.name)
            if self.traits.name == "resize_":
                _poison(backing, old.size)
        return _new_storage(block)

    def _storage_of(self, host: Any) -> Any:
        key = host.untyped_storage()._cdata
        return next((s for s in self.storages if s.block.allocation.backing._cdata == key), None)

    def lift(self, result: Any, stream: MockStream) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        for tensor, host, writes in self.operands:
            if writes and host is result:
                return tensor
        if result.layout is not torch.strided or result.is_quantized:
            raise NotImplementedError("the simulated device holds dense tensors only")
        if (storage := self._storage_of(result)) is not None:
            # A view shares its base's version counter, so it is of the same kind.
            is_inference = self.operands[0].tensor.is_inference()
            if is_inference == torch.is_inference_mode_enabled():
                return _wrap(result, storage)
            with torch.inference_mode(is_inference):
                return _wrap(result, storage)
        if self.traits.name in _EMPTY:
            _poison(result.untyped_storage(), 0)
        self.storages.append(_allocate(result.untyped_storage(), stream, self.traits.name))
        return _wrap(result, self.storages[-1])


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(value, found.append)
    return found


def span_of(host: Any) -> tuple[int, int]:
    """The address of a CPU tensor, and the bytes from there to the end of its last element."""
    last = sum((length - 1) * step for length, step in zip(host.shape, host.stride(), strict=True))
    return host.data_ptr(), (last + 1) * host.itemsize if host.numel() else 0


def _blank_like(host: Any) -> Any:
    blank = _empty_strided(host.shape, host.stride(), dtype=host.dtype, device=_CPU)
    blank.untyped_storage().fill_(0)
    return _with_signs(blank, host)


def pin(host: Any) -> Any:
    storage = host.untyped_storage()
    pinned.register(storage.data_ptr(), storage.nbytes(), storage)
    return host


def _poison(backing: Any, start: int) -> None:
    if backing.nbytes() > start:
        ctypes.memset(backing.data_ptr() + start, memory.POISON, backing.nbytes() - start)


def _copy_bits(name: str, args: Any, kwargs: Any) -> Any:
    """The CPU has no copy for some dtypes that a GPU transfers as bytes. None if it converts."""
    if name == "copy_":
        destination, source = args[:2]
    else:
        source = args[0]
        dtype = kwargs.get("dtype") or source.dtype
        destination = _empty(source.shape, dtype=dtype, device=_CPU)
    if destination.dtype != source.dtype:
        return None
    integer = getattr(torch, f"int{8 * source.itemsize}")
    destination.view(integer).copy_(source.view(integer))
    return destination


def run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any operation that has the simulated device among its arguments."""
    if _traits(func).is_composite:  # these come whole in inference mode
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    findings.raise_deferred()
    call = _Call(func, args, kwargs)
    is_copy = call.traits.name == "copy_"
    with streams.lock:
        stream = call.enqueue()
        if call.downloads and is_copy:
            call.args[0] = _blank_like(args[0])
        postponed = None
        if memory.is_behind(call.stream, call.accesses) and not (
            postponed := call.postpone(stream)
        ):
            streams.wait_unseen(call.stream.clock)
    (result,) = postponed or [call.finish(call.compute(call.args, call.kwargs), stream)]
    if call.downloads:
        target = args[0] if is_copy else pin(_blank_like(result))
        pinned.begin_write(call.stream, *span_of(target), result.data_ptr(), (target, result))
        return target
    return args[0] if is_copy else result


def copy_from(source: Any, destination: Any, non_blocking: bool = False) -> Any:
    """What `torch.tensor` calls, since it turns dispatch to subclasses off."""
    return run(torch.ops.aten.copy_.default, destination, source, non_blocking)
