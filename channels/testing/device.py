"""Registers the simulated device with torch, and builds `torch.sim` after `torch.cuda`."""

import ctypes
import functools
import sys
import threading
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from . import gpus, memory, streams, tensor

torch: Any = import_module("torch")

_NOMINAL_MEMORY = 80 << 30
#: torch drops a library's kernels when it is collected.
_libraries: list[Any] = []


class DeviceContext:
    """Makes a GPU current. None, or a negative index, changes nothing."""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if device is None or _is_negative(device) else gpus.index_of(device)
        self._previous: list[int] = []

    def __enter__(self) -> None:
        self._previous.append(gpus.current.index)
        set_device(self.idx)

    def __exit__(self, *_error: object) -> None:
        gpus.current.index = self._previous.pop()


def _is_negative(device: Any) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: Any) -> None:
    if not _is_negative(device):
        gpus.current.index = gpus.index_of(device)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=gpus.uuid_of(gpus.index_of(device)),
        major=9,
        minor=0,
        total_memory=_NOMINAL_MEMORY,
        multi_processor_count=1,
    )


def memory_allocated(device: Any = None) -> int:
    index = gpus.index_of(device)
    return sum(each.size for each in memory.live_allocations() if each.index == index)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))  # the CPU computes, so its generator is ours


#: What `torch.sim` has, all of which `torch.cuda` has too.
FUNCTIONS: dict[str, Any] = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "init": lambda: None,
    "device_count": lambda: len(gpus.ids),
    "current_device": lambda: gpus.current.index,
    "set_device": set_device,
    "device": DeviceContext,
    "get_device_properties": get_device_properties,
    "get_device_name": lambda device=None: get_device_properties(device).name,
    "get_device_capability": lambda device=None: (9, 0),
    "is_bf16_supported": lambda including_emulation=True: True,
    "Stream": streams.MockStream,
    "Event": streams.MockEvent,
    "StreamContext": streams.StreamContext,
    "stream": streams.StreamContext,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "is_current_stream_capturing": lambda: False,
    "empty_cache": lambda: None,
    "ipc_collect": lambda: None,
    "memory_allocated": memory_allocated,
    "memory_reserved": memory_allocated,
    "mem_get_info": lambda device=None: (
        _NOMINAL_MEMORY - memory_allocated(device),
        _NOMINAL_MEMORY,
    ),
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    "_is_in_bad_fork": lambda: False,
}


class _Backward(threading.local):
    error: BaseException | None = None


_backward = _Backward()


def _device_guard() -> Any:
    """torch calls the guard while it unwinds from an error in a backward pass, with the error
    still set, and aborts the process if the call fails. So the guard puts the error aside."""
    raise_if_set = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is set after such a call
    kind = torch._C._autograd.DeviceType.PrivateUse1

    def type_(_guard: Any) -> Any:
        try:
            raise_if_set()
        except BaseException as error:
            _backward.error = error
        return kind

    return type("Guard", (torch._C._acc.DeviceGuard,), {"type_": type_})()


def _keep_backward_on_its_thread() -> None:
    """The engine's own threads would not know the caller's stream."""
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return original(*args, **kwargs)
        except SystemError:  # for failing with no error set
            if _backward.error is None:
                raise
            raise _backward.error from None
        finally:
            _backward.error = None

    torch.autograd._engine_run_backward = run_backward


def register() -> None:
    """Once in a process, and for good."""
    setup = getattr(
        torch.utils.backend_registration, "_setup_privateuseone_for_python_backend", None
    )
    if setup is None:
        raise RuntimeError(f"torch {torch.__version__} is too old to simulate a GPU; 2.13 can")
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"torch has room for one added device, and {taken!r} has taken it")
    module = ModuleType(f"torch.{gpus.DEVICE_TYPE}", "The simulated GPU.")
    vars(module).update(FUNCTIONS, get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16])
    setup(gpus.DEVICE_TYPE, module, device_guard=_device_guard())
    sys.modules[module.__name__] = module
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(tensor.run, "PrivateUse1")
    aten.impl("_copy_from", tensor.copy_from, "PrivateUse1")
    item = functools.partial(tensor.run, torch.ops.aten._local_scalar_dense.default)
    aten.impl("_local_scalar_dense", item, "PrivateUse1")  # for `torch.tensor` too
    _libraries.extend([everything, aten])
    _keep_backward_on_its_thread()
    # So that `Module.to` keeps each parameter's identity, and tied weights, as with CUDA.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.serialization.add_safe_globals([tensor.rebuild])
