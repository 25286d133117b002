"""Whether Ray can be called. Almost any call would start a Ray that is not running."""

from ..exiting import is_exiting
from ..imported import imported


def is_ray_running() -> bool:
    ray = imported("ray")
    if ray is None or not ray.is_initialized():
        return False
    # In an exiting worker Ray has shut down without saying so, and a call would end the process.
    return not (is_exiting() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)
