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


def _defaults(now: _Modes) -> _Modes:
    """Those of a thread that has not used torch."""
    autocast = {device: (False, dtype) for device, (_, dtype) in now.autocast.items()}
    return _Modes(False, True, 0, True, autocast)


def _set_inference(torch: Any, is_enabled: bool) -> None:
    """Only a guard can, and it restores what it found when it ends. The second of these found what
    is wanted, and ends last."""
    guards = torch.inference_mode(is_enabled), torch.inference_mode(is_enabled)
    for guard in guards:
        guard.__enter__()
    for guard in guards:
        guard.__exit__(None, None, None)


def _switch(torch: Any, now: _Modes, wanted: _Modes) -> None:
    if now == wanted:
        return
    if now.inference != wanted.inference:
        _set_inference(torch, wanted.inference)
    torch.set_grad_enabled(wanted.grad)
    torch.set_autocast_cache_enabled(wanted.autocast_caches)
    for device, (is_enabled, dtype) in wanted.autocast.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
    for _ in range(now.autocast_depth, wanted.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(wanted.autocast_depth, now.autocast_depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()  # the other side may change the weights, or want another dtype


class TorchModes:
    """They begin as the thread's, as a context does."""

    def __init__(self) -> None:
        self._own: _Modes | None = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outer = None
        if (torch := imported("torch")) is not None:
            outer = _read(torch)
            _switch(torch, outer, self._own or outer)
        try:
            return function(*args)
        finally:
            del args  # or the traceback of an error that is thrown in would hold itself
            if (torch := torch or imported("torch")) is not None:
                self._own = _read(torch)
                _switch(torch, self._own, outer or _defaults(self._own))
