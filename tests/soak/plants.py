"""Leaks that the soak run must notice."""

import mmap
import os
import threading
from contextlib import ExitStack

from .readings import MB

_held = ExitStack()


def _private_memory():
    memory = _held.enter_context(mmap.mmap(-1, 2 * MB, mmap.MAP_PRIVATE))
    memory.write(bytes(2 * MB))


def _shared_memory():
    _held.enter_context(mmap.mmap(-1, 3 * MB)).write(bytes(3 * MB))


def _shared_file():
    with open(os.memfd_create("tensorwire-planted"), "r+b") as file:
        file.truncate(mmap.PAGESIZE)
        _held.enter_context(mmap.mmap(file.fileno(), 0))


def _descriptor():
    _held.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _thread():
    release = threading.Event()
    thread = threading.Thread(target=release.wait, daemon=True)
    thread.start()
    _held.callback(thread.join)
    _held.callback(release.set)


#: Each leaks a little more of its kind in the process that calls it.
PLANTS = {
    "private MB": _private_memory,
    "shared MB": _shared_memory,
    "shared files": _shared_file,
    "descriptors": _descriptor,
    "threads": _thread,
}


def leak_everything(_actor=None):
    for plant in PLANTS.values():
        plant()


def release():
    _held.close()
