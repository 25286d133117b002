"""Where the members of a group leave small notes for each other while it forms."""

import hashlib
import os
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..arguments import Deadline, check_timeout
from ..imported import imported

__all__ = ["FileStore", "Store", "current_job", "open_store", "pauses"]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.1
_LENGTH_BYTES = 4
_DRAFT = "draft-"


def pauses() -> Iterator[float]:
    """Seconds to sleep between looks at a store."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)


class Store(ABC):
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

    def wait(self, key: str, timeout: float | None) -> bytes | None:
        """The value, once there is one. None if the time runs out first."""
        deadline, pause = Deadline(check_timeout(timeout)), pauses()
        while (value := self._look(key)) is None and not deadline.passed:
            time.sleep(deadline.left_up_to(next(pause)))
        return value

    def _look(self, key: str) -> bytes | None:
        """As `get`, but it raises if no value can come any more."""
        return self.get(key)


def current_job() -> str | None:
    """None without Ray, which it never starts."""
    ray = imported("ray")
    if ray is None or not ray.is_initialized():
        return None
    return str(ray.get_runtime_context().get_job_id())


def open_store(namespace: str, job: str | None = None) -> Store:
    """Shared by those who give the same namespace: in one Ray job, by default the caller's, or else
    among one user's processes on one machine. Never starts Ray."""
    if not isinstance(namespace, str):
        raise TypeError(f"a store's namespace must be a string, not {namespace!r}")
    if (own_job := current_job()) is None:
        return FileStore(namespace)
    from .ray_store import RayStore

    return RayStore(namespace, job or own_job)


def encoded(key: str) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"a store's key must be a string, not {key!r}")
    return key.encode()


def checked(value: bytes) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"a store's value must be bytes, not a {type(value).__name__}")
    return bytes(value)


def digest(text: str) -> str:
    return hashlib.sha256(encoded(text)).hexdigest()[:32]


class FileStore(Store):
    """A file for each key, in a temporary folder that exists only while it has keys."""

    def __init__(self, namespace: str) -> None:
        self.path = os.path.join(
            tempfile.gettempdir(), f"tensorwire-{os.getuid()}-{digest(namespace)}"
        )

    def set(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        name = encoded(key)
        contents = len(name).to_bytes(_LENGTH_BYTES, "big") + name + checked(value)
        while True:
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            # Another process may delete the last key, and the folder with it, at any moment.
            with suppress(FileNotFoundError), self._folder() as folder:
                return _publish(folder, digest(key), contents, overwrite)

    def get(self, key: str) -> bytes | None:
        name = digest(key)
        with suppress(FileNotFoundError), self._folder() as folder:
            return _entry(folder, name)[1]
        return None

    def delete(self, key: str) -> None:
        name = digest(key)
        with suppress(FileNotFoundError), self._folder() as folder:
            os.unlink(name, dir_fd=folder)
        with suppress(OSError):  # it has other keys, or has gone
            os.rmdir(self.path)

    def keys(self, prefix: str = "") -> list[str]:
        start, found = encoded(prefix), []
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
