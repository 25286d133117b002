"""What every node can do."""

import itertools
import uuid
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from ...channels import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType
from .patterns import Constant, Pattern, assemble, capture, leaves
from .regions import Region, current_region, users_line

if TYPE_CHECKING:
    from ..graph import CompiledDAG  # public return type

_Node = TypeVar("_Node", bound="DAGNode")

STREAM_OPERATIONS = ("each", "collect", "last", "iterator")
#: Or the labels of a chain such as `x.each().collect().each()` would grow without end.
_MAX_LABEL = 100
#: Counts binds. It fixes the order of an actor's steps, whichever handle they were bound on.
bind_counter = itertools.count()
_pickling_constants: ContextVar[bool] = ContextVar("pickling_constants", default=False)


class Adopters:
    """Turn another library's nodes and hints into ours, and return None for anything else."""

    node: Callable[[Any], "DAGNode | None"] = staticmethod(lambda _: None)
    hint: Callable[[Any], ChannelType | None] = staticmethod(lambda _: None)
    actor_name: Callable[[Any], str] = staticmethod(lambda actor: type(actor).__name__)
    is_actor: Callable[[Any], bool] = staticmethod(lambda _: False)
    #: Takes an actor and a method's name. None if it has no such method. None in it is unknown.
    method_traits: Callable[[Any, str], tuple[Any, ...] | None]
    #: Takes those two, and the arguments, keyword arguments and options.
    bind_method: Callable[..., Any]


class Consumers:
    """What a node's methods call to compile, run and draw it. Those are all built on nodes, so
    `tensorwire.dag` fills them in."""

    compile: Callable[..., "CompiledDAG"]
    compile_async: Callable[..., Awaitable["CompiledDAG"]]
    evaluate: Callable[["DAGNode", dict["DAGNode", Any], Any], None]
    draw: Callable[["DAGNode", Collection[str] | None, Collection[str] | None], dict[str, str]]


class Dependent(NamedTuple):
    """Weak, so that nodes form no cycle to keep actors alive; the label outlasts the node."""

    node: "weakref.ref[DAGNode]"
    step_label: str | None


def as_node(value: Any) -> "DAGNode | None":
    return value if isinstance(value, DAGNode) else Adopters.node(value)


def is_collection(value: Any) -> bool:
    """Whether it may be a list of nodes."""
    is_single = isinstance(value, (str, bytes, Mapping)) or as_node(value) is not None
    return not is_single and isinstance(value, Iterable)


@contextmanager
def refusing_nodes() -> Iterator[None]:
    """A node that is met while pickling a constant was hidden where `bind` does not look."""
    token = _pickling_constants.set(True)
    try:
        yield
    finally:
        _pickling_constants.reset(token)


def check_not_hidden(label: str) -> None:
    if _pickling_constants.get():
        raise TypeError(
            f"it hides the node {label} inside an object, a set or a container that holds "
            "itself; pass nodes as arguments, or in lists, tuples and dicts"
        )


class DAGNode:
    """Own attributes start with an underscore, because `inp.name` selects a keyword."""

    _is_step = False
    #: Whether it is a mistake to bind it and leave it out of the graph.
    _must_be_used = False
    #: The innermost loop or branch that it is a part of.
    _region: Region | None = None

    def __init__(
        self,
        label: str,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        other_args_to_resolve: Mapping[str, Any] | None = None,
    ) -> None:
        self._label = label
        self._line = users_line()
        self._options = dict(options or {})
        self._type_hint: ChannelType | None = None
        self._stable_uuid: str | None = None
        self._last_results: dict[str, Any] = {}
        self._after: dict[DAGNode, None] = {}
        self._take_arguments(args, kwargs or {}, other_args_to_resolve or {})
        self._order = next(bind_counter)

    def _take_arguments(
        self, args: Iterable[Any], kwargs: Mapping[str, Any], other: Mapping[str, Any]
    ) -> None:
        self._args = tuple(capture(arg, as_node) for arg in args)
        self._kwargs = {name: capture(arg, as_node) for name, arg in kwargs.items()}
        self._other = {name: capture(arg, as_node) for name, arg in other.items()}
        self._dependents: list[Dependent] = []
        for node in self._operands():
            self._depend_on(node)

    def _depend_on(self, node: "DAGNode") -> None:
        dependent = Dependent(weakref.ref(self), self._label if self._must_be_used else None)
        for origin in node._origins():
            origin._dependents.append(dependent)

    def _origins(self) -> list["DAGNode"]:
        """The nodes that a user of this one depends on: itself, and what it is a part of."""
        return [self]

    def _operands(self) -> list["DAGNode"]:
        return _nodes_in([*self._args, *self._kwargs.values()])

    def _children(self) -> list["DAGNode"]:
        return [*self._operands(), *_nodes_in(self._other.values()), *self._after]

    def each(self) -> "StreamNode":
        """The items of this iterable value, as a stream."""
        return StreamNode("each", self)

    def collect(self) -> "StreamNode":
        """The items of this stream, as one list."""
        return StreamNode("collect", self)

    def last(self) -> "StreamNode":
        """The last item of this stream. An empty stream fails the execution."""
        return StreamNode("last", self)

    def iterator(self) -> "StreamNode":
        """This stream as an async iterator, for an `async def` step that runs once."""
        return StreamNode("iterator", self)

    def with_tensor_transport(
        self: _Node,
        transport: Any = "auto",
        device: Any = "default",
        static_shape: bool = False,
        direct_return: bool = False,
        *,
        _static_shape: bool = False,
        _direct_return: bool = False,
    ) -> _Node:
        """Say how the tensors in this node's value travel. Changes the node and returns it."""
        options = (device, static_shape or _static_shape, direct_return or _direct_return)
        if isinstance(transport, str) and transport == "auto":
            return self.with_type_hint(AutoTransportType(*options))
        return self.with_type_hint(TorchTensorType(transport, *options))

    def with_type_hint(self: _Node, typ: ChannelType) -> _Node:
        """Set the type of this node's edge. Changes the node and returns it."""
        hint = typ if isinstance(typ, ChannelType) else Adopters.hint(typ)
        if hint is None:
            raise TypeError(f"a type hint must be a ChannelType such as TorchTensorType: {typ!r}")
        self._type_hint = hint
        return self

    @property
    def type_hint(self) -> ChannelType:
        return self._type_hint or SharedMemoryType()

    @type_hint.setter
    def type_hint(self, typ: ChannelType) -> None:
        self.with_type_hint(typ)

    def experimental_compile(self, *args: Any, **options: Any) -> "CompiledDAG":
        """Compile the graph that ends here into a `CompiledDAG`, which lists the options."""
        return Consumers.compile(self, *args, **options)

    def compile(self, *args: Any, **options: Any) -> "CompiledDAG":
        """The same as `experimental_compile`."""
        return self.experimental_compile(*args, **options)

    async def experimental_compile_async(self, *args: Any, **options: Any) -> "CompiledDAG":
        """As `compile`, without blocking the event loop. A cancelled task leaves no graph."""
        return await Consumers.compile_async(self, *args, **options)

    async def compile_async(self, *args: Any, **options: Any) -> "CompiledDAG":
        """The same as `experimental_compile_async`."""
        return await self.experimental_compile_async(*args, **options)

    def execute(self, /, *args: Any, _ray_cache_refs: bool = False, **kwargs: Any) -> Any:
        """Run the graph uncompiled, as plain Ray calls, and return their ObjectRefs."""
        results: dict[DAGNode, Any] = {}
        Consumers.evaluate(self, results, (args, kwargs))
        if _ray_cache_refs:
            self._last_results = {node.get_stable_uuid(): got for node, got in results.items()}
        return results[self]

    async def get_object_refs_from_last_execute(self) -> dict[str, Any]:
        """By stable uuid, after `execute(_ray_cache_refs=True)`."""
        return dict(self._last_results)

    def clear_cache(self) -> None:
        self._last_results = {}

    def get_args(self) -> tuple[Any, ...]:
        return self._resolve(lambda node: node)[0]

    def get_kwargs(self) -> dict[str, Any]:
        return self._resolve(lambda node: node)[1]

    def get_options(self) -> dict[str, Any]:
        return dict(self._options)

    def get_other_args_to_resolve(self) -> dict[str, Any]:
        return {name: fill(arg, lambda node: node) for name, arg in self._other.items()}

    def get_stable_uuid(self) -> str:
        if self._stable_uuid is None:
            self._stable_uuid = uuid.uuid4().hex
        return self._stable_uuid

    def _resolve(
        self, value_of: Callable[["DAGNode"], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(fill(arg, value_of) for arg in self._args)
        return args, {name: fill(arg, value_of) for name, arg in self._kwargs.items()}

    def apply_recursive(self, fn: Callable[[Any], Any]) -> Any:
        """Call `fn` once for each node, upstream first, on a copy whose arguments are `fn`'s
        results. Returns its result for this node. `fn.cache` has them all, by stable uuid."""
        cache: dict[str, Any] = {}
        with suppress(AttributeError):  # methods and builtins take no attributes
            fn.cache = cache  # type: ignore[attr-defined]
        for node in upstream_first([self], DAGNode._children):
            copy = node._copy_with(lambda child: cache[child.get_stable_uuid()])
            cache[node.get_stable_uuid()] = fn(copy)
        return cache[self.get_stable_uuid()]

    def _copy_with(self: _Node, value_of: Callable[["DAGNode"], Any]) -> _Node:
        self.get_stable_uuid()
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        other = {name: fill(arg, value_of) for name, arg in self._other.items()}
        copy._after = {n: None for n in map(value_of, self._after) if isinstance(n, DAGNode)}
        copy._take_arguments(*self._resolve(value_of), other)
        return copy

    def traverse_and_apply(self, fn: Callable[["DAGNode"], Any]) -> None:
        """Call `fn` on every node that is connected to this one, upstream or downstream."""
        found = {self: None}
        queue = [self]
        for node in queue:
            fn(node)
            living = [dependent.node() for dependent in node._dependents]
            for neighbour in (*node._children(), *living):
                if neighbour is not None and neighbour not in found:
                    found[neighbour] = None
                    queue.append(neighbour)

    def apply_functional(
        self,
        source_input_list: Any,
        predicate_fn: Callable[[Any], bool],
        apply_fn: Callable[[Any], Any],
    ) -> Any:
        """A copy of the input, with `apply_fn` applied to the nodes that the predicate accepts."""
        pattern = capture(source_input_list, as_node)
        nodes = _nodes_in([pattern])
        results = {node: apply_fn(node) if predicate_fn(node) else node for node in nodes}
        return fill(pattern, results.__getitem__)

    def __getstate__(self) -> dict[str, Any]:
        check_not_hidden(self._label)
        return {**vars(self), "_dependents": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __bool__(self) -> bool:
        raise TypeError(
            f"{self._label} has no value until the graph runs, so it is neither true nor false; "
            "use cond() for a branch, Loop for a loop, or `is None` to test a variable"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._label})"

    def _repr_mimebundle_(
        self, include: Collection[str] | None = None, exclude: Collection[str] | None = None
    ) -> dict[str, str]:
        return Consumers.draw(self, include, exclude)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in ("bind", "remote"):
                raise AttributeError(
                    f"{self!r} is bound already and has no .{name}; pass it to another bind, "
                    "or call .experimental_compile() or .execute()"
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class DataflowNode(DAGNode):
    """A part of a stream, a loop or a branch that is none of the user's steps."""

    _must_be_used = True

    def __init__(
        self, label: str, args: Iterable[Any], kwargs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(label, args, kwargs)
        self._region = current_region()

    def _copy_with(self, value_of: Callable[[DAGNode], Any]) -> NoReturn:
        raise NotImplementedError(f"apply_recursive cannot copy {self._label} ({self._line})")


class StreamNode(DataflowNode):
    """What `each`, `collect`, `last` or `iterator` gives."""

    def __init__(self, operation: str, source: DAGNode) -> None:
        super().__init__(f"{source._label[-_MAX_LABEL:]}.{operation}()", (source,))
        self._operation = operation


def fill(pattern: Pattern, value_of: Callable[[DAGNode], Any]) -> Any:
    return assemble(pattern, lambda leaf: leaf.value if type(leaf) is Constant else value_of(leaf))


def _nodes_in(patterns: Iterable[Pattern]) -> list[DAGNode]:
    return list({leaf: None for leaf in leaves(patterns) if type(leaf) is not Constant})


def upstream_first(roots: Iterable[Any], children: Callable[[Any], list[Any]]) -> list[Any]:
    """The roots and all that they lead to, each after its children, without recursion."""
    ordered = []
    seen = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(children(node)))
    return ordered
