"""Makes Ray's compiled-graph names resolve to tensorwire."""

import inspect
from functools import partial
from typing import Any

from ... import channels
from .. import nodes
from ..graph import CompiledDAG
from ..nodes import steps
from ..observe.pictures import plot
from ..runtime.driver.refs import CompiledDAGRef
from ..settings import DAGContext
from .exports import hook_exports
from .hooks import Policy, ray_module

_TENSOR_TYPE = "ray.experimental.channel.torch_tensor_type"
_CPU_COMMUNICATOR = "ray.experimental.channel.cpu_communicator"
_KEYS = (
    "PARENT_CLASS_NODE_KEY",
    "PREV_CLASS_METHOD_CALL_KEY",
    "BIND_INDEX_KEY",
    "IS_CLASS_METHOD_OUTPUT_KEY",
)


def _named(*classes: Any) -> dict[str, Any]:
    return {kind.__name__: kind for kind in classes}


def build_compiled_dag_from_ray_dag(dag: Any, *args: Any, **options: Any) -> CompiledDAG:
    return CompiledDAG(dag, *args, **options)


#: Each of these is also a name in `ray.dag`.
_DAG_MODULES = {
    "dag_node": _named(nodes.DAGNode),
    "input_node": _named(nodes.InputNode, nodes.InputAttributeNode, nodes.DAGInputData),
    "output_node": _named(nodes.MultiOutputNode),
    "class_node": _named(nodes.ClassNode, nodes.ClassMethodNode),
    "collective_node": _named(nodes.CollectiveOutputNode),
    "function_node": _named(nodes.FunctionNode),
    "context": _named(DAGContext),
    "compiled_dag_node": _named(CompiledDAG),
    "vis_utils": _named(plot),
    "constants": {key: getattr(steps, key) for key in _KEYS},
}
_NAMES = {
    **{f"ray.dag.{module}": names for module, names in _DAG_MODULES.items()},
    "ray.dag": {name: ours for names in _DAG_MODULES.values() for name, ours in names.items()},
    "ray.dag.compiled_dag_node": {
        "CompiledDAG": CompiledDAG,
        "build_compiled_dag_from_ray_dag": build_compiled_dag_from_ray_dag,
    },
    "ray.experimental.compiled_dag_ref": {
        "CompiledDAGRef": CompiledDAGRef,
        "CompiledDAGFuture": CompiledDAGRef,
    },
    _TENSOR_TYPE: _named(channels.TorchTensorType),
    "ray.experimental.channel.auto_transport_type": _named(channels.AutoTransportType),
    "ray.experimental.channel.shared_memory_channel": _named(channels.SharedMemoryType),
    "ray.experimental.channel": _named(channels.Communicator),
    _CPU_COMMUNICATOR: {},
    "ray.experimental.channel.communicator": {
        "Communicator": channels.Communicator,
        "TorchTensorAllocator": channels.TorchTensorAllocator,
    },
    "ray.experimental.channel.accelerator_context": _named(
        channels.AcceleratorContext,
        channels.register_accelerator_context,
        channels.is_accelerator_context_registered,
    ),
    "ray.experimental.util.types": _named(channels.ReduceOp),
}


def _cpu_communicator(module: str, name: str) -> type:
    """Found on first use, since it imports NumPy, and every worker of the program installs."""
    if name != "CPUCommunicator":
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return channels.CPUCommunicator


def install() -> None:
    """From now on `ray.dag.InputNode` and the like are tensorwire's, and so is every `bind`
    of an actor, method or function: in this process, in the actors and tasks that it starts, and
    in the actors of its graphs.

    Call it before `from ray.dag import ...`, since a name already imported does not change.
    """
    if Policy.install is not None:
        return
    # Import them all first, while each still finds Ray's own classes in the others.
    modules = {name: ray_module(name) for name in _NAMES}
    serializer = inspect.getsource(ray_module("ray._private.serialization"))
    if "TorchTensorType" in serializer and hasattr(modules[_TENSOR_TYPE], "TorchTensorType"):
        # Direct Transport stands on Ray's class in older releases. Our nodes accept it as a hint.
        del modules[_TENSOR_TYPE]
    for name, module in modules.items():
        vars(module).update(_NAMES[name])
    for name in ("ray.experimental.channel", _CPU_COMMUNICATOR):
        vars(modules[name]).pop("CPUCommunicator", None)
        vars(modules[name])["__getattr__"] = partial(_cpu_communicator, name)
    hook_exports()
    Policy.install = install
