"""A store on Ray's key-value service."""

import hashlib

import ray
from ray.experimental import internal_kv

from .running import is_ray_running

__all__ = ["RayStore"]

NAMESPACE = b"tensorwire"


class RayStore:
    """A `Store`. Once Ray is shut down, `delete` does nothing, `get` and `keys` find nothing, and
    `set` raises."""

    def __init__(self, namespace: str, job: str) -> None:
        # Job ids repeat, and late clean-up must not reach a cluster that was started since.
        session = ray._private.worker.global_worker.node.session_name
        cluster = hashlib.sha256(session.encode()).hexdigest()
        self._prefix = f"{cluster[:16]}/{job}/{namespace}/".encode()

    def set(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        if not _is_connected():
            raise RuntimeError("this store is on Ray's key-value service, and Ray is not running")
        name = self._prefix + key.encode()
        existed = internal_kv._internal_kv_put(name, value, bool(overwrite), namespace=NAMESPACE)
        return bool(overwrite or not existed)

    def get(self, key: str) -> bytes | None:
        name = self._prefix + key.encode()
        if not _is_connected():
            return None
        value: bytes | None = internal_kv._internal_kv_get(name, namespace=NAMESPACE)
        return value

    def delete(self, key: str) -> None:
        name = self._prefix + key.encode()
        if _is_connected():
            internal_kv._internal_kv_del(name, namespace=NAMESPACE)

    def keys(self, prefix: str = "") -> list[str]:
        start = self._prefix + prefix.encode()
        if not _is_connected():
            return []
        found = internal_kv._internal_kv_list(start, namespace=NAMESPACE)
        return sorted(key[len(self._prefix) :].decode() for key in found)


def _is_connected() -> bool:
    return is_ray_running() and bool(internal_kv._internal_kv_initialized())
