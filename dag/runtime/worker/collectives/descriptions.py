"""What a member tells the others of its tree.

The *layout* has the containers, and each leaf's dtype, shape and place. It seldom changes, so its
bytes, and all that follows from them, are cached. The *values* change all the time: they are the
tree's numbers, and how many elements each sparse tensor has.
"""

import io
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from .....channels.communicators import ndarrays
from .....channels.communicators.ndarrays import NUMPY, TORCH
from .....channels.imported import imported
from .....channels.platform import current_host
from . import packing, scalars, sparse, trees
from .headers import Shape

NUMBER, DENSE = "number", "dense"
#: How many layouts each collective remembers.
CACHED_LAYOUTS = 64

_COMMON_DTYPES = ("float16", "float32", "float64", "bool", "uint8", "int8", "int32", "int64")
_NUMPY_DTYPES = frozenset(map(np.dtype, _COMMON_DTYPES))


class Spec(NamedTuple):
    """Of a leaf that is not None."""

    #: NUMBER, DENSE, or the layout of a sparse tensor, such as "sparse_coo".
    form: str
    dtype: str = ""
    shape: Shape = ()
    itemsize: int = 0
    library: str = ""
    device: str = ""
    sparse_dim: int = 0

    @property
    def is_sparse(self) -> bool:
        return self.form not in (NUMBER, DENSE)


class Container(NamedTuple):
    category: str
    #: Where `Layout.containers` has its class and keys.
    number: int
    children: dict[str, "Node"]


#: A leaf is its index among the tree's leaves.
Node: TypeAlias = Container | int


class Layout(NamedTuple):
    root: Node
    specs: list[Spec | None]
    pickled_containers: bytes

    def containers(self) -> list[tuple[type, Any]]:
        """For a member that has None where this one has a container."""
        if not self.pickled_containers:
            raise TypeError(
                "this member has None in place of a container that cannot be pickled; "
                "give it the same container, with None for each entry"
            )
        return pickle.loads(zlib.decompress(self.pickled_containers))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Description:
    #: Its arrays have been checked, and are packed or coalesced.
    tree: trees.Flat
    layout: bytes
    #: A pickle of a dict by the leaves' indexes, or empty.
    values: bytes

    def snapshot(self) -> "Description":
        """With copies of the arrays."""
        tensor_types, leaves = _common_tensors(imported(TORCH))[0], self.tree.leaves
        small = {
            index: leaf
            for index, leaf in enumerate(leaves)
            if type(leaf) in tensor_types
            and leaf.is_cpu
            and not leaf.is_sparse
            and leaf.nbytes < packing.SMALL_BYTES
        }
        copied = dict(zip(small, packing.bytes_of(list(small.values())), strict=True))
        leaves = [copied[n] if n in copied else _copy(leaf) for n, leaf in enumerate(leaves)]
        return replace(self, tree=self.tree._replace(leaves=leaves))


class Describer:
    def __init__(self) -> None:
        self._encode = lru_cache(CACHED_LAYOUTS)(self._encode_layout)
        self._encode_structure = lru_cache(CACHED_LAYOUTS)(_encode_structure)

    def describe(self, tree: Any) -> Description:
        """Raises for a leaf that no collective takes."""
        if type(tree) is Description:
            return tree
        flat = trees.flatten(tree)
        found: list[Any] = []
        values: dict[int, Any] = {}
        try:
            _examine(flat.leaves, found, values)
        except (TypeError, ValueError, RuntimeError) as error:
            path = next(islice(trees.paths_of(flat.structure), len(found), None))
            raise trees.at(path, error) from None
        layout = self._encode(flat.structure, tuple(found))
        return Description(flat, layout, pickle.dumps(values) if values else b"")

    def snapshot(self, otherwise: Callable[[Any], Any], value: Any) -> Any:
        """Of a value that waits for a collective, and for nothing else. A tree's is a Description,
        which is many times quicker to make than a copy of any object is."""
        kind: Any = type(value)
        if trees.category_of(kind) is not None:
            with suppress(TypeError, ValueError):  # the collective will say what is wrong
                return self.describe(value).snapshot()
        return otherwise(value)

    def _encode_layout(self, structure: trees.Structure, found: tuple[Any, ...]) -> bytes:
        distinct: dict[Any, int] = {}
        indexes = [distinct.setdefault(one, len(distinct)) for one in found]
        specs = [_dense_spec(*one) if type(one) is tuple else one for one in distinct]
        return msgpack.packb((*self._encode_structure(structure), specs, indexes))  # type: ignore[no-any-return]


def _examine(leaves: list[Any], found: list[Any], values: dict[int, Any]) -> None:
    """Finds each leaf's Spec. For the common arrays it finds only what `_dense_spec` takes."""
    tensor_types, dtypes, strided = _common_tensors(imported(TORCH))
    for leaf in leaves:
        kind = type(leaf)
        if (
            kind in tensor_types
            and (dtype := leaf.dtype) in dtypes
            and leaf.layout is strided
            and not (leaf.is_nested or leaf.is_neg())
            and leaf.is_contiguous()
            and leaf.data_ptr() > leaf.storage_offset() * dtypes[dtype]  # not freed, not empty
        ):
            found.append((TORCH, leaf.device, dtype, leaf.shape))
        elif (
            kind is np.ndarray
            and (dtype := leaf.dtype) in _NUMPY_DTYPES
            and leaf.flags.c_contiguous
        ):
            found.append((NUMPY, "cpu", dtype, leaf.shape))
        elif leaf is None:
            found.append(None)
        else:
            found.append(_examine_other(leaves, len(found), values))


@lru_cache(maxsize=2)
def _common_tensors(torch: Any) -> tuple[tuple[type, ...], dict[Any, int], Any]:
    if torch is None:
        return (), {}, None
    common = [getattr(torch, name) for name in (*_COMMON_DTYPES, "bfloat16")]
    dtypes = {dtype: dtype.itemsize for dtype in common}
    return (torch.Tensor, torch.nn.Parameter), dtypes, torch.strided


def _examine_other(leaves: list[Any], index: int, values: dict[int, Any]) -> Spec:
    leaf = leaves[index]
    if scalars.is_number(leaf):
        values[index] = scalars.plain(leaf)
        return Spec(NUMBER)
    try:
        library = ndarrays.library_of(leaf)
    except TypeError:
        raise TypeError(
            "a collective takes tensors, arrays, numbers, None, and lists, tuples and dicts of "
            f"those, not a {type(leaf).__name__}"
        ) from None
    home = library, ndarrays.device_of(leaf)
    if library == TORCH and (form := sparse.form_of(leaf)):
        leaves[index] = leaf = sparse.coalesced(leaf)
        values[index] = len(leaf.values())
        spec = _dense_spec(*home, leaf.dtype, leaf.shape)
        return spec._replace(form=form, sparse_dim=leaf.sparse_dim())
    leaves[index] = leaf = ndarrays.packed(leaf)
    if library == TORCH and leaf.is_cpu and type(leaf) not in _common_tensors(imported(TORCH))[0]:
        leaves[index] = ndarrays.snapshot(leaf)  # a subclass's memory need not be its elements
    return _dense_spec(*home, leaf.dtype, leaf.shape)


def _dense_spec(library: str, device: Any, dtype: Any, shape: Shape) -> Spec:
    name = ndarrays.dtype_name(dtype)
    return Spec(DENSE, name, tuple(shape), dtype.itemsize, library, str(device))


def _copy(leaf: Any) -> Any:
    if leaf is None or type(leaf) is memoryview or scalars.is_number(leaf):
        return leaf
    return leaf.detach().clone() if ndarrays.library_of(leaf) == TORCH else leaf.copy()


def _encode_structure(structure: trees.Structure) -> tuple[bytes, bytes]:
    """Members compare only the first part, which is text, so that none can fail to read it."""
    containers = []

    def outline(node: trees.Structure) -> Any:
        if node is None:
            return None
        containers.append(node[:2])
        return trees.category_of(node[0]), trees.labels_of(node), list(map(outline, node[2]))

    text, file = zlib.compress(msgpack.packb(outline(structure))), io.BytesIO()
    try:
        current_host().pickler(file, protocol=5).dump(containers)
    except Exception:  # it matters only to a member that has None in their place
        return text, b""
    return text, zlib.compress(file.getvalue())


def parse(layout: bytes) -> Layout:
    outline, containers, distinct, indexes = msgpack.unpackb(layout, use_list=False)
    specs = [fields and Spec(*fields) for fields in distinct]
    return Layout(_parse_outline(outline), [specs[index] for index in indexes], containers)


@lru_cache(maxsize=CACHED_LAYOUTS)
def _parse_outline(text: bytes) -> Node:
    leaves, containers = count(), count()

    def node(outline: Any) -> Node:
        if outline is None:
            return next(leaves)
        category, labels, children = outline
        number = next(containers)
        return Container(category, number, dict(zip(labels, map(node, children), strict=True)))

    return node(msgpack.unpackb(zlib.decompress(text)))
