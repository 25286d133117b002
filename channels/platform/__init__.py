"""What the library needs of its platform: Ray where it runs, and else plain processes."""

from ..exiting import is_exiting
from ..imported import imported
from .plain import Device, Host, Placement

__all__ = ["Device", "Host", "Placement", "current_host"]

_PLAIN = Host()


def current_host() -> Host:
    """Never starts Ray."""
    ray = imported("ray")
    if ray is None or not ray.is_initialized():
        return _PLAIN
    if is_exiting() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return _PLAIN  # Ray has shut down here without saying so, and a call would end the process
    from .ray_host import RAY_HOST

    return RAY_HOST
