"""Ctrl-C at a chosen point of a call."""

import gc
import itertools
import sys


def interrupted(action, at, within=None):
    """Raises KeyboardInterrupt where a signal's handler could: as the `at`-th function is
    entered, or a built-in one returns. Gives whether it got that far. With `within`, only the
    points below a function of that name count."""
    counter = itertools.count()

    def on_event(frame, event, _arg):
        if frame.f_code.co_name == "__del__" or (within and not _is_within(frame, within)):
            return
        if event in ("call", "c_return") and next(counter) == at:
            raise KeyboardInterrupt

    gc.disable()  # finalizers would swallow it
    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def _is_within(frame, name):
    return frame is not None and (frame.f_code.co_name == name or _is_within(frame.f_back, name))
