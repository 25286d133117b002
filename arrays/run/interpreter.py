"""One device's part in a script, as its actor runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...channels.platform import current_host
from ...channels.regions import Shape
from ..modes import Mode
from ..plan.script import BORROWED, OWNED, Instruction, Name, View
from .store import Placeholder, Store

MethodFinder: TypeAlias = Callable[[str], Callable[..., Any]]
#: NumPy's words for it, and its treatment if a compiled function has set one.
FloatError: TypeAlias = tuple[str, str | None]


@dataclass(frozen=True)
class Stage:
    """One step of a graph on one device."""

    #: None if they come with each request.
    instructions: Sequence[Instruction] | None
    senders: Sequence[int]
    receivers: Sequence[int]
    is_last: bool


class Interpreter:
    def __init__(self, find_method: MethodFinder, store: Store, request: Sequence[Any]) -> None:
        """A request has the arrays that were collected; the array in each slot, or None for one
        that lasts only as long as the run; the values for `take`; and then the instructions of
        each stage that has none of its own."""
        garbage, numbers, self._values, *self._programs = request
        for number in garbage:
            store.tables.pop(number, None)
        self._find_method = find_method
        self._backend: Any = store.backend
        self._xp = store.backend.xp
        self._store, self._numbers = store, numbers
        self._tables = [store.tables.get(number, {}) for number in numbers]
        self._replies: list[Any] = []
        self._sent_bytes = 0
        self._float_errors: list[FloatError] = []
        self._treatments: Mapping[str, str] = {}
        self._outbox: dict[int, Any] = {}
        self._inbox: dict[int, Any] = {}

    def run(self, stage: Stage, payloads: Sequence[Any]) -> list[Any]:
        """Takes a payload from each sender, and returns one for each receiver."""
        instructions = self._programs.pop(0) if stage.instructions is None else stage.instructions
        self._inbox = dict(zip(stage.senders, payloads, strict=True))
        self._backend.enter()
        with np.errstate(all="call", call=self._note):
            for method, *arguments in instructions:
                getattr(self, method)(*arguments)
        self._inbox = {}
        return [self._outbox.pop(receiver, None) for receiver in stage.receivers]

    def report(self) -> tuple[list[Any], int, list[FloatError]]:
        return self._replies, self._sent_bytes, self._float_errors

    def _note(self, error: str, _flags: int) -> None:
        noted = error, self._treatments.get(error)
        if noted not in self._float_errors:
            self._float_errors.append(noted)

    def _read(self, view: Any) -> Any:
        if type(view) is not tuple:
            return view
        slot, number, index, order, component = view
        try:
            array = self._tables[slot][number]
        except KeyError:
            raise LookupError("a chunk is missing, as it is after its actor restarts") from None
        if type(array) is Placeholder:
            array = self._tables[slot][number] = array.materialize()
        if index is not None:
            array = array[index]
        if component is not None:
            array = getattr(np, component)(array)
        return array if order is None else array.transpose(order)

    def _read_all(self, views: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._read, views))

    def _keep(self, name: Name, array: Any) -> None:
        table, number = self._tables[name[0]], self._numbers[name[0]]
        table[name[1]] = array
        if number is not None:  # only here, since a device is told to free only what it holds
            self._store.tables[number] = table

    # The instructions.

    def treat(self, treatments: Mapping[str, str]) -> None:
        self._treatments = treatments

    def drop(self, names: Sequence[Name]) -> None:
        for slot, number in names:
            self._tables[slot].pop(number, None)

    def put(self, name: Name, value: Any) -> None:
        self._keep(name, self._backend.from_host(value) if type(value) is np.ndarray else value)

    def take(self, name: Name, position: int) -> None:
        self.put(name, self._values[position])

    def allocate(self, name: Name, shape: Shape, dtype: Any) -> None:
        self._keep(name, self._xp.empty(shape, dtype))

    def copy(self, name: Name, source: View) -> None:
        self._keep(name, self._read(source).copy())

    def assemble(
        self,
        name: Name,
        kind: tuple[Shape, Any, Mode, bool],
        parts: Sequence[tuple[Any, View, int]],
    ) -> None:
        if len(parts) == 1 and parts[0][0] is None and parts[0][2] == OWNED:
            return self._keep(name, self._read(parts[0][1]))
        chunk = Placeholder(self._xp, *kind)
        for index, view, claim in parts:
            if claim == BORROWED:
                if kind[3] and chunk.updates:  # so that every reader combines them in one order
                    chunk.materialize()
                chunk.apply(index, self._read(view))
            else:
                chunk.updates.append((index, self._read(view)))
        self._keep(name, chunk)

    def apply(self, kernel: Any, operands: Sequence[Any], outputs: Sequence[View]) -> None:
        kernel.write(self._backend, self._read_all(operands), self._read_all(outputs))

    def compute(
        self, names: Sequence[Name], kernel: Any, operands: Sequence[Any], kinds: Sequence[Any]
    ) -> None:
        """`kinds` has the shape and dtype of each result."""
        results = kernel.make(self._backend, self._read_all(operands), kinds)
        for name, result in zip(names, results, strict=True):
            self._keep(name, result)

    def send(self, receiver: int, views: Sequence[View], stays_on_gpu: bool) -> None:
        arrays = self._read_all(views)
        self._sent_bytes += sum(array.nbytes for array in arrays)
        if stays_on_gpu:  # with an axis more, since CuPy's pickle of a 0-d array loses -0.0's sign
            self._outbox[receiver] = [array[None] for array in arrays]
        else:
            self._outbox[receiver] = list(map(self._for_sending, arrays))

    def _for_sending(self, array: Any) -> Any:
        # A view of its own, since pickle would deliver one array, sent twice, as one.
        return self._backend.to_host(array)[...]

    def receive(self, sender: int, names: Sequence[Name], stays_on_gpu: bool) -> None:
        payload = self._inbox.pop(sender)
        for name, array in zip(names, payload, strict=True):
            self._keep(name, self._backend.from_host(array[0, ...] if stays_on_gpu else array))

    def reply(self, view: View) -> None:
        self._replies.append(self._for_sending(self._read(view)))

    def probe(self, kernel: Any, operands: Sequence[Any]) -> None:
        samples = [self._backend.from_host(x) if type(x) is np.ndarray else x for x in operands]
        with np.errstate(all="ignore"):
            self._replies.append(kernel.dtypes(self._backend, samples))

    def describe(self) -> None:
        self._replies.append((self._backend.is_gpu, current_host().placement().machine))

    def show(self, view: View, call: Any, index: Any) -> None:
        chunk = self._backend.lend(self._read(view))
        self._replies.append(call.on(self._find_method, chunk, index))

    def supply(self, name: Name, call: Any, index: Any, kind: tuple[Shape, Any]) -> None:
        given = self._backend.adopt(call.on(self._find_method, index))
        if given.shape != kind[0]:
            raise ValueError(f"{call} returned shape {given.shape} for a chunk of shape {kind[0]}")
        chunk = self._xp.empty(*kind)
        np.copyto(chunk, given, casting="same_kind")
        self._keep(name, chunk)


def run_stage(
    find_method: MethodFinder, store: Store, stage: Stage, begun: Any, *payloads: Any
) -> Any:
    """A step of a graph, which takes what `VISIT` gives first. `begun` is the request for a
    device's first stage, and its interpreter for the others."""
    interpreter = begun if type(begun) is Interpreter else Interpreter(find_method, store, begun)
    sent = interpreter.run(stage, payloads)
    result = interpreter.report() if stage.is_last else interpreter
    return (result, *sent) if sent else result
