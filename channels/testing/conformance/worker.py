"""What the conformance suite keeps in each member's process."""

import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

from ...accelerator.context import AcceleratorContext, device_module, inherit
from ...communicators.builtin import BuiltinCommunicator
from .checks import CHECKS
from .member import Member, require

_DESTROY_SECONDS = 10.0


class Worker:
    """Runs tasks on a thread of its own, so that the process still answers when one hangs."""

    def __init__(self, index: int, handles: list[Any]) -> None:
        self._index, self._handles = index, handles
        self._device: Any = None
        self._context: AcceleratorContext | None = None
        self._inherited = ExitStack()
        self._communicator: Any = None
        self._thread: threading.Thread | None = None
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        #: Of the latest task.
        self._outcome: Future[tuple[bool, Any]] = Future()

    def begin(self, task: str, *arguments: Any) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._serve, args=(self._tasks,), name="tensorwire-conformance", daemon=True
            )
            self._thread.start()
        self._outcome = Future()
        self._tasks.put((getattr(self, task), arguments, self._outcome))

    def outcome(self, seconds: float) -> tuple[bool, Any] | None:
        """Whether the task succeeded, with its result or complaint. None while it runs."""
        return self._outcome.result() if wait([self._outcome], seconds).done else None

    def reset(self) -> None:
        """Leaves no communicator, and a new thread for the next task."""
        communicator, self._communicator = self._communicator, None
        self._tasks.put(None)
        threads = [self._thread] if self._thread else []
        self._thread, self._tasks = None, SimpleQueue()
        if communicator is not None:
            destroyer = threading.Thread(target=_destroy, args=(communicator,), daemon=True)
            destroyer.start()
            destroyer.join(_DESTROY_SECONDS)
        for thread in threads:
            thread.join(1)

    def close(self) -> None:
        self.reset()
        self._inherited.close()

    def _serve(self, tasks: SimpleQueue[Any]) -> None:
        while (item := tasks.get()) is not None:
            task, arguments, outcome = item
            try:
                self._select_device()
                outcome.set_result((True, task(*arguments)))
            except BaseException as error:
                outcome.set_result((False, _complaint(error)))

    def _select_device(self) -> None:
        if self._device is not None and self._device.type != "cpu":
            select = getattr(device_module(self._device.type), "set_device", None)
            if select is not None:
                select(self._device.index)

    def set_up(self, setup: Any) -> None:
        if setup is not None:
            setup(self._index)

    def adopt(self, subject: Any, device: str, needs_torch: bool) -> None:
        is_class = isinstance(subject, type)
        self._context = AcceleratorContext(device, subject if is_class else type(subject))
        if is_class:
            self._inherited.callback(inherit(self._context))
        if needs_torch or device != "cpu":
            self._device = self._context.default_device()
            require(self._device.type == device, f"this process has no {device} device")

    def make_id(self, subject: Any) -> Any:
        assert self._context is not None
        is_needed = isinstance(subject, (type, BuiltinCommunicator))
        return self._context.generate_communicator_id() if is_needed else None

    def build(self, subject: Any, comm_id: Any, overlaps: bool) -> None:
        assert self._context is not None
        if isinstance(subject, type):
            stream = self._context.current_stream()
            self._communicator = subject(
                len(self._handles), comm_id, self._index, self._handles, stream, overlaps
            )
            return
        if isinstance(subject, BuiltinCommunicator):
            subject = subject.with_id(comm_id, overlaps)
        self._communicator = subject
        subject.initialize(subject.get_rank(self._handles[self._index]))

    def check(self, name: str, libraries: Sequence[str]) -> None:
        function = CHECKS[name].function
        communicator = self._communicator
        for library in libraries:
            function(Member(communicator, self._handles, self._index, self._device, library))


def _destroy(communicator: Any) -> None:
    with suppress(Exception):  # the checks of destroy report that
        communicator.destroy()


def _complaint(error: BaseException) -> str:
    if type(error) is AssertionError and error.args:
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (in {frame.name}, {frame.filename}:{frame.lineno})"


_workers: dict[str, Worker] = {}


def serve(_actor: object, token: str, request: str, *arguments: Any) -> Any:
    """The one entry point, in a Ray actor and in a plain process."""
    if request == "open":
        _workers[token] = Worker(*arguments)
        return None
    worker = _workers.pop(token, None) if request == "close" else _workers[token]
    return worker and getattr(worker, request)(*arguments)
