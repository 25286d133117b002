"""Work that a process finishes when its program ends."""

import atexit
import threading
from collections.abc import Callable
from multiprocessing import util

_is_exiting = False


def is_exiting() -> bool:
    """Whether the interpreter has begun to make these calls."""
    return _is_exiting


def at_exit(call: Callable[[], None]) -> None:
    """As `atexit.register`, but also for each `multiprocessing` child, which may leave by
    `os._exit`. Call it on import. `call` may run twice, and must know what a fork has inherited."""

    def register_in_child(_: object) -> None:
        # With a priority, it comes before the wait for this process's own children.
        util.Finalize(None, _after_other_threads, (call,), exitpriority=0)

    atexit.register(call)
    atexit.register(_note_exit)  # the last runs first
    register_in_child(call)
    util.register_after_fork(call, register_in_child)


def _note_exit() -> None:
    global _is_exiting
    _is_exiting = True


def _after_other_threads(call: Callable[[], None]) -> None:
    """A child runs its finalizers before it waits for its threads, which may still be at work."""

    def join_and_call() -> None:
        while threads := _awaited_threads():
            threads[0].join()
        call()

    if _awaited_threads():
        threading.Thread(target=join_and_call, name="tensorwire-exit", daemon=False).start()
    else:
        call()


def _awaited_threads() -> list[threading.Thread]:
    own = (threading.current_thread(), threading.main_thread())
    return [
        thread
        for thread in threading.enumerate()
        if not (thread.daemon or thread in own or thread.name == "tensorwire-exit")
        and thread.is_alive()
    ]
