"""A small key-value store, where the members of a group find their leader's address."""

import hashlib
import os
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from ..imported import imported

__all__ = ["FileStore", "Store", "current_job", "open_store"]

_LENGTH_BYTES = 4
_DRAFT = "draft-"


class Store(Protocol):
    """Each call is atomic. Ours hold nothing open, need no closing, and can be pickled."""

    @abstractmethod
    def set(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Whether it was stored, which is False only for a key that must not be overwritten."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """The key need not exist."""

    @abstractmethod
    def keys(self, prefix: str = "") -> list[str]:
        """Those that start with `prefix`, whole and sorted."""


def current_job() -> str | None:
    """None without Ray, which it never starts."""
    ray = imported("ray")
    if ray is None or not ray.is_initialized():
        return None
    return str(ray.get_runtime_context().get_job_id())


def open_store(namespace: str, job: str | None = None) -> Store:
    """Shared by those who give the same namespace: in one Ray job, by default the caller's, or else
    among one user's processes on one machine. Never starts Ray."""
    if (own_job := current_job()) is None:
        return FileStore(namespace)
    from .ray_store import RayStore

    return RayStore(_digest(namespace), job or own_job)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class FileStore(Store):
    """A file for each key, in a temporary folder that exists only while it has keys."""

    def __init__(self, namespace: str) -> None:
        self.path = os.path.join(
            tempfile.gettempdir(), f"tensorwire-{os.getuid()}-{_digest(namespace)}"
        )

    def set(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        name = key.encode()
        contents = len(name).to_bytes(_LENGTH_BYTES, "big") + name + value
        while True:
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            # Another process may delete the last key, and the folder with it, at any moment.
            with suppress(FileNotFoundError), self._folder() as folder:
                return _publish(folder, _digest(key), contents, overwrite)

    def get(self, key: str) -> bytes | None:
        name = _digest(key)
        with suppress(FileNotFoundError), self._folder() as folder:
            return _entry(folder, name)[1]
        return None

    def delete(self, key: str) -> None:
        name = _digest(key)
        with suppress(FileNotFoundError), self._folder() as folder:
            os.unlink(name, dir_fd=folder)
        with suppress(OSError):  # it has other keys, or has gone
            os.rmdir(self.path)

    def keys(self, prefix: str = "") -> list[str]:
        start, found = prefix.encode(), []
        with suppress(FileNotFoundError), self._folder() as folder:
            for name in os.listdir(folder):
                if not name.startswith(_DRAFT):
                    with suppress(FileNotFoundError):
                        found.append(_entry(folder, name)[0])
        return sorted(key.decode() for key in found if key.startswith(start))

    @contextmanager
    def _folder(self) -> Iterator[int]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise PermissionError(f"{self.path} is not private to this user; remove it")
            yield folder
        finally:
            os.close(folder)


def _publish(folder: int, name: str, contents: bytes, overwrite: bool) -> bool:
    draft = _DRAFT + uuid.uuid4().hex
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600, dir_fd=folder)) as file:
            file.write(contents)
        (os.replace if overwrite else os.link)(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except FileExistsError:
        return False
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
    return True


def _entry(folder: int, name: str) -> tuple[bytes, bytes]:
    """The key and the value."""
    with open(name, "rb", opener=partial(os.open, dir_fd=folder)) as file:
        return file.read(int.from_bytes(file.read(_LENGTH_BYTES), "big")), file.read()
