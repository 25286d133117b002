"""Matches the members' trees, entry by entry. It reads only their layouts, which all members have,
so all find the same entries in the same order, or all raise the same error."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from .....channels import ReduceOp
from .....channels.communicators import ndarrays
from ....compiler.plan import CollectiveOp
from . import trees
from .arrays import SPLITTING, result_shape
from .descriptions import DENSE, NUMBER, Container, Layout, Node, Spec

#: In place of a leaf's index, for an entry inside a container in whose place the member has None.
ABSENT = -1
#: A library and a device. An empty device is the member's accelerator.
Home: TypeAlias = tuple[str, str]

#: A mismatch in a larger group names one member for each thing that was brought.
_MOST_NAMED = 8


class Entry(NamedTuple):
    path: str
    #: For each member, the index among its leaves.
    leaves: Sequence[int]
    #: None if no member has anything.
    spec: Spec | None
    #: Where each member has an array, or gets it.
    homes: tuple[Home, ...]


class Branch(NamedTuple):
    """A container, as one member that has it lays it out. Its leaves are indexes of entries."""

    member: int
    number: int
    children: list["Branch | int"]


class Matching:
    def __init__(
        self, operation: CollectiveOp, names: Sequence[str], root: int, layouts: Sequence[Layout]
    ) -> None:
        """`names` and `layouts` are by member, and `root` is an index of those."""
        self._operation, self._names, self._root, self._layouts = operation, names, root, layouts
        self._root_first = sorted(range(len(layouts)), key=lambda member: member != root)
        self._devices = [_first_device(layout) for layout in layouts]
        self._merged: dict[tuple[Any, ...], tuple[Spec | None, tuple[Home, ...]]] = {}
        self.entries: list[Entry] = []
        #: By member and leaf: what the member gets where it has None and others have a container.
        self.branches: dict[tuple[int, int], Branch] = {}
        self._match("", [layout.root for layout in layouts])

    def _match(self, path: str, nodes: list[Any]) -> Branch | int:
        if Container not in map(type, nodes):
            specs = tuple(map(_spec_of, self._layouts, nodes))
            if (merged := self._merged.get(specs)) is None:
                merged = self._merged[specs] = self._merge(path, nodes, specs)
            self.entries.append(Entry(path, nodes, *merged))
            return len(self.entries) - 1
        first = next(member for member in self._root_first if type(nodes[member]) is Container)
        model = nodes[first]
        for member, node in enumerate(nodes):
            self._check_container(path, nodes, model, member, node)
        children = [
            self._match(
                path + label,
                [node.children[label] if type(node) is Container else ABSENT for node in nodes],
            )
            for label in model.children
        ]
        branch = Branch(first, model.number, children)
        for member, node in enumerate(nodes):
            if type(node) is int and node != ABSENT:
                self.branches[member, node] = branch
        return branch

    def _check_container(
        self, path: str, nodes: list[Any], model: Container, member: int, node: Node
    ) -> None:
        if not isinstance(node, Container):
            if _spec_of(self._layouts[member], node) or not self._may_lack(member):
                raise self._mismatch(path, nodes)
        elif node.category != model.category:
            raise self._mismatch(path, nodes)
        elif node.children.keys() != model.children.keys():
            odd = node.children.keys() ^ model.children.keys()
            label = next(label for label in (*model.children, *node.children) if label in odd)
            found = [one.children.get(label) if type(one) is Container else ABSENT for one in nodes]
            raise self._mismatch(path + label, found)

    def _may_lack(self, member: int) -> bool:
        """Whether it may have None where another has something."""
        if self._operation.method == "broadcast":
            return member != self._root
        return self._operation.op is not None

    def _merge(
        self, path: str, nodes: list[Any], specs: Sequence[Spec | None]
    ) -> tuple[Spec | None, tuple[Home, ...]]:
        brought = [spec for member in self._root_first if (spec := specs[member])]
        if not brought:
            return None, ()
        model = brought[0]
        is_lacking = any(not (spec or self._may_lack(member)) for member, spec in enumerate(specs))
        if is_lacking or len({(spec.dtype, spec.shape) for spec in brought}) > 1:
            raise self._mismatch(path, nodes)
        is_uniform = len({(spec.form, spec.sparse_dim) for spec in brought}) == 1
        try:
            self._check_meaning(model, any(spec.is_sparse for spec in brought), is_uniform)
        except (TypeError, ValueError) as error:
            raise trees.at(path, error) from None
        homes = tuple(
            (spec.library, spec.device)
            if spec
            else (model.library, "cpu" if model.device == "cpu" else device)
            for spec, device in zip(specs, self._devices, strict=True)
        )
        return model if is_uniform else model._replace(form=DENSE), homes

    def _check_meaning(self, spec: Spec, has_sparse: bool, is_uniform: bool) -> None:
        kind, op = self._operation.method, self._operation.op
        if spec.form == NUMBER:
            if kind in SPLITTING:
                raise TypeError(f"{kind} splits each entry along axis 0, and a number has none")
            return
        if has_sparse and kind == "broadcast":
            if not is_uniform:
                raise TypeError(
                    "in a broadcast, all members' tensors must be sparse alike, or None"
                )
        elif has_sparse and (kind in SPLITTING or op not in (ReduceOp.SUM, ReduceOp.AVG)):
            raise TypeError(
                f"{self._operation.label} takes no sparse tensor; call its to_dense() first. Only "
                "broadcast does, and allreduce and reduce with SUM or AVG"
            )
        if op is not None:
            ndarrays.check_reducible(spec.dtype, op)
        result_shape(kind, len(self._layouts), spec.shape)

    def _mismatch(self, path: str, nodes: Sequence[Node | None]) -> ValueError:
        """A node of None stands for a key that is missing."""
        shown = list(map(_show, self._layouts, nodes))
        named = range(len(shown))
        members = named if len(named) <= _MOST_NAMED else map(shown.index, dict.fromkeys(shown))
        *others, last = (f"{self._names[member]} has {shown[member]}" for member in members)
        return ValueError(
            f"the members of {self._operation.label} must bring the same shapes and dtypes, but "
            f"{f'at {path} ' if path else ''}{', '.join(others)} and {last}"
        )


def _spec_of(layout: Layout, leaf: int) -> Spec | None:
    return None if leaf == ABSENT else layout.specs[leaf]


def _first_device(layout: Layout) -> str:
    """Where the member gets an entry that it lacks, if the others have it on their GPUs."""
    return next((s.device for s in layout.specs if s and s.device not in ("", "cpu")), "")


def _show(layout: Layout, node: Node | None) -> str:
    if node is None:
        return "no such entry"
    if isinstance(node, Container):
        return node.category
    if (spec := _spec_of(layout, node)) is None:
        return "None"
    if spec.form == NUMBER:
        return "a number"
    return f"{'sparse ' * spec.is_sparse}{spec.dtype}{list(spec.shape)}"
