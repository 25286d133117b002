"""Carries what an actor set for its own thread over to the thread that runs its steps."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ....channels.imported import imported


class ThreadState:
    """A snapshot of the calling thread: context variables, and torch's modes and device."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        torch = imported("torch")
        self._torch = None if torch is None else _TorchState(torch)

    def run(self, function: Callable[[], None]) -> None:
        with ExitStack() as modes:
            if self._torch is not None:
                self._torch.enter(modes)
            self._context.run(function)


class _TorchState:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._default_device = torch.get_default_device()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        names = ("cuda", "xpu", torch._C._get_privateuse1_backend_name())  # the last is a vendor's
        # Asking for the stream of an uninitialised device would initialise it.
        modules: list[Any] = [getattr(torch, name, None) for name in names]
        self._streams = [
            (module, module.current_stream())
            for module in modules
            if hasattr(module, "set_stream") and getattr(module, "is_initialized", bool)()
        ]

    def enter(self, modes: ExitStack) -> None:
        torch = self._torch
        if self._inference:
            modes.enter_context(torch.inference_mode())
        torch.set_grad_enabled(self._grad)
        if self._default_device.type != "cpu":  # the mode slows every call, so only if needed
            torch.set_default_device(self._default_device)
        for device, dtype in self._autocast.items():
            modes.enter_context(torch.autocast(device, dtype))
        for module, stream in self._streams:
            module.set_device(stream.device)
            module.set_stream(stream)
