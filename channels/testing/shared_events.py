"""An event that processes share by CUDA IPC. Any of them can record it, and wait for it."""

from collections.abc import Callable

from . import backlog, counts, findings, memory, shared_state, streams
from .shared_state import SharedFile
from .streams import Clock, MockStream

_POLL_SECONDS = 0.001


class SharedEvent:
    """Its state has the number and clock of the last record, and the records that have not
    finished. One whose process dies never does. All calls need `streams.lock`."""

    def __init__(self, file: SharedFile, is_owner: bool) -> None:
        self.file, self._is_owner = file, is_owner
        self._users = 1
        #: The record that was last asked for, and how often it will still seem unfinished.
        self._asked = self._refusals = 0

    def record(self, stream: MockStream) -> None:
        counts.total.events += 1
        stream.enqueue("record shared event")
        clock, is_complete = dict(stream.clock), streams.is_complete(stream.clock)
        streams.merge(clock, streams.host_clock)
        number = self._last("eventRecord")[0] + 1
        with self.file.state() as state:
            state["last"] = number, shared_state.exported(clock)
            if not is_complete:
                state["unfinished", number] = True

        def finish() -> bool:
            with self.file.state() as state:
                del state["unfinished", number]
            return True

        if not is_complete:
            backlog.add(self._work(stream, finish))

    def _work(self, stream: MockStream, step: Callable[[], bool]) -> backlog.Work:
        work = backlog.Work(stream, step)
        self._users += 1
        work.on_finish.append(self._drop)
        return work

    def _last(self, call: str) -> tuple[int, Clock]:
        with self.file.state() as state:
            if "destroyed" in state:
                raise findings.record(f"{call} of an event that its exporter has destroyed")
            number, clock = state.get("last", (0, {}))
        return number, shared_state.imported(clock)

    def _has_finished(self, number: int) -> bool:
        with self.file.state() as state:
            return ("unfinished", number) not in state

    def query(self) -> bool:
        number, clock = self._last("eventQuery")
        if not self._has_finished(number):
            return False
        if number != self._asked:
            exact, dice = streams.State.slow_queries, streams.default_stream().dice("shared events")
            self._asked, self._refusals = number, dice.randint(1, 4) if exact is None else exact
        if self._refusals:
            self._refusals -= 1
            return False
        _observe(clock)
        return True

    def synchronize(self) -> None:
        counts.total.host_synchronizations += 1
        number, clock = self._last("eventSynchronize")
        while not self._has_finished(number):
            streams.lock.wait(_POLL_SECONDS)
        _observe(clock)

    def wait(self, stream: MockStream, shared_memory: list[memory.Access]) -> None:
        """For the last record at this moment. No abort ends the wait."""
        number, clock = self._last("streamWaitEvent")
        streams.merge(stream.clock, clock)
        stream.enqueue("wait for shared event")
        if not self._has_finished(number):
            memory.postpone(self._work(stream, lambda: self._has_finished(number)), shared_memory)

    def destroy(self) -> None:
        if self._is_owner:
            with self.file.state() as state:
                state["destroyed"] = True
        self._drop()

    def _drop(self) -> None:
        self._users -= 1
        if not self._users:
            self.file.close()


def _observe(clock: Clock) -> None:
    streams.merge(streams.host_clock, clock)
    for observer in streams.host_observers:
        observer()
