"""The names of back ends, and which communicator each stands for."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from typing import Any

from ..accelerator.context import AcceleratorContext, registered_context
from ..communicators import ndarrays
from ..communicators.base import missing_methods
from ..communicators.builtin import BuiltinCommunicator
from ..communicators.cpu.communicator import CPUCommunicator
from ..communicators.nccl import cupy_binding
from ..communicators.nccl.communicator import NcclCommunicator
from ..communicators.nccl.device import Side, find_device
from ..control import tls
from ..errors import MismatchError
from ..platform import current_host

NCCL, GLOO, SHM = "NCCL", "GLOO", "SHM"
#: With NCCL and GLOO, the transports that a back end can come to.
CPU, REGISTERED = "CPU", "REGISTERED"

_logger = logging.getLogger("tensorwire")
_BUILT_IN = {NCCL: NCCL, "ACCELERATOR": NCCL, GLOO: GLOO, "TORCH_GLOO": GLOO, SHM: SHM}
_registered: dict[str, type] = {}


class Backend:
    """`Backend("gloo")` is `Backend.GLOO`, a string. Registering a back end adds its constant."""

    NCCL = NCCL
    GLOO = GLOO
    SHM = SHM
    UNRECOGNIZED = "unrecognized"

    def __new__(cls, name: str) -> str:  # type: ignore[misc]
        return resolve(name).name


@dataclass(frozen=True)
class Choice:
    """What the caller asked for, with the registrations that a member elsewhere needs for it."""

    name: str
    kind: type | None = None
    context: AcceleratorContext | None = None


def resolve(backend: object) -> Choice:
    """Raises ValueError for an unknown name."""
    given = backend.name if isinstance(backend, Enum) else backend
    if not isinstance(given, str):
        raise TypeError(f"backend must be a name such as 'gloo', not {backend!r}")
    name = _BUILT_IN.get(given.upper(), given.upper())
    if name in (GLOO, SHM):
        return Choice(name)
    context = registered_context()
    if name in _registered:
        return Choice(name, _registered[name], context)
    if context is not None and name in (NCCL, context.module_name.upper()):
        return Choice(name, context.communicator_cls, context)
    if name == NCCL:
        return Choice(name)
    known = ", ".join(each.lower() for each in (NCCL, GLOO, SHM, *_registered))
    raise ValueError(
        f"there is no back end {given!r}; use one of {known}, or register_collective_backend"
    )


def register_collective_backend(name: str, group_cls: type) -> None:
    """Give a Communicator class a name: in this process, and in the actors of the groups that
    it creates with `create_collective_group`."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"a back end's name must be a string that is not empty, not {name!r}")
    if not isinstance(group_cls, type):
        raise TypeError(f"group_cls must be a Communicator class, not {group_cls!r}")
    if missing := missing_methods(group_cls):
        raise TypeError(
            f"{group_cls.__name__} is not a Communicator: it lacks {', '.join(missing)}"
        )
    key = name.upper()
    if key in _BUILT_IN or key in _registered:
        raise ValueError(f"there is a back end {name!r} already")
    _registered[key] = group_cls
    if not hasattr(Backend, key):
        setattr(Backend, key, key)


def is_backend_available(backend: str) -> bool:
    """Whether its libraries are installed. For NCCL, that does not say that there is a GPU."""
    try:
        choice = resolve(backend)
        if choice.name == NCCL and choice.kind is None:
            cupy_binding.nccl()
        check_available(choice)
    except (ImportError, RuntimeError, ValueError):
        return False
    return True


def nccl_available() -> bool:
    return is_backend_available(NCCL)


def gloo_available() -> bool:
    return is_backend_available(GLOO)


def check_available(choice: Choice) -> None:
    """NCCL always passes, since it has something to fall back on."""
    if choice.name == GLOO and (obstacle := _obstacle(_gloo())):
        raise RuntimeError(f"the gloo back end is not available: {obstacle}")
    if not getattr(choice.kind, "check_backend_availability", lambda: True)():
        raise RuntimeError(f"the {choice.name.lower()} back end says that it is not available")


def _gloo() -> Any:
    return import_module("..communicators.gloo.communicator", __package__).GlooCommunicator


def _obstacle(kind: type) -> str | None:
    try:
        if issubclass(kind, BuiltinCommunicator):
            kind.check_usable()
    except Exception as error:
        return str(error)
    return None


@dataclass(frozen=True)
class MemberInfo:
    """What a member tells the others, so that rank 0 can choose a transport."""

    backend: str
    machine: str
    class_name: str | None = None
    gpu: str | None = None
    #: Why it cannot use its registered class, or NCCL on its GPU.
    obstacle: str | None = None
    requires_tls: bool = field(default_factory=tls.is_required)


class LocalBackend:
    """Made on the caller's thread, whose current device the communicator gets."""

    def __init__(self, choice: Choice) -> None:
        self._kind = choice.kind
        self._side: Side | None = None
        self._context: AcceleratorContext | None = None
        self._device = self._stream = class_name = gpu = obstacle = None
        if choice.kind is not None:
            self._context = context = choice.context or AcceleratorContext.get()
            self._device, self._stream = context.default_device(), context.current_stream()
            class_name, obstacle = choice.kind.__qualname__, _obstacle(choice.kind)
        elif choice.name == NCCL and (gpu := _identify_gpu()):
            obstacle = _obstacle(NcclCommunicator)
            self._side = None if obstacle else find_device()
        self.info = MemberInfo(
            choice.name, current_host().placement().machine, class_name, gpu, obstacle
        )

    def _class_of(self, transport: str) -> Any:
        if transport == GLOO:
            return _gloo()
        return {NCCL: NcclCommunicator, CPU: CPUCommunicator, REGISTERED: self._kind}[transport]

    def selected(self) -> AbstractContextManager[Any]:
        if self._context is not None:
            return self._context.get_device_context(self._device)
        return nullcontext() if self._side is None else self._side.select()

    def new_id(self, transport: str) -> Any:
        """None for the host communicators, which take the group's rendezvous instead."""
        if transport in (CPU, GLOO):
            return None
        with self.selected():
            return self._class_of(transport).generate_communicator_id()

    def build(self, transport: str, world_size: int, comm_id: Any, rank: int) -> Any:
        kind = self._class_of(transport)
        with self.selected():
            if issubclass(kind, BuiltinCommunicator):
                return kind(world_size, comm_id, rank)
            # Members may be tasks, and real handles would keep actors alive. So ranks stand in.
            return kind(world_size, comm_id, rank, list(range(world_size)), self._stream, False)

    def takes_as_is(self, array: Any) -> bool:
        """Whether a registered class can take it with no copy."""
        is_tensor = ndarrays.library_of(array) == ndarrays.TORCH
        return is_tensor and array.device == self._device and ndarrays.is_packed(array)

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        """An array that a communicator on this member's device can take."""
        if self._side is not None:
            return self._side.empty(shape, dtype)
        return ndarrays.empty(ndarrays.TORCH, shape, dtype, self._device)


def _identify_gpu() -> str | None:
    if device := AcceleratorContext.get().identify_device():
        return device.identity
    if assigned := current_host().assigned_devices("cuda"):  # CuPy may see what torch does not
        with suppress(ImportError, RuntimeError):
            return assigned.get(find_device().index)
    return None


def choose_transport(members: Sequence[MemberInfo]) -> str:
    """Rank 0 decides for all."""
    asked = [m.backend.lower() + (f" ({m.class_name})" if m.class_name else "") for m in members]
    for rank, other in enumerate(asked):
        if other != asked[0]:
            raise MismatchError(f"rank 0 has the back end {asked[0]}, and rank {rank} has {other}")
    backend = members[0].backend
    elsewhere = [rank for rank, each in enumerate(members) if each.machine != members[0].machine]
    if backend == SHM and elsewhere:
        raise MismatchError(
            f"the shm back end needs one host, and ranks 0 and {elsewhere[0]} are on different "
            f"ones; use gloo"
        )
    if backend in (SHM, GLOO):
        return CPU if backend == SHM else GLOO
    gpus = {(member.machine, member.gpu) for member in members if member.gpu is not None}
    if members[0].class_name is None and len(gpus) < len(members):
        if gpus:
            _logger.warning(
                "NCCL needs a GPU for each member, and these %d members have %d. "
                "Their group goes through host memory.",
                len(members),
                len(gpus),
            )
        return CPU
    for rank, member in enumerate(members):
        if member.obstacle is not None:
            raise RuntimeError(
                f"the {backend.lower()} back end is not available on rank {rank}: {member.obstacle}"
            )
    if elsewhere and any(member.requires_tls for member in members):
        raise RuntimeError(tls.refusal(members[0].class_name or "NCCL"))
    return NCCL if members[0].class_name is None else REGISTERED
