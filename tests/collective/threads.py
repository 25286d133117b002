"""Calls that run beside the test."""

import threading
from concurrent.futures import Future

SECONDS = 60


def begin(function, *arguments):
    """Runs it on a new thread, which cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
