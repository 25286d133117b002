"""What `bind` builds. A node is immutable apart from its transport hint and `after`."""

from .base import DAGNode
from .batching import batched
from .branches import cond
from .collectives import CollectiveOutputNode
from .inputs import DAGInputData, InputAttributeNode, InputNode
from .lockstep import lockstep
from .loops import Loop
from .outputs import MultiOutputNode
from .replicas import Replicas
from .steps import ClassMethodNode, ClassNode, FunctionNode, ReturnNode, StepNode

__all__ = [
    "ClassMethodNode",
    "ClassNode",
    "CollectiveOutputNode",
    "DAGInputData",
    "DAGNode",
    "FunctionNode",
    "InputAttributeNode",
    "InputNode",
    "Loop",
    "MultiOutputNode",
    "Replicas",
    "ReturnNode",
    "StepNode",
    "batched",
    "cond",
    "lockstep",
]
