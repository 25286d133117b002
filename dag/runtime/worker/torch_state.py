"""Reads the settings that torch keeps for each thread, and repeats changes to them."""

import sys
from contextlib import ExitStack
from typing import Any

#: A setting at its default is not repeated in a thread, which may have chosen otherwise.
_DEFAULTS = {
    "inference": False,
    "grad": True,
    "autocast": {},
    "autocast cache": True,
    "autocast depth": 0,
    "device": "cpu",
}


def accelerators(torch: Any) -> tuple[str, ...]:
    return "cuda", "xpu", torch._C._get_privateuse1_backend_name()  # the last is a vendor's


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _default_device(torch: Any) -> str:
    try:
        return str(torch.get_default_device())
    except AttributeError:  # from torch 2.4, after `set_default_device(None)`
        return "cpu"


def read(torch: Any) -> dict[Any, Any]:
    devices = accelerators(torch)
    torch.autocast_increment_nesting()
    state: dict[Any, Any] = {
        "autocast depth": torch.autocast_decrement_nesting(),
        "inference": torch.is_inference_mode_enabled(),
        "grad": torch.is_grad_enabled(),
        "autocast": {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", *devices)
            if torch.is_autocast_enabled(device)
        },
        "autocast cache": torch.is_autocast_cache_enabled(),
        "flushes denormals": _flushes_denormals(),
        "device": _default_device(torch),
        "threads": torch.get_num_threads(),
    }
    for module in (vars(torch).get(name) for name in devices):
        # Asking for the stream of an uninitialised device would initialise it.
        if hasattr(module, "set_stream") and getattr(module, "is_initialized", bool)():
            state["stream", module] = module.current_stream()
    return state


def follow(torch: Any, before: dict[Any, Any], after: dict[Any, Any], inference: ExitStack) -> None:
    """`inference` holds this thread's inference mode."""
    inherited = {"flushes denormals": _flushes_denormals()}  # from the thread's creator
    before = _DEFAULTS | inherited | before
    changed = {key: new for key, new in after.items() if key not in before or before[key] != new}
    if "inference" in changed:
        autocast = {one: torch.is_autocast_enabled(one) for one in ("cpu", *accelerators(torch))}
        inference.close()  # which also puts autocast back as it was when the mode began
        for device, is_enabled in autocast.items():
            torch.set_autocast_enabled(device, is_enabled)
        if changed["inference"]:
            inference.enter_context(torch.inference_mode())
    if "inference" in changed or "grad" in changed:
        torch.set_grad_enabled(after["grad"])
    _follow_autocast(torch, before, after)
    if "flushes denormals" in changed:
        torch.set_flush_denormal(after["flushes denormals"])
    if "device" in changed:  # the mode slows every call, so the CPU gets none
        torch.set_default_device(None if after["device"] == "cpu" else after["device"])
    if "threads" in changed and torch.get_num_threads() != after["threads"]:
        torch.set_num_threads(after["threads"])
    for key, stream in changed.items():
        if type(key) is tuple:
            module = key[1]
            # A value that has just arrived is ready only on the old one.
            if (old := module.current_stream(stream.device)) != stream:
                stream.wait_stream(old)
            module.set_device(stream.device)
            module.set_stream(stream)


def _follow_autocast(torch: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
    for device in {*before["autocast"], *after["autocast"]}:
        if (dtype := after["autocast"].get(device)) != before["autocast"].get(device):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
    if before["autocast cache"] != after["autocast cache"]:
        torch.set_autocast_cache_enabled(after["autocast cache"])
    # A block empties the cache of cast weights only if it is the outermost.
    for _ in range(before["autocast depth"], after["autocast depth"]):
        torch.autocast_increment_nesting()
    for _ in range(after["autocast depth"], before["autocast depth"]):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()  # the other thread may have changed the weights
