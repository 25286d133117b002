"""Turns what Ray's own DAG API made into ours: nodes bound before a block, hints, settings."""

import contextvars
import dataclasses
import sys
from typing import Any

import ray

from ...channels import AutoTransportType, ChannelType, SharedMemoryType, TorchTensorType
from ..errors import CompileError
from ..nodes import ClassMethodNode, ClassNode, DAGNode, FunctionNode, MultiOutputNode, ReturnNode
from ..nodes.base import Adopters, bind_counter, upstream_first
from ..nodes.steps import PARENT_CLASS_NODE_KEY

_ADOPTED = "_tensorwire_adopted"
_ORDER = "_tensorwire_order"


def class_name_of(actor: Any) -> str:
    return str(actor._ray_actor_creation_function_descriptor.class_name).rpartition(".")[2]


def method_body(actor: Any, name: str) -> Any:
    """A handle does not say, so this is None unless this process could load the actor's class."""
    known = ray.actor._ActorClassMethodMetadata._cache
    metadata = known.get(actor._ray_actor_creation_function_descriptor)
    return None if metadata is None else metadata.methods.get(name)


def _actor_name(actor: Any) -> str:
    is_rays = _is_rays(actor, "ray.actor")
    return class_name_of(actor) if is_rays else type(actor).__name__


def count_bind(bound: Any) -> None:
    """Note when one of Ray's nodes was bound, in case it joins a graph of ours."""
    node = bound[0].class_method_call if isinstance(bound, tuple) else bound
    vars(node)[_ORDER] = next(bind_counter)


def _is_rays(value: Any, module: str) -> bool:
    return type(value).__module__.startswith(module)


def is_ray_node(value: Any) -> bool:
    return _is_rays(value, "ray.dag.") and "_stable_uuid" in getattr(value, "__dict__", ())


def adopt_node(value: Any) -> DAGNode | None:
    if not is_ray_node(value):
        return None
    for node in upstream_first([value], _unadopted_children):
        if _ADOPTED not in vars(node):
            # In an empty context: it was not bound in the block that is open now.
            vars(node)[_ADOPTED] = ours = contextvars.Context().run(_convert, node)
            ours._order = vars(node).get(_ORDER, ours._order)
            ours._type_hint = adopt_hint(vars(node).get("_type_hint"))
    return vars(value)[_ADOPTED]  # type: ignore[no-any-return]


def _unadopted_children(node: Any) -> list[Any]:
    if _ADOPTED in vars(node):
        return []
    others = node.get_other_args_to_resolve().values()
    return [*vars(node).get("_upstream_nodes", ()), *filter(is_ray_node, others)]


def _convert(node: Any) -> DAGNode:
    kind = type(node).__name__
    bound = node.get_args(), node.get_kwargs(), node.get_options()
    if kind == "FunctionNode":
        return FunctionNode(node._body, *bound)
    if kind == "ClassNode":
        return ClassNode(node._body, *bound)
    if kind == "MultiOutputNode":
        return MultiOutputNode(node.get_args())
    if kind != "ClassMethodNode":
        raise CompileError(
            f"Ray's {kind} cannot be part of a tensorwire graph; import InputNode from "
            "tensorwire.dag, and bind the graph inside its block"
        )
    if node.is_class_method_output:
        return ReturnNode(vars(node.class_method_call)[_ADOPTED], node.output_idx)
    other = node.get_other_args_to_resolve()
    parent = other[PARENT_CLASS_NODE_KEY]
    actor = adopt_node(parent)
    name = class_name_of(parent) if actor is None else actor._label
    ours = ClassMethodNode(node.get_method_name(), *bound, other, name)
    if isinstance(actor, ClassNode):
        actor._last_call = ours
    else:
        ours._note_body(method_body(parent, node.get_method_name()))
    return ours


def adopt_hint(hint: Any) -> ChannelType | None:
    kind = type(hint).__name__ if _is_rays(hint, "ray.experimental.channel.") else None
    if kind == "SharedMemoryType":
        slots = getattr(hint, "_num_shm_buffers", 1)  # Ray stores 1 for "not given"
        return SharedMemoryType(
            buffer_size_bytes=hint.buffer_size_bytes, num_shm_buffers=slots if slots > 1 else None
        )
    if kind == "AutoTransportType":
        return AutoTransportType(hint.device, hint._static_shape, hint._direct_return)
    if kind == "TorchTensorType":
        transport = hint.get_custom_communicator() or hint.transport
        return TorchTensorType(transport, hint.device, hint.static_shape, hint.direct_return)
    return None


def assigned_on_rays_context() -> dict[str, Any]:
    """A program that changed only its InputNode import still sets these on Ray's class."""
    context = getattr(sys.modules.get("ray.dag.context"), "_default_context", None)
    if context is None or not dataclasses.is_dataclass(context):
        return {}
    values = {field: getattr(context, field.name) for field in dataclasses.fields(context)}
    return {field.name: value for field, value in values.items() if value != field.default}


def register() -> None:
    Adopters.node = staticmethod(adopt_node)
    Adopters.hint = staticmethod(adopt_hint)
    Adopters.actor_name = staticmethod(_actor_name)
