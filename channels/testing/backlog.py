"""Work that cannot end within its call, such as a transfer that waits for a peer.

A thread stands for the GPU while there is any. It starts each piece once everything before it on
its stream has finished.
"""

import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from . import findings, streams
from .streams import Clock, MockStream

_POLL_MS = 1


class Work:
    """A stream's latest piece of work. `step` must not block, and says whether it has finished.
    It is called under `streams.lock`."""

    def __init__(self, stream: MockStream, step: Callable[[], bool]) -> None:
        self.stream, self.step = stream, step
        self.tick = stream.clock[stream]
        self.after: Clock = {**stream.clock, stream: self.tick - 1}
        #: Each registers descriptors with a poller, which are worth another step when ready.
        self.watchers: list[Callable[[Any], None]] = []
        self.on_finish: list[Callable[[], None]] = []


_queues: dict[MockStream, deque[Work]] = {}


def add(work: Work) -> None:
    """Until it has finished, so has nothing that comes after it."""
    with streams.lock:
        is_running = bool(_queues)
        _queues.setdefault(work.stream, deque()).append(work)
        streams.unfinished_from.setdefault(work.stream, work.tick)
        if not is_running:
            threading.Thread(target=_run, name="simulated-gpu", daemon=True).start()


def _run() -> None:
    while True:
        poller = select.poll()
        with streams.lock:
            has_moved = sum(_advance(queue, poller) for queue in list(_queues.values())) > 0
            if has_moved:
                streams.lock.notify_all()
            if not _queues:
                return
        poller.poll(0 if has_moved else _POLL_MS)


def _advance(queue: deque[Work], poller: Any) -> bool:
    work = queue[0]
    if not streams.is_complete(work.after):
        return False
    try:
        if not work.step():
            for watch in work.watchers:
                watch(poller)
            return False
    except Exception as error:
        findings.defer(f"work failed on {work.stream}: {type(error).__name__}: {error}")
    queue.popleft()
    if queue:
        streams.unfinished_from[work.stream] = queue[0].tick
    else:
        del _queues[work.stream], streams.unfinished_from[work.stream]
    for finish in work.on_finish:
        finish()
    return True
