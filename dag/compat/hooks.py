"""Hooks Ray's `bind` and `shutdown`.

A bind is ours only inside our InputNode block, Loop or cond, with one of our nodes among its
arguments, or after `install()`. Any other goes on to Ray, so its own graphs and Serve work beside
ours.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from importlib import import_module
from types import ModuleType
from typing import Any

import ray

from tensorwire.cli.import_hook import after_import

from ...channels import Communicator
from ...channels.platform.ray_versions import check_ray
from ..nodes import ClassMethodNode, ClassNode, DAGNode, FunctionNode, MultiOutputNode, collectives
from ..nodes.base import Adopters, bind_counter, check_not_hidden
from ..nodes.batching import batching_of
from ..nodes.inputs import current_input
from ..nodes.patterns import Constant, capture
from ..nodes.regions import current_region
from ..nodes.signatures import check_arguments, check_method_options
from ..nodes.steps import BIND_INDEX_KEY, PARENT_CLASS_NODE_KEY, UnboundMethod
from ..runtime.driver.stopping import stop_all
from . import adopt

#: The modules of `ray.dag` in which Ray still has a node class of its own.
_rays_modules: set[str] = set()
_is_in_bind = ContextVar("is_in_bind", default=False)


class Policy:
    #: `install`, once it has been called. Every bind is then ours, and actors call it too.
    install: Callable[[], None] | None = None


def _is_ours(args: Any, kwargs: Any) -> bool:
    return (
        Policy.install is not None
        or current_input() is not None
        or current_region() is not None
        or _is_in_bind.get()
        or _has_ours([args, kwargs])
    )


def _has_ours(arguments: Any) -> bool:
    pattern = capture(arguments, lambda value: value if isinstance(value, DAGNode) else None)
    return type(pattern) is not Constant


def bind(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`bind(actor.method, ...)` is `actor.method.bind(...)`, and is ours wherever it is called."""
    if not callable(getattr(method, "bind", None)):
        raise TypeError(f"bind() takes an actor's method or a remote function, not {method!r}")
    context = copy_context()
    context.run(_is_in_bind.set, True)
    return context.run(method.bind, *args, **kwargs)


def _bind_method(method: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Any:
    actor, name = method._actor, method._method_name
    class_name = adopt.class_name_of(actor)
    check_method_options(f"{class_name}.{name}", options)
    check_arguments(f"{class_name}.{name}", method._signature, args, kwargs)
    chosen = {"name": "", "num_returns": method._num_returns, "concurrency_group": None}
    chosen |= {option: value for option, value in options.items() if value is not None}
    other = {PARENT_CLASS_NODE_KEY: actor, BIND_INDEX_KEY: next(bind_counter)}
    node = ClassMethodNode(name, args, kwargs, chosen, other, class_name)
    node._note_body(adopt.method_body(actor, name))
    return node._returns()


def _bind_by_name(actor: Any, name: str, args: Any, kwargs: Any, options: Any) -> Any:
    return _bind_method(getattr(actor, name), args, kwargs, options)


def _method_traits(actor: Any, name: str) -> tuple[Any, ...] | None:
    if not isinstance(method := getattr(actor, name, None), ray.actor.ActorMethod):
        return None
    if (body := adopt.method_body(actor, name)) is None:
        return method._num_returns, None
    batching = batching_of(body)
    return method._num_returns, batching is not None and (batching.max_size, batching.max_wait)


def _hook_actor_methods() -> None:
    Adopters.is_actor = lambda value: isinstance(value, ray.actor.ActorHandle)
    Adopters.bind_method, Adopters.method_traits = _bind_by_name, _method_traits
    original = getattr(ray.actor.ActorMethod, "_bind", None)

    def _bind(method: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if original is None or "class_node" not in _rays_modules or _is_ours(args, kwargs):
            return _bind_method(method, args or (), kwargs or {}, options)
        bound = original(method, args, kwargs, **options)
        adopt.count_bind(bound)
        return bound

    ray.actor.ActorMethod._bind = _bind
    if not hasattr(ray.actor.ActorMethod, "bind"):
        ray.actor.ActorMethod.bind = lambda method, /, *args, **kwargs: _bind(method, args, kwargs)


def ray_module(name: str) -> ModuleType:
    """Ray's module, or an empty one in its place if Ray has deleted it."""
    try:
        return import_module(name)
    except ImportError:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = []
        setattr(ray_module(parent), child, module)
        return module


def _hook_constructor(module_name: str, ours: Callable[..., DAGNode]) -> None:
    """Every form of `function.bind` and `Class.bind` ends in one of these constructors."""
    module = ray_module(f"ray.dag.{module_name}")
    rays: Any = getattr(module, ours.__name__, None)
    if not hasattr(rays, "get_stable_uuid"):
        setattr(module, ours.__name__, ours)
        return
    _rays_modules.add(module_name)

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_bind = len(args) == 4 and not kwargs  # Ray's own copies pass more
        if not (cls is rays and is_bind and _is_ours(args[1], args[2])):
            return object.__new__(cls)
        return ours(*args)

    rays.__new__ = staticmethod(__new__)


def _hook_outputs() -> None:
    """For a program that changed the import of InputNode, and not that of MultiOutputNode."""
    rays: Any = getattr(ray_module("ray.dag.output_node"), "MultiOutputNode", None)
    if not hasattr(rays, "get_stable_uuid"):
        return

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is rays and _has_ours([args, kwargs]):
            return MultiOutputNode(*args, **kwargs)
        return object.__new__(cls)

    rays.__new__ = staticmethod(__new__)


def _hook_pickling() -> None:
    """One of Ray's nodes can hide in a constant as one of ours can."""
    rays: Any = getattr(ray_module("ray.dag.dag_node"), "DAGNode", None)
    if "__getstate__" not in getattr(rays, "__dict__", ()):
        return
    original = rays.__getstate__

    def __getstate__(node: Any) -> Any:
        check_not_hidden(vars(node).get("_method_name", type(node).__name__))
        return original(node)

    rays.__getstate__ = __getstate__


def _add_after() -> None:
    """A step with no input is Ray's node when it is bound before the block."""

    def after(node: Any, *others: Any) -> Any:
        ours: Any = adopt.adopt_node(node)
        return ours.after(*others)

    for module, name in (("class_node", "ClassMethodNode"), ("function_node", "FunctionNode")):
        if module in _rays_modules:
            getattr(ray_module(f"ray.dag.{module}"), name).after = after


def _hook_class_node_methods() -> None:
    unbound = getattr(ray_module("ray.dag.class_node"), "_UnboundClassMethodNode", None)
    if unbound is None or "class_node" not in _rays_modules:
        return
    original = unbound.bind

    def _bind(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(args, kwargs):
            bound = original(method, *args, **kwargs)
            adopt.count_bind(bound)
            return bound
        actor = adopt.adopt_node(method._actor)
        assert isinstance(actor, ClassNode)
        adopt.adopt_node(method._actor._last_call)
        return UnboundMethod(actor, method._method_name, method._options).bind(*args, **kwargs)

    unbound.bind = _bind


def _hook_collectives(module: ModuleType) -> None:
    for name in ("allreduce", "allgather", "reducescatter"):
        ours, rays = getattr(collectives, name), getattr(module, name, None)
        if rays is None:
            setattr(module, name, ours)
        else:
            rays.bind = functools.partial(_bind_collective, ours.bind, rays.bind)


def _pass_for_rays_communicator() -> None:
    """So that Ray's hints, on nodes bound before the block, take one of ours."""
    base = getattr(ray_module("ray.experimental.channel.communicator"), "Communicator", None)
    if base is not None:
        base.register(Communicator)


def _bind_collective(ours: Any, rays: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (ours if _is_ours(args, kwargs) else rays)(*args, **kwargs)


def _hook_shutdown() -> None:
    module = ray_module("ray.dag.compiled_dag_node")
    original = getattr(module, "_shutdown_all_compiled_dags", lambda: None)

    @functools.wraps(original)
    def shut_down_all() -> None:
        stop_all("ray.shutdown() was called")
        original()

    module._shutdown_all_compiled_dags = shut_down_all  # type: ignore[attr-defined]


def _import_rays_engine() -> None:
    """Ray parses its variables on import, and fails on such as "0.5" without naming them. We
    read them at compile time, so those that it would fail on are hidden from it meanwhile."""
    unparsable = {
        name: text
        for name, text in os.environ.items()
        if name.startswith("RAY_CGRAPH_") and not re.fullmatch(r"\s*[-+]?\d+\s*", text)
        if not name.endswith("_s") or not re.fullmatch(r"[\d.]+", text)
    }
    try:
        for name in unparsable:
            del os.environ[name]
        ray_module("ray.dag")
    finally:
        os.environ.update(unparsable)


def hook_ray() -> None:
    _import_rays_engine()
    check_ray()
    adopt.register()
    _hook_constructor("function_node", FunctionNode)
    _hook_constructor("class_node", ClassNode)
    _add_after()
    _hook_outputs()
    _hook_pickling()
    _hook_class_node_methods()
    _hook_actor_methods()
    after_import(["ray.experimental.collective"], _hook_collectives)
    _pass_for_rays_communicator()
    _hook_shutdown()
