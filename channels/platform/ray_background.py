"""Ray calls that the control and relay threads ask for. Any of them may wait for Ray's GCS, and
those threads must not. They run in order, on a thread that exists only while there are some."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import ray
from ray.exceptions import RayError

from .running import is_ray_inherited, is_ray_running

_PROBE_SECONDS = 1.0

_calls: deque[Callable[[], object]] = deque()
_running = threading.Lock()
_answered_at = 0.0

_logger = logging.getLogger("tensorwire")


def call_soon(call: Callable[[], object]) -> None:
    """Dropped in a forked child, or if Ray is shut down first, as it cannot be during the call."""
    if is_ray_inherited():
        return
    _calls.append(call)
    if not _running.locked():
        with suppress(RuntimeError):  # no thread can be had, so the next call tries again
            threading.Thread(target=_run, name="tensorwire-ray", daemon=True).start()


def _wait_for_gcs() -> None:
    """A call that began while the GCS is down would hold up `ray.shutdown` for a minute."""
    global _answered_at
    while time.monotonic() - _answered_at > _PROBE_SECONDS and is_ray_running():
        try:
            gcs = ray._private.worker.global_worker.gcs_client
            gcs.internal_kv_exists(b"tensorwire", None, timeout=_PROBE_SECONDS)
            _answered_at = time.monotonic()
        except RayError:
            time.sleep(_PROBE_SECONDS / 10)


def _run() -> None:
    # A call that was added just before the release has started no thread, so look again.
    while _calls and _running.acquire(blocking=False):
        try:
            while _calls:
                _make(_calls.popleft())
        finally:
            _running.release()


def _make(call: Callable[[], object]) -> None:
    try:
        _wait_for_gcs()
        # A call that came just after a shutdown would start a new cluster.
        with ray._private.worker._connect_or_shutdown_lock:
            if is_ray_running():
                call()
    except Exception:
        _logger.debug("a Ray call in the background failed", exc_info=True)


def _forget_parent() -> None:
    global _running
    _running = threading.Lock()
    _calls.clear()


os.register_at_fork(after_in_child=_forget_parent)
