"""Whether Ray can be called. Almost any call would start a Ray that is not running."""

import os

from ..exiting import is_exiting
from ..imported import imported

_inherited: object = None


def is_ray_running() -> bool:
    ray = imported("ray")
    if ray is None or not ray.is_initialized():
        return False
    # In an exiting worker Ray has shut down without saying so, and a call would end the process.
    return not (is_exiting() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def is_ray_inherited() -> bool:
    """In a forked child, a Ray call would write to the parent's connections, and corrupt them."""
    return _inherited is not None and _inherited is _core_worker()


def _core_worker() -> object:
    worker = getattr(imported("ray._private.worker"), "global_worker", None)
    return getattr(worker, "core_worker", None)


def _note_inherited() -> None:
    global _inherited
    _inherited = _core_worker()


os.register_at_fork(after_in_child=_note_inherited)
