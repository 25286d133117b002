"""Finds or starts the device for each key of an index map.

Each device has a graph of its own, its *anchor*, which keeps its store alive whatever happens to
other actors. Only arrays and compiled functions keep a Device for long. When it is collected its
graphs go, and with them our hold on its actor.
"""

import operator
import os
import threading
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

from ...channels.platform.error_types import HAS_RAY
from ...dag.errors import GraphClosedError
from ..plan.device import Device
from . import graphs, sweeper
from .store import StoreName

if HAS_RAY:
    from ...dag.compat import workers

_lock = threading.RLock()
_known: "weakref.WeakValueDictionary[Any, Device]" = weakref.WeakValueDictionary()


def checked(devices: Sequence[Device]) -> Sequence[Device]:
    for device in devices:
        if device.was_stopped:
            raise GraphClosedError(f"this array was on {device}, which stop_workers() has ended")
        if device.anchor.is_teardown:
            raise device.anchor._session.closed_error()
    return devices


def devices_for(keys: Sequence[Any]) -> list[Device]:
    keys = list(map(_check_key, keys))
    found = {key: _living(key) for key in keys}
    missing = [key for key, device in found.items() if device is None]
    new = list(map(_new_device, missing))
    if len(new) > 1:
        graphs.graph_for(new, ())  # needed anyway, and it has them all start up at once
    for device in new:
        device.anchor = graphs.build([device], ())
        (ref,) = device.anchor.execute(((), (), (), [("describe",)]))
        device.is_gpu, device.machine = ref.get()[0][0]
        with _lock:  # another thread may have been quicker
            found[device.key] = _known[device.key] = _living(device.key) or device
    return [device for device in map(found.get, keys) if device is not None]


def _new_device(key: Any) -> Device:
    actor = workers.worker(key) if isinstance(key, int) else key
    device = Device(key, actor, StoreName(uuid.uuid4().hex))
    sweeper.watch(device)
    return device


def _living(key: Any) -> Device | None:
    """An actor that has restarted is a new device."""
    device = _known.get(key)
    return None if device is None or device.was_stopped or device.anchor.is_teardown else device


def _check_key(key: Any) -> Any:
    if hasattr(key, "__index__") and not isinstance(key, bool):
        if operator.index(key) < 0:
            raise ValueError(f"a device's number cannot be negative, and this is {key}")
        if not HAS_RAY:
            raise ImportError("workers for numbered devices are Ray actors, and Ray is missing")
        return operator.index(key)
    if graphs.cluster is None and not (HAS_RAY and workers.is_actor(key)):
        raise TypeError(f"a device is an actor's handle or an integer, not {key!r}")
    return key


def stop_workers() -> None:
    """End the workers that were started for numbered devices, once the operations that are running
    on them have finished. Their arrays can no longer be used."""
    with _lock:
        numbered = [device for key, device in _known.items() if isinstance(key, int)]
    for device in numbered:
        device.was_stopped = True
    graphs.tear_down(numbered)
    if HAS_RAY:
        workers.stop_all()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
