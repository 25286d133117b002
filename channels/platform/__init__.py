"""What the library needs of its platform: Ray where it runs, and else plain processes."""

from .plain import Device, Host, Placement
from .running import is_ray_running

__all__ = ["Device", "Host", "Placement", "current_host"]

_PLAIN = Host()


def current_host() -> Host:
    """Never starts Ray."""
    if not is_ray_running():
        return _PLAIN
    from .ray_host import RAY_HOST

    return RAY_HOST
