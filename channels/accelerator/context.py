"""Which accelerator this process has, and which communicator goes with it."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

from ..communicators.base import Communicator, missing_methods
from ..imported import imported
from ..platform import Device, current_host, ray_registration

#: A machine that has none of these has no GPU, and torch need not be imported to ask.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/nvhost-gpu")


class UnknownDeviceModule(ModuleNotFoundError, ValueError):
    """Ray raises ModuleNotFoundError here."""


def device_module(name: str) -> Any:
    """`torch.<name>`, which a vendor may have added as an attribute alone."""
    module = getattr(import_module("torch"), name, None)
    try:
        return import_module(f"torch.{name}") if module is None else module
    except ModuleNotFoundError:
        raise UnknownDeviceModule(
            f"torch has no device module {name!r}; import the vendor's package that adds it first"
        ) from None


def is_present(name: str) -> bool:
    """Whether this process may put tensors on a device of this type."""
    module = getattr(import_module("torch"), name, None)
    if module is None or was_given_none(name):
        return False
    return bool(getattr(module, "is_available", lambda: True)())


def was_given_none(name: str) -> bool:
    """Ray 2.50 hides the node's devices from such a worker. Ray 2.61 leaves them in its sight."""
    try:
        return current_host().assigned_devices(name) == {}
    except RuntimeError:  # it was given some, and has chosen others
        return False


class AcceleratorContext:
    """A torch device module, and the communicator class for its tensors."""

    def __init__(self, torch_module_name: str, communicator_cls: type[Communicator]) -> None:
        if not isinstance(torch_module_name, str) or not torch_module_name.isidentifier():
            raise TypeError(f"torch_module_name must be such as 'cuda', not {torch_module_name!r}")
        if not isinstance(communicator_cls, type):
            raise TypeError(f"communicator_cls must be a class, not {communicator_cls!r}")
        if missing := missing_methods(communicator_cls):
            raise TypeError(
                f"{communicator_cls.__name__} is not a Communicator: it lacks {', '.join(missing)}"
            )
        self._name = torch_module_name
        self._communicator_cls = communicator_cls
        self._is_present = False
        if torch_module_name != "cpu":
            device_module(torch_module_name)

    @staticmethod
    def get() -> "AcceleratorContext":
        """The registered context; else CUDA with NCCL if this process has a GPU; else the CPU."""
        return registered_context() or _Contexts.default()

    @staticmethod
    def set(accelerator_context: "AcceleratorContext | None") -> None:
        """Register a context. None undoes that."""
        if not isinstance(accelerator_context, (AcceleratorContext, type(None))):
            raise TypeError(f"expected an AcceleratorContext or None, not {accelerator_context!r}")
        with _Contexts.lock:
            _Contexts.own = accelerator_context
            _Contexts.inherited.clear()
            ray_registration.put(None)

    @property
    def module_name(self) -> str:
        return self._name

    @property
    def communicator_cls(self) -> type[Communicator]:
        return self._communicator_cls

    @property
    def accelerator_count(self) -> int:
        """The devices that Ray gave this process. Where Ray has no say, all that it sees."""
        return len(self._indexes())

    def _has_devices(self) -> bool:
        # Asking Ray is slow. It may give a worker devices later, but takes none away.
        self._is_present = self._is_present or (self._name != "cpu" and is_present(self._name))
        return self._is_present

    def _indexes(self) -> list[int]:
        if not self._has_devices():
            return []
        assigned = current_host().assigned_devices(self._name)
        if assigned is not None:
            return list(assigned)
        return list(range(getattr(device_module(self._name), "device_count", lambda: 1)()))

    def get_accelerator_devices(self) -> list[Any]:
        """As torch devices. Never empty: it is the CPU where there is no accelerator."""
        torch = import_module("torch")
        if not self._has_devices():
            return [torch.device("cpu")]
        return [torch.device(self._name, index) for index in self._indexes() or [0]]

    def default_device(self) -> Any:
        """Where tensors arrive: the current device if it is one of ours, and else the first."""
        devices = self.get_accelerator_devices()
        if len(devices) == 1:
            return devices[0]
        current = getattr(device_module(self._name), "current_device", lambda: 0)()
        return next((device for device in devices if device.index == current), devices[0])

    def get_device_context(self, device: Any) -> AbstractContextManager[Any]:
        if import_module("torch").device(device).type == "cpu":
            return nullcontext()
        return device_module(self._name).device(device)  # type: ignore[no-any-return]

    def current_stream(self) -> Any:
        """None where there is no accelerator."""
        return device_module(self._name).current_stream() if self._has_devices() else None

    def create_event(self) -> Any:
        """On the CPU, torch's event that is always complete."""
        return device_module(self._name if self._has_devices() else "cpu").Event()

    def generate_communicator_id(self) -> Any:
        return self._communicator_cls.generate_communicator_id()

    def create_communicator(self, *args: Any, **kwargs: Any) -> Communicator:
        return self._communicator_cls(*args, **kwargs)

    def identify_device(self) -> Device | None:
        """What the compiler needs to know of the default device."""
        if not self._indexes():
            return None
        index = self.default_device().index
        properties = getattr(device_module(self._name), "get_device_properties", None)
        uuid = properties and getattr(properties(index), "uuid", None)
        assigned = current_host().assigned_devices(self._name) or {}
        is_cuda = self._name == "cuda" or self is _Contexts.substitute
        return Device(self._name, str(uuid or assigned.get(index, index)), has_ipc=is_cuda)

    def __reduce__(self) -> Any:
        # Loading the class imports the vendor's package, which adds the device module.
        return AcceleratorContext, (self._name, self._communicator_cls)

    def __repr__(self) -> str:
        return f"AcceleratorContext({self._name!r}, {self._communicator_cls.__name__})"


class _Contexts:
    lock = threading.RLock()
    #: From the drivers of the graphs and groups that it is in. The latest wins over its own.
    inherited: dict[object, AcceleratorContext | None] = {}  # noqa: RUF012
    #: What this process had registered with Ray's function, while an inherited one is there.
    displaced: Any = None
    own: AcceleratorContext | None = None
    #: The test kit's, in place of what the hardware suggests.
    substitute: AcceleratorContext | None = None
    by_has_gpus: dict[bool, AcceleratorContext] = {}  # noqa: RUF012
    default_communicator: Callable[[bool], type[Communicator]]

    @classmethod
    def default(cls) -> AcceleratorContext:
        if cls.substitute is not None:
            return cls.substitute
        # Asked each time, since Ray gives a worker its GPUs after it has started.
        has_gpus = _has_gpus()
        communicator_cls = cls.default_communicator(has_gpus)
        with cls.lock:
            if has_gpus not in cls.by_has_gpus:
                name = "cuda" if has_gpus else "cpu"
                cls.by_has_gpus[has_gpus] = AcceleratorContext(name, communicator_cls)
            return cls.by_has_gpus[has_gpus]


def set_default_communicator(choose: Callable[[bool], type[Communicator]]) -> None:
    """`choose(has_gpus)` gives the class. The package supplies it, as communicators use this
    module."""
    _Contexts.default_communicator = staticmethod(choose)


def _has_gpus() -> bool:
    if not imported("torch") and (
        not any(map(os.path.exists, _GPU_DRIVERS)) or was_given_none("cuda")
    ):
        return False
    try:
        return is_present("cuda")
    except ImportError:
        return False


def is_plain_cpu() -> bool:
    """Whether `get` would give the default for the CPU, without importing its communicator."""
    return not (registered_context() or _Contexts.substitute or _has_gpus())


def registered_context() -> AcceleratorContext | None:
    with _Contexts.lock:
        ours, rays = _latest_inherited() or _Contexts.own, ray_registration.get()
    if rays is None or isinstance(rays, AcceleratorContext):
        return ours
    return _adopted(rays.module_name, rays.communicator_cls)  # setting ours would have cleared it


_adopted = lru_cache(maxsize=1)(AcceleratorContext)


def inherit(context: AcceleratorContext | None) -> Callable[[], None]:
    """Take on a driver's registration, or its lack of one, until the result is called."""
    key = object()

    def end() -> None:
        with _Contexts.lock:
            if key in _Contexts.inherited:
                del _Contexts.inherited[key]
                _tell_ray()

    with _Contexts.lock:
        _Contexts.inherited[key] = context
        _tell_ray()
    return end


def _latest_inherited() -> AcceleratorContext | None:
    return next(reversed(_Contexts.inherited.values()), None)


def _tell_ray() -> None:
    if not isinstance(rays := ray_registration.get(), AcceleratorContext):
        _Contexts.displaced = rays
    ray_registration.put(_latest_inherited() or _Contexts.displaced)


def arrival_device(device_type: str) -> Any:
    """For a tensor that came through host memory. "gpu" is whichever accelerator there is."""
    # A process that has chosen other GPUs than Ray's, or registered a faulty class, can still
    # take a tensor, on torch's current device.
    with suppress(RuntimeError, TypeError):
        context = AcceleratorContext.get()
        if device_type in ("gpu", context.module_name) and context.module_name != "cpu":
            return context.default_device()
    device_type = "cuda" if device_type == "gpu" else device_type
    return import_module("torch").device(device_type if is_present(device_type) else "cpu")


def substitute_default(context: AcceleratorContext | None) -> None:
    """For the test kit, whose device is then treated as CUDA is."""
    _Contexts.substitute = context


def register_accelerator_context(
    torch_module_name: str, communicator_cls: type[Communicator]
) -> None:
    """Use this communicator class for tensors on `torch.<torch_module_name>` devices: in this
    process, and in the actors of the graphs that it compiles from now on."""
    AcceleratorContext.set(AcceleratorContext(torch_module_name, communicator_cls))


def unregister_accelerator_context() -> None:
    """Graphs that are running keep their communicators. Their actors follow at the next compile."""
    AcceleratorContext.set(None)


def is_accelerator_context_registered() -> bool:
    return registered_context() is not None


def _forget_parent() -> None:
    _Contexts.lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
