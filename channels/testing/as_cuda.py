"""Makes "cuda" mean the simulated device. Functions are replaced, because a torch function mode
would hold on one thread only."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import device, gpus, pinned
from .tensor import pin, span_of

torch: Any = import_module("torch")

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted
    empty_strided eye full full_like hamming_window hann_window kaiser_window linspace logspace
    normal ones ones_like rand rand_like randint randint_like randn randn_like randperm
    scalar_tensor tensor tril_indices triu_indices zeros zeros_like
"""
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


def _translated(value: Any) -> Any:
    is_index = type(value) is int
    if is_index or (isinstance(value, (str, torch.device)) and str(value).split(":")[0] == "cuda"):
        return torch.device(gpus.DEVICE_TYPE, gpus.index_of(value))
    if isinstance(value, (str, torch.device)) and str(value) == gpus.DEVICE_TYPE:
        return torch.device(gpus.DEVICE_TYPE, gpus.current.index)  # torch itself would say 0
    return value


def _replace(owner: Any, name: str, position: int | None = None) -> None:
    """`position` is where the device may come without its keyword."""
    original: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _translated(kwargs["device"])
        elif position is not None and len(args) > position:
            args = (*args[:position], _translated(args[position]), *args[position + 1 :])
        pins = kwargs.pop("pin_memory", False)
        result = original(*args, **kwargs)
        return _mark_pinned(result) if pins else result

    if not isinstance(owner, type):  # so that pickle finds it
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    setattr(owner, name, replacement)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    target = torch.device(gpus.DEVICE_TYPE, gpus.index_of(device))
    return tensor.to(target, non_blocking=non_blocking, **options)


def _mark_pinned(tensor: Any) -> Any:
    if not tensor.is_cpu:
        raise RuntimeError(f"only CPU tensors can be pinned, not one on {tensor.device}")
    return pin(tensor)


def _is_pinned(tensor: Any, device: Any = None) -> bool:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    return pinned.contains(storage.data_ptr(), min(1, storage.nbytes()))


def _pin_memory(tensor: Any, device: Any = None) -> Any:
    return tensor if _is_pinned(tensor) else _mark_pinned(tensor.clone())


def _check_host_reads(name: str) -> None:
    original = getattr(torch.Tensor, name)

    @functools.wraps(original)
    def read(tensor: Any) -> Any:
        if pinned.is_busy() and tensor.is_cpu and tensor.is_contiguous():
            pinned.check_readable(*span_of(tensor), f"{name}()")
        return original(tensor)

    setattr(torch.Tensor, name, read)


def _replace_load() -> None:
    """torch would restore storages onto the device, and ours exist only beneath tensors."""
    original = torch.load

    @functools.wraps(original)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        target = _translated(map_location)
        if getattr(target, "type", None) != gpus.DEVICE_TYPE:
            return original(f, map_location, *args, **kwargs)
        loaded = original(f, "cpu", *args, **kwargs)
        movable = (torch.Tensor, torch.nn.Module)
        return torch.utils._pytree.tree_map_only(movable, lambda each: each.to(target), loaded)

    torch.load = torch.serialization.load = load


def _replace_generator() -> None:
    """The CPU computes, so a generator for the device is one for the CPU."""
    original = torch.Generator

    class Factory(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            is_ours = getattr(_translated(device), "type", None) == gpus.DEVICE_TYPE
            return original("cpu" if is_ours else device)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    torch.Generator = Factory("Generator", (), {"__module__": "torch"})


def redirect() -> None:
    default_device = import_module("torch.utils._device")
    default_device._device_constructors()  # caches the originals, which are what a mode is given
    _replace(default_device.DeviceContext, "__init__", position=1)
    for name in _FACTORIES.split():
        _replace(torch, name)
    for name in _METHODS.split():
        _replace(torch.Tensor, name)
    _replace(torch.Tensor, "to", position=1)
    for name in ("item", "tolist"):
        _check_host_reads(name)
    _replace_load()
    _replace_generator()
    torch.Tensor.cuda = _cuda
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned
    vars(torch.cuda).update(device.FUNCTIONS)
    torch.accelerator.synchronize = device.FUNCTIONS["synchronize"]
    for name in ("range_push", "range_pop", "mark"):  # these only speak to a profiler
        setattr(torch.cuda.nvtx, name, lambda *_: 0)
