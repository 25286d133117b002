"""The host of plain processes, which also defines what a host provides."""

import os
import pickle
import select
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from .._native._core import pidfd_open
from .error_types import ChannelError


@dataclass(frozen=True)
class Device:
    """An accelerator. On one machine, equal devices are one."""

    type: str
    identity: str
    #: Whether processes that share it can open each other's memory, as with CUDA.
    has_ipc: bool = False


@dataclass(frozen=True)
class Placement:
    """Where a process runs. Processes with equal `machine` can share memory."""

    machine: str
    address: str
    pid: int
    device: Device | None = None
    #: The name of the communicator class that is registered there, if any.
    communicator: str | None = None
    #: Why the default communicator cannot be used there, if it cannot.
    obstacle: str | None = None
    #: The namespace in which `pid` means this process.
    pid_space: int = 0
    #: Whether it refuses communicators that cross between hosts unencrypted.
    requires_tls: bool = False
    #: Whether it is in a torch.distributed or named group with other processes.
    is_in_group: bool = False

    @property
    def kernel(self) -> str:
        """Containers and Ray nodes that count as different machines may share this, and GPUs."""
        return self.machine.partition("/")[0]


def pid_space() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def has_exited(pid: int, space: int, seconds: float) -> bool:
    """Whether a process of this machine is known to end within this time."""
    if space != pid_space():
        return False
    try:
        process = pidfd_open(pid)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    try:
        poll = select.poll()
        poll.register(process, select.POLLIN)
        return bool(poll.poll(1000 * seconds))
    finally:
        os.close(process)


class RefRegistry(Protocol):
    """Keeps references alive between their writer and their readers, even if the writer dies.
    `release` and `expire` never wait."""

    def register(self, references: list[Any], readers: int, namespace: str) -> list[str]:
        """Return the ref key that each reader must release, once."""

    def fetch(self, ref_key: Sequence[str]) -> list[Any]:
        """Raises RuntimeError if the references are no longer kept."""

    def release(self, ref_keys: Iterable[Sequence[str]]) -> None: ...

    def expire(self, namespace: str, at_once: bool = False) -> None:
        """Drop whatever any process has registered in `namespace`."""


class RemoteTraceback(Exception):
    """Stands as the cause of an error that was raised in another process."""


class Host:
    pickler: type[pickle.Pickler] = pickle.Pickler
    #: Types whose objects cannot be pickled safely, and go through the ref registry.
    reference_types: tuple[type, ...] = ()

    @property
    def ref_registry(self) -> RefRegistry:
        raise RuntimeError("this value holds ObjectRefs or actor handles, and Ray is not running")

    def call_in_background(self, call: Callable[[], object]) -> None:
        """For a call into the platform from the control thread, which must never wait for it."""
        call()

    def placement(self) -> Placement:
        # Descriptors are passed over abstract sockets, which belong to a network namespace.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.stat("/proc/self/ns/net").st_ino
        return Placement(f"{boot}/{network}", self.address(), os.getpid(), pid_space=pid_space())

    def address(self) -> str:
        return os.environ.get("TENSORWIRE_ADDRESS", "").strip() or socket.gethostname()

    def assigned_devices(self, device_type: str) -> dict[int, str] | None:
        """The id on this machine of each device that this process was given, by torch's index.
        None if nobody hands out devices of this type to this process."""
        return None

    def root_cause(self, error: BaseException) -> BaseException:
        return error

    def task_error(
        self, cause: BaseException, step: str, traceback: str, pid: int, address: str
    ) -> BaseException:
        """The exception that the caller of a failed step sees."""
        error = cause if isinstance(cause, Exception) else RuntimeError(f"{step}: {cause!r}")
        error.__cause__ = RemoteTraceback(f"in {step} (pid {pid} on {address})\n{traceback}")
        return error

    def death_error(self, message: str, actor_id: str) -> BaseException:
        return ChannelError(message)
