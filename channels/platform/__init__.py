"""What the library needs of its platform: Ray where it runs, and else plain processes."""

from .error_types import HAS_RAY
from .plain import Device, Host, Placement
from .ray_versions import check_ray
from .running import is_ray_running

__all__ = ["Device", "Host", "Placement", "current_host"]

_PLAIN = Host()

if HAS_RAY:
    check_ray()


def current_host() -> Host:
    """Never starts Ray."""
    if not is_ray_running():
        return _PLAIN
    from .ray_host import RAY_HOST

    return RAY_HOST
