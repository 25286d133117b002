"""Keeps a generator's grad, inference and autocast modes apart from those of its thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .....channels.imported import imported
from ..torch_state import accelerators


class _Modes(NamedTuple):
    inference: bool
    grad: bool
    autocast_depth: int
    autocast_caches: bool
    #: By type of device: whether it is on, and its dtype.
    autocast: dict[str, tuple[bool, Any]]


def _read(torch: Any) -> _Modes:
    torch.autocast_increment_nesting()
    return _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.autocast_decrement_nesting(),
        torch.is_autocast_cache_enabled(),
        {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", *accelerators(torch))
        },
    )


def _write(torch: Any, depth: int, modes: _Modes) -> None:
    """All but inference mode, which only a guard can change. `depth` is the thread's now."""
    torch.set_grad_enabled(modes.grad)
    torch.set_autocast_cache_enabled(modes.autocast_caches)
    for device, (is_enabled, dtype) in modes.autocast.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
    for _ in range(depth, modes.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(modes.autocast_depth, depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()  # the other side may change the weights, or want another dtype


class TorchModes:
    def __init__(self) -> None:
        #: None while they are the thread's.
        self._own: _Modes | None = None
        #: Puts the thread's inference mode over the generator's. Leaving it restores that exactly.
        self._guard: Any = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        if (torch := imported("torch")) is None:
            return function(*args)
        outer = _read(torch)
        if self._own is not None:
            if self._guard is not None:
                self._guard.__exit__(None, None, None)
            _write(torch, outer.autocast_depth, self._own)
        try:
            return function(*args)
        finally:
            own = _read(torch)
            self._own, self._guard = None if own == outer else own, None
            if own.inference != outer.inference:
                self._guard = torch.inference_mode(outer.inference)
                self._guard.__enter__()
            if self._own is not None:
                _write(torch, own.autocast_depth, outer)
