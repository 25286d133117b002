"""What the conformance suite keeps in each member's process."""

import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..accelerator.context import AcceleratorContext, device_module, inherit, registered_context
from ..communicators.base import method_of
from ..communicators.builtin import BuiltinCommunicator
from ..mailbox import Mailbox

_DESTROY_SECONDS = 10.0
_TOLERANCES = {"float8": 0.13, "bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-6}


@dataclass
class Member:
    """What a check is given. Values are made and read without the code under test."""

    communicator: Any
    handles: list[Any]
    #: This process's place among `handles`. The communicator may give it another rank.
    index: int
    device: Any
    library: str

    @property
    def rank(self) -> int:
        return self.communicator.get_self_rank()  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return len(self.handles)

    @property
    def streams(self) -> Any:
        """The torch device module, or None where these arrays have no streams."""
        if self.library != "torch" or self.device.type == "cpu":
            return None
        module = device_module(self.device.type)
        return module if hasattr(module, "Stream") else None

    def call(self, name: str, *arguments: Any) -> Any:
        return method_of(self.communicator, name)(*arguments)

    def has_dtype(self, name: str) -> bool:
        return name == "bool" or hasattr(import_module(self.library), name)

    def dtype(self, name: str) -> Any:
        module = import_module(self.library)
        return getattr(module, name) if self.library == "torch" else module.dtype(name)

    def array(self, values: Any, dtype: str = "float32") -> Any:
        host = import_module("numpy").array(values, order="C")
        if self.library == "torch":
            return import_module("torch").from_numpy(host).to(self.dtype(dtype)).to(self.device)
        return import_module(self.library).asarray(host.astype(dtype))

    def blank(self, shape: Sequence[int], dtype: str = "float32") -> Any:
        """Of a value that no check expects, so that memory left unwritten shows."""
        return self.array(import_module("numpy").full(tuple(shape), 96), dtype)

    def recv(self, shape: Sequence[int], dtype: str, peer: int, method: str = "recv") -> Any:
        """With an allocator, as in a graph."""
        return self.call(method, tuple(shape), self.dtype(dtype), peer, self.allocate)

    def allocate(self, shape: Sequence[int], dtype: Any) -> Any:
        if self.library == "torch":
            return import_module("torch").empty(shape, dtype=dtype, device=self.device)
        return import_module(self.library).empty(shape, dtype)

    def expect(self, array: Any, expected: Any, what: str, dtype: str = "float32") -> None:
        numpy = import_module("numpy")
        expected = numpy.asarray(expected)
        kind = type(self.array(0, dtype))
        require(isinstance(array, kind), f"{what} is of {type(array)}, not {kind}")
        found, wanted = (tuple(array.shape), array.dtype), (expected.shape, self.dtype(dtype))
        require(found == wanted, f"{what} has shape and dtype {found}, not {wanted}")
        if self.library == "torch":
            require(array.device == self.device, f"{what} is on {array.device}, not {self.device}")
        values = self._read(array, dtype)
        if numpy.array_equal(values, expected):
            return
        name = {"complex64": "float32"}.get(dtype, dtype.partition("_")[0])
        tolerance = _TOLERANCES.get(name, 1e-14)
        wrong = numpy.flatnonzero(~numpy.isclose(values, expected, tolerance, tolerance))
        if wrong.size:
            raise AssertionError(
                f"{what} is wrong in {wrong.size} of {expected.size} elements: element {wrong[0]} "
                f"is {values.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
            )

    def _read(self, array: Any, dtype: str) -> Any:
        if self.library == "torch":
            host = array.detach().cpu()
            is_foreign = dtype.startswith(("bfloat", "float8"))
            array = (host.float() if is_foreign else host).numpy()
        elif self.library == "cupy":
            array = array.get()
        return array.view("uint8") if dtype == "bool" else array  # a true must be exactly 1


def require(condition: object, complaint: str) -> None:
    """`assert`, which `python -O` cannot remove."""
    if not condition:
        raise AssertionError(complaint)


class Station:
    """Runs tasks on a thread of its own, so that the process still answers when one hangs."""

    def __init__(self, index: int, handles: list[Any]) -> None:
        self._index, self._handles = index, handles
        self._device: Any = None
        self._context: AcceleratorContext | None = None
        self._earlier_context = registered_context()
        self._communicator: Any = None
        self._thread: threading.Thread | None = None
        self._tasks: Mailbox[Any] = Mailbox()
        self._outcomes: Mailbox[tuple[bool, Any]] = Mailbox()

    def begin(self, task: str, *arguments: Any) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._serve,
                args=(self._tasks, self._outcomes),
                name="tensorwire-conformance",
                daemon=True,
            )
            self._thread.start()
        self._tasks.put((getattr(self, task), arguments))

    def outcome(self, seconds: float) -> tuple[bool, Any] | None:
        """Whether the task succeeded, with its result or complaint. None while it runs."""
        return self._outcomes.get(seconds)

    def reset(self) -> None:
        """Leaves no communicator, and a new thread for the next task."""
        communicator, self._communicator = self._communicator, None
        self._tasks.put(None)
        threads = [self._thread] if self._thread else []
        self._thread, self._tasks, self._outcomes = None, Mailbox(), Mailbox()
        if communicator is not None:
            destroyer = threading.Thread(target=_destroy, args=(communicator,), daemon=True)
            destroyer.start()
            destroyer.join(_DESTROY_SECONDS)
        for thread in threads:
            thread.join(1)

    def close(self) -> None:
        self.reset()
        inherit(None)
        if registered_context() is not self._earlier_context:
            inherit(self._earlier_context)

    def _serve(self, tasks: Mailbox[Any], outcomes: Mailbox[tuple[bool, Any]]) -> None:
        while (item := tasks.get(None)) is not None:
            task, arguments = item
            try:
                self._select_device()
                outcomes.put((True, task(*arguments)))
            except BaseException as error:
                outcomes.put((False, _complaint(error)))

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
            inherit(self._context)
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
        from .conformance_checks import CHECKS  # which imports this module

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


_stations: dict[str, Station] = {}


def serve(_actor: object, token: str, request: str, *arguments: Any) -> Any:
    """The one entry point, in a Ray actor and in a plain process."""
    if request == "open":
        _stations[token] = Station(*arguments)
        return None
    station = _stations.pop(token, None) if request == "close" else _stations[token]
    return station and getattr(station, request)(*arguments)
