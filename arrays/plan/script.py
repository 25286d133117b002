"""What operations are planned into: instructions for each device, in stages.

Within a stage devices work alone. What one fetches from another in a stage, it has in the next.
The same script either runs once, on the shared graphs, or becomes a graph of its own.

An instruction is the name of a method of the Interpreter, and its arguments. A *name* is (slot,
chunk number), and a slot stands for an array. A *view* is a name, an index, a transposition and a
component; the last three may be None. Among operands, whatever is not a tuple is a scalar.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ...channels.regions import Shape
from ..modes import REPLICA, Mode
from .chunked import ChunkedArray, Piece, Storage
from .device import Device, Pair, stays_on_gpu
from .layout import Layout
from .tracer import LEAKED

Name: TypeAlias = tuple[int, int]
View: TypeAlias = tuple[int, int, Any, Any, str | None]
Instruction: TypeAlias = tuple[Any, ...]

#: How `assemble` may treat a part: copy it now, let it wait, or keep that very array.
BORROWED, WAITS, OWNED = range(3)
#: The slot of the temporaries.
SCRATCH = 0


@dataclass
class Stage:
    #: Each instruction comes with the names that it uses.
    work: dict[Device, list[tuple[Instruction, list[Name]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    #: Who sends to whom at its end.
    pairs: list[Pair] = field(default_factory=list)


class Script:
    def __init__(self, real_storage: Callable[[Layout, Any, Mode], Storage] | None) -> None:
        """Without `real_storage` it is a trace, whose arrays get chunks only in each call."""
        self._real_storage = real_storage
        self.is_traced = real_storage is None
        #: Rises whenever a planner adds to it.
        self.edits = 0
        #: The slot of each array that it touches.
        self.slots: dict[Storage | None, int] = {None: SCRATCH}
        self.made: set[Storage] = set()
        self.written: set[Storage] = set()
        self.stages = [Stage()]
        #: What the driver sends with each run.
        self.values: dict[Device, list[Any]] = defaultdict(list)
        self._fetched: dict[Pair, list[tuple[Piece, Piece]]] = defaultdict(list)
        #: For a trace: an error after which it would not do what its function does.
        self.invalidated_by: BaseException | None = None
        #: For a trace: what its function has set with `numpy.errstate`, by NumPy's words.
        self.treatments: dict[str, str] = {}
        self._treatments_told: dict[Device, dict[str, str]] = {}
        self._used: list[Name] = []

    def create(self, layout: Layout, dtype: np.dtype[Any], mode: Mode = REPLICA) -> ChunkedArray:
        """The caller gives each of its chunks a value."""
        self.edits += 1
        if self._real_storage is None:
            storage = Storage(layout, dtype, mode, is_real=False)
        else:
            storage = self._real_storage(layout, dtype, mode)
        self.made.add(storage)
        return ChunkedArray(storage)

    def temporary(self, shape: Shape) -> Piece:
        self.edits += 1
        return Piece(None, self.edits, shape)

    def name(self, piece: Piece) -> Name:
        """For the arguments of the next `emit`, as are `view` and `views`."""
        self.edits += 1
        storage = piece.storage
        slot = self.slots.get(storage)
        if slot is None:
            assert storage is not None
            if storage.number is None and storage not in self.made:
                raise RuntimeError(
                    "this array exists only while arrays.compile() traces its function; "
                    "return it from that function to keep it"
                )
            slot = self.slots[storage] = len(self.slots)
        self._used.append((slot, piece.number))
        return slot, piece.number

    def view(self, piece: Piece) -> View:
        if piece.window is None:
            return (*self.name(piece), None, None, None)
        steps = piece.window.as_steps(piece.chunk_shape)
        return (*self.name(piece), *steps, piece.window.component)

    def views(self, operands: Sequence[Any]) -> list[Any]:
        return [self.view(one) if type(one) is Piece else one for one in operands]

    def emit(self, device: Device, *instruction: Any) -> None:
        work = self.stages[-1].work[device]
        if self.is_traced and self._treatments_told.get(device, {}) != self.treatments:
            self._treatments_told[device] = self.treatments
            work.append((("treat", self.treatments), []))
        work.append((instruction, self._used))
        self._used = []

    def compute(
        self,
        device: Device,
        results: Sequence[Piece],
        kernel: Any,
        operands: Sequence[Any],
        dtypes: Sequence[Any],
    ) -> None:
        """Makes whole chunks."""
        kinds = [(result.chunk_shape, dtype) for result, dtype in zip(results, dtypes, strict=True)]
        self.emit(
            device, "compute", list(map(self.name, results)), kernel, self.views(operands), kinds
        )

    def apply(
        self, device: Device, kernel: Any, operands: Sequence[Any], outputs: Sequence[Piece]
    ) -> None:
        """Writes into chunks that exist."""
        self.emit(device, "apply", kernel, self.views(operands), self.views(outputs))

    def put(self, device: Device, value: Any, shape: Shape) -> Piece:
        """From the driver. A callable gives the value anew for each run."""
        if callable(value) and not self.is_traced:
            raise RuntimeError(LEAKED)
        piece = self.temporary(shape)
        if self.is_traced and not callable(value):
            self.emit(device, "put", self.name(piece), value.copy())
        else:
            self.values[device].append(value)
            self.emit(device, "take", self.name(piece), len(self.values[device]) - 1)
        return piece

    def fetch(self, holder: Device, piece: Piece, shape: Shape, device: Device) -> Piece:
        """It is there after `exchange`."""
        arrival = self.temporary(shape)
        self._fetched[holder, device].append((piece, arrival))
        return arrival

    def exchange(self) -> None:
        fetched, self._fetched = self._fetched, defaultdict(list)
        if not fetched:
            return
        for pair, moves in fetched.items():
            views = [self.view(piece) for piece, _ in moves]
            self.emit(pair[0], "send", pair[1].number, views, stays_on_gpu(pair))
        self.stages[-1].pairs = list(fetched)
        self.stages.append(Stage())
        for pair, moves in fetched.items():
            names = [self.name(arrival) for _, arrival in moves]
            self.emit(pair[1], "receive", pair[0].number, names, stays_on_gpu(pair))

    def finish(self, passing: set[int]) -> list[dict[Device, list[Instruction]]]:
        """Each stage's instructions, which drop a chunk of a `passing` slot after its last use."""
        finished, later = [], defaultdict[Device, set[Name]](set)
        for stage in reversed(self.stages):
            programs: dict[Device, list[Instruction]] = {}
            for device, work in stage.work.items():
                program, needed = programs.setdefault(device, []), later[device]
                for instruction, used in reversed(work):
                    last = {name for name in used if name[0] in passing and name not in needed}
                    if last:
                        program.append(("drop", list(last)))
                        needed |= last
                    program.append(instruction)
                program.reverse()
            finished.append(programs)
        return finished[::-1]
