"""What one execution of a random program must compute, worked out in one process.

Each node is a lazy list of cells, one for each item of its scope. It is the most that could run:
an error stops only what needs the failed item, and no reader leaves early.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.support.random_graphs import StepFailed

from .programs import Node
from .random_steps import SHIFT, hash_of, items, result

#: How much of an endless stream is worked out before anyone asks for it.
HORIZON = 30
EMPTY = "the stream is empty"
END, SKIPPED = object(), object()


class Failed(NamedTuple):
    #: Whether the error is in its item's own place, so that all items before it must arrive.
    is_in_place: bool


class _Stop(Exception):
    """Carries END or Failed, the last cell of a node."""


def inputs(number):
    return number << SHIFT, [number << SHIFT | index for index in range(number % 7)]


class Execution:
    def __init__(self, program, number):
        self.number = number
        #: The names of the steps that raise, and EMPTY.
        self.failures = []
        #: For each step, the item and the key of each call.
        self.calls = defaultdict(list)
        #: Whether a reader in the graph may leave a stream before its end.
        self.leaves_early = False
        self._cells = defaultdict(list)
        self._makers = {node: getattr(self, f"_{node.kind}")(node) for node in program.nodes}
        for node in program.nodes:
            self.cells(node)

    def cell(self, node, index):
        cells = self._cells[node]
        while len(cells) <= index and not (cells and _is_final(cells[-1])):
            try:
                cells.append(next(self._makers[node], END))
            except _Stop as stop:
                cells.append(stop.args[0])
            except StepFailed as error:
                self.failures.append(error.args[0])
                cells.append(Failed(True))
        if index < len(cells):
            return cells[index]
        return END if cells[-1] is END else Failed(False)

    def cells(self, node):
        """Its values, and then END or Failed. Of an endless stream, only the first values."""
        found = []
        for index in range(HORIZON) if node.scope and node.scope.is_endless else itertools.count():
            found.append(self.cell(node, index))
            if _is_final(found[-1]):
                break
        return found

    def _values(self, args, index):
        """A value of the execution's scope is held for every item."""
        cells = [
            self.cell(arg, index if arg.scope else 0) if isinstance(arg, Node) else arg
            for arg in args
        ]
        pairs = zip(args, cells, strict=True)
        if failed := [(arg, cell) for arg, cell in pairs if isinstance(cell, Failed)]:
            raise _Stop(Failed(any(arg.scope and cell.is_in_place for arg, cell in failed)))
        return cells

    def _stream(self, node):
        for index in itertools.count():
            (value,) = self._values([node], index)
            if value is END:
                return
            yield value

    def _is_chosen(self, node, index):
        for test, wanted in node.guards:
            if bool(self._values([test], index)[0]) != wanted:
                streams = [arg for arg in (*node.args, *node.iterated) if isinstance(arg, Node)]
                self.leaves_early |= test.scope is None and any(arg.scope for arg in streams)
                return False
        return True

    def _items_of(self, scope):
        if scope is None:
            return [0]
        return (index for index, _ in enumerate(self._stream(scope.source)))

    def _for_each_item(self, node, compute):
        for index in self._items_of(node.scope):
            yield compute(index) if self._is_chosen(node, index) else SKIPPED

    def _arguments(self, node, index):
        values = self._values([*node.args, *node.after, node.pool and node.pool.key], index)
        args, kwargs = node.pack(values[: len(node.args)])
        self.calls[node].append((index, hash_of(args, kwargs)))
        return args, kwargs

    def _input(self, _node):
        yield inputs(self.number)[0]

    def _input_list(self, _node):
        yield inputs(self.number)[1]

    def _call(self, node):
        return self._for_each_item(node, lambda i: result(node.traits, *self._arguments(node, i)))

    def _keep(self, node):
        return self._for_each_item(
            node, lambda turn: result(node.traits, *self._arguments(node, turn), turn + 1)
        )

    def _generate(self, node):
        for index in self._items_of(node.outer):
            if self._is_chosen(node, index):
                yield from items(node.traits, *self._arguments(node, index))

    def _each(self, node):
        for index in self._items_of(node.outer):
            if self._is_chosen(node, index):
                yield from self._values(node.args, index)[0]

    def _collect(self, node):
        return self._for_each_item(node, lambda _: list(self._stream(node.args[0])))

    def _last(self, node):
        def last(_):
            if values := list(self._stream(node.args[0])):
                return values[-1]
            raise StepFailed(EMPTY)

        return self._for_each_item(node, last)

    def _read(self, node):
        self.leaves_early |= node.traits.limit is not None
        try:
            for stream in node.iterated:
                yield from itertools.islice(self._stream(stream), node.traits.limit)
        except _Stop:
            if len(node.iterated) > 1:  # the other stream may be cancelled first
                raise _Stop(Failed(False)) from None
            raise

    def _fold(self, node):
        def fold(_):
            args, kwargs = self._arguments(node, 0)
            keys = [str(hash_of(item)) for item in self._read(node)]
            return result(node.traits, args, kwargs, keys)

        return self._for_each_item(node, fold)

    def _relay(self, node):
        if self._is_chosen(node, 0):
            args, kwargs = self._arguments(node, 0)
            for item in self._read(node):
                yield result(node.traits, args, kwargs, item)

    def _allreduce(self, node):
        return self._for_each_item(node, lambda i: np.maximum.reduce(self._values(node.args, i)))

    def _reduced(self, node):
        return self._for_each_item(node, lambda index: self._values(node.args, index)[0])

    def _from_last_turn(self, node, turn):
        try:
            return self._values([node], turn - 1)[0]
        except _Stop:
            raise _Stop(Failed(False)) from None

    def _loop(self, node):
        """A cell for each turn."""
        if self._is_chosen(node, 0):
            for turn in itertools.islice(itertools.count(), node.options["max_turns"]):
                if turn and node.next and self._from_last_turn(node.next, turn):
                    return
                yield turn

    def _state(self, node):
        for turn in self._items_of(node.scope):
            yield self._from_last_turn(node.next, turn) if turn else self._values(node.args, 0)[0]

    def _chosen(self, node):
        def branch(index):
            test, if_true, if_false = node.args
            return if_true if self._values([test], index)[0] else if_false

        if node.scope is None or node.scope.source is not node:
            yield from self._for_each_item(node, lambda i: self._values([branch(i)], i)[0])
        else:
            self.leaves_early |= any(arg.guards == node.guards for arg in node.args[1:])
            if self._is_chosen(node, 0):
                yield from self._stream(branch(0))

    def _cond(self, _node):
        return iter(())

    _local = _cond


def _is_final(cell):
    return cell is END or isinstance(cell, Failed)
