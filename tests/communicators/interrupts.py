"""Ctrl-C at a chosen point of a call."""

import gc
import itertools
import sys
import threading
from functools import partial


def interrupted(action, at, within=None):
    """Raises KeyboardInterrupt where a signal's handler could: as the `at`-th function is
    entered, or a built-in one returns. Gives whether it got that far. With `within`, only the
    points below a function of that name count. The garbage collector stays on, and the points
    inside a collection do not count."""
    counter, collecting, raised = itertools.count(), set(), []

    def on_collection(edge, change, phase, _info):
        if phase == edge:
            change(threading.get_ident())

    def on_event(frame, event, _arg):
        # Python ignores an exception in a finalizer, and when one runs is up to other threads.
        if threading.get_ident() in collecting or _is_within(frame, "on_collection", "__del__"):
            return
        is_point = event in ("call", "c_return") and (not within or _is_within(frame, within))
        if is_point and next(counter) == at:
            raised.append(frame.f_code)
            raise KeyboardInterrupt

    # First and last, so that the collector's other callbacks count as part of the collection.
    starts = partial(on_collection, "start", collecting.add)
    stops = partial(on_collection, "stop", collecting.discard)
    gc.callbacks[:] = [starts, *gc.callbacks, stops]
    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.callbacks.remove(starts)
        gc.callbacks.remove(stops)
    assert not raised, f"the KeyboardInterrupt in {raised[0]} was swallowed"
    return False


def _is_within(frame, *names):
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame is not None
