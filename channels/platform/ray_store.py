"""A store on Ray's key-value service."""

import ray
from ray.experimental import internal_kv

from .store import Store, checked, digest, encoded

__all__ = ["RayStore"]

NAMESPACE = b"tensorwire"


class RayStore(Store):
    """Once Ray is shut down, `delete` does nothing, `get` and `keys` find nothing, and `set`
    and `wait` raise."""

    def __init__(self, namespace: str, job: str) -> None:
        # Job ids repeat, and late clean-up must not reach a cluster that was started since.
        cluster = digest(ray.get_runtime_context().get_session_name())[:16]
        self._prefix = f"{cluster}/{job}/{digest(namespace)}/".encode()

    def set(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        name, value = self._prefix + encoded(key), checked(value)
        _require_ray()
        existed = internal_kv._internal_kv_put(name, value, bool(overwrite), namespace=NAMESPACE)
        return bool(overwrite or not existed)

    def get(self, key: str) -> bytes | None:
        name = self._prefix + encoded(key)
        if not _is_connected():
            return None
        value: bytes | None = internal_kv._internal_kv_get(name, namespace=NAMESPACE)
        return value

    def _look(self, key: str) -> bytes | None:
        _require_ray()
        return self.get(key)

    def delete(self, key: str) -> None:
        name = self._prefix + encoded(key)
        if _is_connected():
            internal_kv._internal_kv_del(name, namespace=NAMESPACE)

    def keys(self, prefix: str = "") -> list[str]:
        start = self._prefix + encoded(prefix)
        if not _is_connected():
            return []
        found = internal_kv._internal_kv_list(start, namespace=NAMESPACE)
        return sorted(key[len(self._prefix) :].decode() for key in found)


def _is_connected() -> bool:
    return bool(ray.is_initialized() and internal_kv._internal_kv_initialized())


def _require_ray() -> None:
    if not _is_connected():
        raise RuntimeError("this store is on Ray's key-value service, and Ray is not running")
