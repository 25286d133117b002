"""The base class that makes `ray.get` accept our refs."""

from typing import TYPE_CHECKING

from ...channels.platform.error_types import HAS_RAY


def _class_that_ray_get_accepts() -> type:
    if not HAS_RAY:
        return object
    import ray

    return getattr(ray._private.worker, "CompiledDAGRef", object)


if TYPE_CHECKING:
    RayRef = object
else:
    RayRef = _class_that_ray_get_accepts()


class RefBase(RayRef):
    __slots__ = ()

    if hasattr(RayRef, "__del__"):
        # Ray's destructor must not run. One written in Python would swallow a Ctrl-C.
        __del__ = staticmethod(tuple)
