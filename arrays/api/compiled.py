"""Turns a function of distributed arrays into a compiled graph of its own."""

import functools
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ...dag import CompiledDAG
from ..backends import as_host_array
from ..plan.chunked import ChunkedArray, Storage
from ..plan.script import SCRATCH, Script
from ..plan.tracer import Tape, Tracer, kind_of, replay
from ..run import eager, graphs
from ..run.devices import checked
from ..run.sweeper import real_storage
from .array import DistributedArray
from .fingerprint import Fingerprint

#: How many different sets of layouts, dtypes and fixed arguments one function keeps graphs for.
MAX_VERSIONS = 16
_CHANGING = (float, complex, np.inexact, np.ndarray)
#: Values that never change, and are equal only if they are the same.
_PLAIN = (int, bool, str, bytes, type(None))


class CompiledFunction:
    """What `compile` returns. Call it as the function; any number of threads may."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"compile() takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = str(getattr(function, "__name__", type(function).__name__))
        #: By the description of the arguments, and the fingerprint of the objects among them.
        self._versions: OrderedDict[tuple[Hashable, object], _Version] = OrderedDict()
        self._lock = threading.RLock()
        #: For a method: the versions of each living instance, by its id.
        self._of_instances: dict[int, OrderedDict[tuple[Hashable, object], _Version]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if eager.tracing.get() is not None:  # inside another compiled function, and so part of it
            return self._function(*args, **kwargs)
        given = _Arguments()
        key = given.describe(args), given.describe(dict(sorted(kwargs.items()))) if kwargs else None
        objects = given.objects + _bound_to(self._function)
        with self._lock:
            contents = Fingerprint(objects) if objects else None
            version = self._versions.get((key, contents))
            if version is None:
                version = self._record(key, objects, contents, args, kwargs)
            else:
                self._versions.move_to_end((key, contents))
        return version.call(given)

    def _record(
        self, key: Hashable, objects: list[Any], contents: object, args: Any, kwargs: Any
    ) -> "_Version":
        version = _Version(self._function, self._name, args, kwargs)
        if objects:
            if Fingerprint(objects) != contents:  # a replay would not change them, as this has
                contents = object()
            # Often what has changed in them, such as a counter, makes no difference to the graph.
            version.program = version.fingerprint()
            for known, other in list(self._versions.items()):
                if other.program == version.program and known[0] == key:
                    version.graph = self._versions.pop(known).graph
                    break
        version.start()
        self._versions[key, contents] = version
        if len(self._versions) > MAX_VERSIONS:
            self._versions.popitem(last=False)
            warnings.warn(
                f"{self._name} has been compiled more than {MAX_VERSIONS} times, which is slow: "
                "each layout, dtype and int argument has its own graph, as has each value that it "
                "reads from an object. Pass what changes as a float or a NumPy array",
                stacklevel=3,
            )
        return version

    def _fingerprinted(self) -> Any:
        """What counts if an argument holds it. Its graphs do not."""
        return self._function

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Each instance has graphs of its own, which go when it does."""
        if instance is None:
            return self
        if id(instance) not in self._of_instances:
            try:
                weakref.finalize(instance, self._of_instances.pop, id(instance), None)
            except TypeError:  # it has slots, so it can only be an argument like any other
                return functools.partial(self, instance)
        bound = CompiledFunction(MethodType(self._function, instance))
        bound._versions = self._of_instances.setdefault(id(instance), bound._versions)
        bound._lock = self._lock
        return bound

    @property
    def graph(self) -> CompiledDAG:
        """The graph of the latest call."""
        with self._lock:
            graph = next(reversed(self._versions.values())).graph if self._versions else None
        if graph is None:
            raise RuntimeError(f"{self._name} has no graph until a call has given its actors work")
        return graph

    def teardown(self) -> None:
        """Stop its graphs, which garbage collection also does. A later call compiles again."""
        with self._lock:
            stopping: list[_Version] = []
            for versions in [self._versions, *self._of_instances.copy().values()]:
                stopping += versions.values()
                versions.clear()
        for version in stopping:
            if version.graph is not None:
                version.graph.teardown()


def compile(function: Callable[..., Any]) -> CompiledFunction:
    """For a step that a loop repeats: each call is one execution of one graph, with no planning.

    The function runs once for each set of layouts and dtypes, to record its operations. Floats and
    NumPy arrays among its arguments may change from call to call. It is recorded again if any other
    argument changes, or anything inside one. What it closes over is fixed in the recording, except
    the contents of distributed arrays."""
    return CompiledFunction(function)


def _bound_to(function: Any) -> list[Any]:
    """The arguments that a callable brings with it, such as a method's `self` and defaults."""
    if isinstance(function, MethodType):
        return [function.__self__, *_bound_to(function.__func__)]
    if isinstance(function, functools.partial):
        return [function.args, function.keywords, *_bound_to(function.func)]
    if not isinstance(function, FunctionType):
        return [function]
    if not (function.__defaults__ or function.__kwdefaults__):
        return []
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [one for one in defaults if type(one) not in (*_PLAIN, float)]


def _rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([_rebuilt(item, leaf) for item in value])
    if kind is dict:
        return {name: _rebuilt(item, leaf) for name, item in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(_rebuilt(item, leaf) for item in value)
    return leaf(value)


class _Arguments:
    def __init__(self) -> None:
        self.storages: dict[Storage, int] = {}
        self.arrays: list[DistributedArray] = []
        self.changing: list[Any] = []
        #: Those that can change, or differ, and yet be equal.
        self.objects: list[Any] = []

    def describe(self, value: Any) -> Any:
        """Visits in the order that `_rebuilt` does."""
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if isinstance(value, DistributedArray):
            chunked = value._chunked
            self.arrays.append(value)
            storage = chunked.storage
            position = self.storages.setdefault(storage, len(self.storages))
            return kind, position, storage.layout, chunked.window, storage.dtype, storage.mode
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return kind, *map(self.describe, value)
        if kind is dict:
            self.objects += [name for name in value if type(name) is not str]
            return kind, *((name, self.describe(item)) for name, item in value.items())
        if isinstance(value, _CHANGING):
            self.changing.append(_as_changing(value))
            return kind_of(self.changing[-1])
        self.objects.append(value)
        if kind is slice:
            return kind, value.start, value.stop, value.step
        if not isinstance(value, Hashable):
            raise TypeError(
                f"a compiled function cannot take a {kind.__name__}: an argument is an array, a "
                "hashable value, or a list, tuple or dict of those"
            )
        return kind, value


def _as_changing(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return as_host_array(value) if value.ndim else value[()]


class _Version:
    """The function, for arguments of one description."""

    def __init__(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
        script, self._name = Script(real_storage=None), name
        self._tape = Tape()
        stand_ins: dict[Storage, Storage] = {}
        seen: list[DistributedArray] = []

        def stand_in(value: Any) -> Any:
            if isinstance(value, _CHANGING):
                return Tracer(self._tape, _as_changing(value))
            if not isinstance(value, DistributedArray):
                return value
            real = value._chunked.storage
            if real not in stand_ins:
                stand_ins[real] = script.create(real.layout, real.dtype, real.mode).storage
            seen.append(type(value)(ChunkedArray(stand_ins[real], value._chunked.window)))
            return seen[-1]

        args, kwargs = _rebuilt((args, dict(sorted(kwargs.items()))), stand_in)
        self._returned = self._trace(script, function, args, kwargs)
        self._arrays = seen
        self._given = list(stand_ins.values())
        self._results = [
            s for s in dict.fromkeys(self._storages_returned(script)) if s not in self._given
        ]
        self._slots = list(script.slots)
        self._captured = {s for s in self._slots if s is not None and s.number is not None}
        self._written = script.written
        kept = {*self._given, *self._results, *self._captured}
        self._stages = script.finish(
            {slot for s, slot in script.slots.items() if s not in kept} | {SCRATCH}
        )
        self._pairs = [stage.pairs for stage in script.stages]
        self._devices = sorted({d for stage in self._stages for d in stage}, key=eager.by_number)
        self._values = [script.values.get(device, []) for device in self._devices]
        self.graph: CompiledDAG | None = None
        self.program: Fingerprint | None = None

    def fingerprint(self) -> Fingerprint:
        """Of all that its graph depends on."""
        stages = [{d.number: program for d, program in stage.items()} for stage in self._stages]
        return Fingerprint(stages)

    def start(self) -> None:
        if self.graph is None and self._devices:
            self.graph = self._compile()

    def _trace(self, script: Script, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        containers = _shape_of_containers((args, kwargs))
        try:
            returned = eager.trace(script, functools.partial(function, *args, **kwargs))
        finally:
            self._tape.is_finished = True
        if script.invalidated_by is not None:
            raise RuntimeError(
                f"{self._name} cannot be compiled, since it caught an error that came of being "
                f"traced: {script.invalidated_by}"
            ) from script.invalidated_by
        if _shape_of_containers((args, kwargs)) != containers:
            raise TypeError(
                f"{self._name} changes a list or dict that it was given; return the new values"
            )
        return _rebuilt(returned, _private)

    def _storages_returned(self, script: Script) -> list[Storage]:
        found = []

        def note(value: Any) -> None:
            if isinstance(value, DistributedArray):
                if value._chunked.storage in script.made:
                    found.append(value._chunked.storage)
            elif any(isinstance(one, (DistributedArray, Tracer)) for one in _members(value)):
                raise TypeError(
                    f"{self._name} returns arrays in a {type(value).__name__}; "
                    "use a tuple, list or dict"
                )

        _rebuilt(self._returned, note)
        return found

    def _compile(self) -> CompiledDAG:
        return graphs.compile_stages(
            lambda position: f"{self._name}, stage {position}",
            self._devices,
            self._stages,
            self._pairs,
        )

    def call(self, given: _Arguments) -> Any:
        real: dict[Storage | None, Storage] = dict(zip(self._given, given.storages, strict=True))
        self._check(real)
        for result in self._results:
            real[result] = real_storage(result.layout, result.dtype, result.mode)
        values = replay(self._tape, given.changing)
        if self.graph is not None:
            self._execute(real, values)

        def made_real(value: Any) -> Any:
            if isinstance(value, DistributedArray):
                chunked = value._chunked
                for seen, array in zip(self._arrays, given.arrays, strict=True):
                    if value is seen:
                        return array
                storage = real.get(chunked.storage)
                return (
                    value if storage is None else type(value)(ChunkedArray(storage, chunked.window))
                )
            return value.scalar(values) if isinstance(value, Tracer) else _private(value)

        return _rebuilt(self._returned, made_real)

    def _check(self, real: dict[Storage | None, Storage]) -> None:
        for stand_in, storage in real.items():
            if storage.number is None:
                raise RuntimeError(f"{self._name} was given an array that existed only in a trace")
            if storage in self._captured and (
                storage in self._written or stand_in in self._written
            ):
                raise ValueError(
                    f"{self._name} writes to an array that is both its argument and one that it "
                    "closes over; pass it as an argument in both places"
                )

    def _execute(self, real: dict[Storage | None, Storage], values: Mapping[int, Any]) -> None:
        devices = checked(self._devices)
        storages = [real.get(storage, storage) for storage in self._slots]
        eager.repair(storages)
        numbers = [None if storage is None else storage.number for storage in storages]
        assert self.graph is not None
        if self.graph.is_teardown:
            self.graph = self._compile()
        garbage = [device.garbage.copy() for device in devices]
        taken = [[value_of(values) for value_of in own] for own in self._values]
        requests = [(tuple(g), numbers, own) for g, own in zip(garbage, taken, strict=True)]
        try:
            reports = [ref.get() for ref in self.graph.execute(*requests)]
        except BaseException:
            eager.note_failure(real.get(storage, storage) for storage in self._written)
            raise
        eager.forget_garbage(devices, garbage)
        eager.account(taken, list(zip(devices, reports, strict=True)))


def _private(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _shape_of_containers(value: Any) -> Any:
    return _rebuilt(value, id)


def _members(value: Any) -> Iterator[Any]:
    yield from getattr(value, "__dict__", {}).values() if not isinstance(value, Tracer) else ()
    if isinstance(value, (dict, list, tuple)):
        yield from value.values() if isinstance(value, dict) else value
