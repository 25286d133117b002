"""The nodes that run something: methods, functions, and the actors that a graph creates."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from .base import STREAM_OPERATIONS, DAGNode, DataflowNode, as_node, fill, is_collection
from .batching import Batching, batching_of
from .inputs import InputNode, current_input
from .outputs import MultiOutputNode
from .regions import current_region
from .signatures import (
    check_arguments,
    check_method_options,
    declared_returns,
    is_async,
    method_parameters,
    parameters_of,
)

PARENT_CLASS_NODE_KEY = "parent_class_node"
PREV_CLASS_METHOD_CALL_KEY = "prev_class_method_call"
BIND_INDEX_KEY = "bind_index"
IS_CLASS_METHOD_OUTPUT_KEY = "is_class_method_output"
#: In place of a method's name: the first argument is a function, to call on the actor's step
#: thread with the other arguments, after one that gives a method of the actor by name.
VISIT = "<visit>"

_Step = TypeVar("_Step", bound="StepNode")


@dataclass(frozen=True, eq=False)
class Lockstep:
    """One call of `lockstep`. Its steps refer to it, as to each other would form a cycle."""

    labels: tuple[str, ...]
    line: str


class StepNode(DAGNode):
    """A call that runs once in each execution, or one of the values that such a call returns."""

    _is_step = _must_be_used = True
    _declared_returns: Any = 1
    #: The block that it was bound in, if no argument leads there.
    _block: InputNode | None = None
    #: The block that it was bound in, whatever its arguments.
    _bound_in: InputNode | None = None
    #: Whether it calls an `async def`, if that is known.
    _is_async: bool | None = None
    _batching: Batching | None = None
    _lockstep: tuple[Lockstep, ...] = ()
    #: The Replicas that it was bound on. It then has no actor of its own.
    _replicas: Any = None

    def _operands(self) -> list[DAGNode]:
        key = None if self._replicas is None else self._replicas._key
        return super()._operands() if key is None else [*dict.fromkeys([*super()._operands(), key])]

    def _note_body(self, function: Callable[..., Any] | None) -> None:
        if function is not None:
            self._is_async, self._batching = is_async(function), batching_of(function)

    def _join_block(self) -> None:
        self._region = current_region()
        # With no node among its arguments, only its block tells that a step was left out.
        block = self._bound_in = current_input()
        if block is not None and all(isinstance(node, ClassNode) for node in self._operands()):
            self._block = block
            self._depend_on(block)

    @property
    def _call(self) -> "StepNode":
        return self

    @property
    def num_returns(self) -> Any:
        returns = self._call._options.get("num_returns")
        return self._call._declared_returns if returns is None else returns

    @property
    def _is_generator(self) -> bool:
        return not isinstance(self.num_returns, int)

    def after(self: _Step, *others: Any) -> _Step:
        """Start only once `others` have finished, and not at all if one fails. No data moves.

        Changes the node and returns it. `others` become part of any graph that has this step.
        """
        call = self._call
        for other in calls_of(others, "after()"):
            call._after[other] = None
            call._depend_on(other)
        return self

    def __getitem__(self, index: Any) -> NoReturn:
        """Unpacking falls back on this too."""
        raise TypeError(
            f"the result of {self._label} cannot be indexed or unpacked while binding; declare "
            "num_returns and unpack what bind gives, or pick the part in the step that uses it"
        )

    def _returns(self) -> "StepNode | tuple[ReturnNode, ...]":
        """What `bind` gives."""
        if isinstance(self.num_returns, int) and self.num_returns > 1:
            return tuple(ReturnNode(self, index) for index in range(self.num_returns))
        return self


class _Unpackable(StepNode):
    """For these, Ray gives one node whatever `num_returns` is. Unpacking gives one for each."""

    def __iter__(self) -> Iterator["ReturnNode"]:
        returns = self._returns()
        if not isinstance(returns, tuple):
            raise TypeError(f"{self._label} returns one value; declare num_returns to unpack it")
        return iter(returns)


def calls_of(steps: Any, where: str) -> list[DAGNode]:
    """Takes a step, or any collection of them. With several returns, `bind` gives a tuple."""
    calls: dict[DAGNode, None] = {}
    opened: dict[int, Any] = {}
    pending = [steps]
    for item in pending:
        node = as_node(item)
        if isinstance(node, StepNode):
            calls[node._call] = None
        elif isinstance(node, DataflowNode):
            calls[node] = None
        elif not isinstance(node, MultiOutputNode) and not is_collection(item):
            raise TypeError(f"{where} takes what binding a method or function gave, not {item!r}")
        elif id(item) not in opened:
            opened[id(item)] = item
            pending.extend(item if node is None else node._operands())
    return list(calls)


class ClassMethodNode(StepNode):
    """A method of an actor, or of a ClassNode."""

    def __init__(
        self,
        method_name: str,
        method_args: Iterable[Any],
        method_kwargs: Mapping[str, Any],
        method_options: Mapping[str, Any],
        other_args_to_resolve: Mapping[str, Any],
        class_name: str = "",
    ) -> None:
        self._method_name = method_name
        self._class_name = class_name or type(other_args_to_resolve[PARENT_CLASS_NODE_KEY]).__name__
        label = method_options.get("name") or f"{self._class_name}.{method_name}"
        actor = as_node(other_args_to_resolve[PARENT_CLASS_NODE_KEY])
        if isinstance(actor, ClassNode):
            method_args, name = tuple(method_args), f"{self._class_name}.{method_name}"
            check_method_options(name, method_options)
            parameters = method_parameters(actor._body, method_name)
            check_arguments(name, parameters, method_args, method_kwargs)
            self._declared_returns = declared_returns(getattr(actor._body, method_name))
            self._note_body(getattr(actor._body, method_name))
        super().__init__(label, method_args, method_kwargs, method_options, other_args_to_resolve)
        self._join_block()

    @property
    def _actor(self) -> Any:
        return fill(self._other[PARENT_CLASS_NODE_KEY], lambda node: node)

    def get_method_name(self) -> str:
        return self._method_name

    @property
    def is_class_method_call(self) -> bool:
        return not self.is_class_method_output

    @property
    def is_class_method_output(self) -> bool:
        return isinstance(self, ReturnNode)

    @property
    def class_method_call(self) -> StepNode | None:
        return self._call if self.is_class_method_output else None

    @property
    def output_idx(self) -> int | None:
        return self._args[1].value if self.is_class_method_output else None


class ReturnNode(ClassMethodNode):
    """One value of a call that has `num_returns` above 1."""

    _is_step = _must_be_used = False

    def __init__(self, call: StepNode, index: int) -> None:
        self._method_name = f"return_idx_{index}"
        other = {IS_CLASS_METHOD_OUTPUT_KEY: True}
        DAGNode.__init__(self, f"{call._label}[{index}]", (call, index), {}, {}, other)

    @property
    def _call(self) -> StepNode:
        return self._args[0]  # type: ignore[no-any-return]

    def _origins(self) -> list[DAGNode]:
        return [self, *self._operands()]


class FunctionNode(_Unpackable):
    """A remote function. Compiled, it runs on an actor of its own."""

    def __init__(
        self,
        func_body: Callable[..., Any],
        func_args: Iterable[Any],
        func_kwargs: Mapping[str, Any],
        func_options: Mapping[str, Any],
        other_args_to_resolve: Mapping[str, Any] | None = None,
    ) -> None:
        self._body = func_body
        label = func_options.get("name") or getattr(func_body, "__name__", repr(func_body))
        func_args = tuple(func_args)
        check_arguments(label, parameters_of(func_body), func_args, func_kwargs)
        self._declared_returns = declared_returns(func_body)
        self._note_body(func_body)
        super().__init__(label, func_args, func_kwargs, func_options, other_args_to_resolve)
        self._join_block()


class ClassNodeMethodNode(ClassMethodNode, _Unpackable):
    """A method of a ClassNode."""


class ClassNode(DAGNode):
    """An actor that the graph creates. Its attributes are its methods, to bind."""

    def __init__(
        self,
        cls: type,
        cls_args: Iterable[Any],
        cls_kwargs: Mapping[str, Any],
        cls_options: Mapping[str, Any],
        other_args_to_resolve: Mapping[str, Any] | None = None,
    ) -> None:
        self._body = cls
        self._last_call: ClassMethodNode | None = None
        super().__init__(cls.__name__, cls_args, cls_kwargs, cls_options, other_args_to_resolve)

    def __bool__(self) -> bool:
        return True  # it stands for an actor, not for a value

    def _origins(self) -> list[DAGNode]:
        return []  # several graphs may each make an actor from it

    def __getattribute__(self, name: str) -> Any:
        # The class's own `execute` or `clear_cache` must not be hidden by the node's.
        if not name.startswith("_") and self._has_method(name):
            return UnboundMethod(self, name, {})
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> "UnboundMethod":
        if "_body" not in vars(self):
            raise AttributeError(name)
        if name == "__deepcopy__" or not self._has_method(name):  # `copy` asks the instance
            hint = "; it is bound already" if name in ("bind", "remote") else ""
            raise AttributeError(f"{self._body.__name__} has no method {name!r}{hint}")
        return UnboundMethod(self, name, {})

    def _has_method(self, name: str) -> bool:
        is_defined = any(name in vars(base) for base in self._body.__mro__)
        return is_defined and callable(getattr(self._body, name, None))


class UnboundMethod:
    def __init__(self, actor: ClassNode, name: str, options: Mapping[str, Any]) -> None:
        self._actor = actor
        self._name = name
        self._options = options

    def options(self, **options: Any) -> "UnboundMethod":
        return UnboundMethod(self._actor, self._name, {**self._options, **options})

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassNodeMethodNode:
        actor = self._actor
        other = {PARENT_CLASS_NODE_KEY: actor, PREV_CLASS_METHOD_CALL_KEY: actor._last_call}
        node = ClassNodeMethodNode(self._name, args, kwargs, self._options, other, actor._label)
        actor._last_call = node
        return node

    def remote(self, /, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError(
            f"{self._actor._label} was made with .bind(), so its actor does not exist yet; "
            f"write .{self._name}.bind(...), or make the actor with .remote()"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calling means the node's method of this name, where it has one."""
        own = getattr(DAGNode, self._name, None)
        if self._name.startswith("_") or self._name in STREAM_OPERATIONS or not callable(own):
            raise TypeError(
                f"{self._actor._label}.{self._name} runs in the graph; "
                f"write .{self._name}.bind(...) to make it a step"
            )
        return own(self._actor, *args, **kwargs)
