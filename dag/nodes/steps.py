"""The nodes that run something: methods, functions, and the actors that a graph creates."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from .base import DAGNode, as_node, fill
from .inputs import current_input

PARENT_CLASS_NODE_KEY = "parent_class_node"
PREV_CLASS_METHOD_CALL_KEY = "prev_class_method_call"
BIND_INDEX_KEY = "bind_index"
IS_CLASS_METHOD_OUTPUT_KEY = "is_class_method_output"

_Step = TypeVar("_Step", bound="StepNode")


class StepNode(DAGNode):
    """A call that runs once in each execution, or one of the values that such a call returns."""

    _is_step = True

    def _join_block(self) -> None:
        # With no node among its arguments, only its block tells that a step was left out.
        block = current_input()
        if block is not None and all(isinstance(node, ClassNode) for node in self._operands()):
            self._depend_on(block)

    @property
    def _call(self) -> "StepNode":
        return self

    @property
    def num_returns(self) -> Any:
        returns = self._options.get("num_returns")
        return 1 if returns is None else returns

    def after(self: _Step, *others: Any) -> _Step:
        """Start only once `others` have finished, and not at all if one fails. No data moves.

        Changes the node and returns it. `others` become part of any graph that has this step.
        """
        call = self._call
        for other in calls_of(others, "after()"):
            call._after += (other,)
            call._depend_on(other)
        return self

    def _returns(self) -> "StepNode | tuple[ReturnNode, ...]":
        """What `bind` gives."""
        if isinstance(self.num_returns, int) and self.num_returns > 1:
            return tuple(ReturnNode(self, index) for index in range(self.num_returns))
        return self


def calls_of(steps: Iterable[Any], where: str) -> list[StepNode]:
    """Takes what `bind` gives, which is a tuple for several returns."""
    calls: dict[StepNode, None] = {}
    for step in steps:
        for item in step if isinstance(step, (list, tuple)) else (step,):
            node = as_node(item)
            if not isinstance(node, StepNode):
                raise TypeError(f"{where} takes bound methods or functions, not {item!r}")
            calls[node._call] = None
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

    _is_step = False

    def __init__(self, call: StepNode, index: int) -> None:
        self._method_name = f"return_idx_{index}"
        other = {IS_CLASS_METHOD_OUTPUT_KEY: True}
        DAGNode.__init__(self, f"{call._label}[{index}]", (call, index), {}, {}, other)

    @property
    def _call(self) -> StepNode:
        return self._args[0]  # type: ignore[no-any-return]

    def _origins(self) -> list[DAGNode]:
        return [self, *self._operands()]


class FunctionNode(StepNode):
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
        super().__init__(label, func_args, func_kwargs, func_options, other_args_to_resolve)
        self._join_block()

    def __iter__(self) -> Iterator[ReturnNode]:
        """With several returns, Ray gives one node, so unpacking it gives a node for each."""
        returns = self._returns()
        if not isinstance(returns, tuple):
            raise TypeError(f"{self._label} returns one value; declare num_returns to unpack it")
        return iter(returns)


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

    def _origins(self) -> list[DAGNode]:
        return []  # several graphs may each make an actor from it

    @property
    def compile(self) -> Any:
        return UnboundMethod(self, "compile", {})  # a model's method, more likely than not

    def __getattr__(self, name: str) -> "UnboundMethod":
        if name.startswith("__") or "_body" not in vars(self):
            raise AttributeError(name)
        if not hasattr(self._body, name):
            hint = "; it is bound already" if name in ("bind", "remote") else ""
            raise AttributeError(f"{self._label} has no method {name!r}{hint}")
        return UnboundMethod(self, name, {})


class UnboundMethod:
    def __init__(self, actor: ClassNode, name: str, options: Mapping[str, Any]) -> None:
        self._actor = actor
        self._name = name
        self._options = options

    def options(self, **options: Any) -> "UnboundMethod":
        return UnboundMethod(self._actor, self._name, {**self._options, **options})

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        actor = self._actor
        options = dict(self._options)
        declared = getattr(getattr(actor._body, self._name), "__ray_num_returns__", None)
        if declared is not None:
            options.setdefault("num_returns", declared)
        other = {PARENT_CLASS_NODE_KEY: actor, PREV_CLASS_METHOD_CALL_KEY: actor._last_call}
        node = ClassMethodNode(self._name, args, kwargs, options, other, actor._label)
        actor._last_call = node
        return node._returns()
