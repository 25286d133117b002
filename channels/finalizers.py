"""Finalizers that cannot swallow Ctrl-C."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any


def on_collection(owner: object, *calls: Callable[[], object]) -> weakref.ref[Any]:
    """Makes the calls when `owner` is collected, if the result is still held then.

    Python ignores a KeyboardInterrupt in a finalizer, and leaves the finalizer half done. So this
    one runs no Python code, provided that each call is a built-in or a `partial` of one: a single
    `next` makes them all, and takes the dead reference for its default.
    """
    lazy_calls = [starmap(call, [()]) for call in calls]
    return weakref.ref(owner, partial(next, zip(*lazy_calls, strict=True)))
