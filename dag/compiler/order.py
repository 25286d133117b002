"""Finds the steps of a graph, refuses what cannot run, and puts them in one global order."""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence

from ..errors import CompileError, SeveralInputsError
from ..nodes import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    InputAttributeNode,
    InputNode,
    StepNode,
)
from ..nodes.base import DataflowNode, upstream_first
from ..nodes.collectives import CollectiveNode
from ..nodes.loops import LoopNode
from ..nodes.signatures import check_arguments, method_parameters
from ..nodes.steps import PREV_CLASS_METHOD_CALL_KEY

_NAMED_STEPS = 5


def actors_of(step: StepNode) -> list[Hashable]:
    """Actor handles, or the nodes from which the graph creates them."""
    if isinstance(step, CollectiveNode):
        return step._actors
    if step._replicas is not None:
        return [step._replicas]
    return [step._actor if isinstance(step, ClassMethodNode) else step]


def data_needs(node: DAGNode) -> list[DAGNode]:
    """Its arguments, and what starts its loop or branch. These never form a cycle."""
    if isinstance(node, ClassNode):
        return []  # its arguments are evaluated once, when the actor is made
    if isinstance(node, InputAttributeNode):
        return [node._input]
    return node._operands() if node._region is None else [node._region.entry, *node._operands()]


def _needs(node: DAGNode) -> list[DAGNode]:
    needs = [*data_needs(node), *node._after]
    if isinstance(node, LoopNode) and node._repeat is not None:
        needs += [*node._state, node._repeat]
    return needs


def steps_needed(step: StepNode) -> list[StepNode]:
    origins = (origin for node in _needs(step) for origin in node._origins())
    return [origin for origin in origins if origin._is_step and isinstance(origin, StepNode)]


def find_nodes(roots: Sequence[DAGNode], allow_left_out: bool) -> list[DAGNode]:
    nodes = upstream_first(roots, _needs)
    _check_one_input(nodes)
    steps = [node for node in nodes if node._is_step and isinstance(node, StepNode)]
    made = [actor for step in steps for actor in actors_of(step)]
    setup = _find_setup([node for node in (*nodes, *made) if isinstance(node, ClassNode)])
    if not allow_left_out:
        _check_none_left_out(nodes, setup)
    return nodes


def _check_one_input(nodes: list[DAGNode]) -> None:
    inputs = [node for node in nodes if isinstance(node, InputNode)]
    if len(inputs) > 1:
        users = [
            next((d.step_label for d in node._dependents if d.step_label), "an output")
            for node in inputs[:2]
        ]
        raise SeveralInputsError(
            f"{users[0]} and {users[1]} use different InputNodes, and a graph has one; "
            "bind all steps in one `with InputNode()` block, and use inp[0], inp[1] for more inputs"
        )


def _check_none_left_out(nodes: list[DAGNode], setup: list[DAGNode]) -> None:
    included = {*nodes, *setup}
    blocks: list[DAGNode] = []
    if not any(isinstance(node, InputNode) for node in nodes):
        found = (node._block for node in nodes if isinstance(node, StepNode))
        blocks = [block for block in found if block is not None]
    left_out: dict[int, str] = {}
    for node in dict.fromkeys([*nodes, *blocks]):
        for dependent in node._dependents:
            if dependent.step_label and dependent.node() not in included:
                left_out[id(dependent.node)] = dependent.step_label
        previous = node._other.get(PREV_CLASS_METHOD_CALL_KEY)
        if not isinstance(previous, StepNode) or previous in included:
            continue
        # One that takes other nodes belongs to their graph.
        if all(isinstance(need, ClassNode) for need in _needs(previous)):
            left_out[id(previous)] = previous._label
    if left_out:
        labels = list(dict.fromkeys(left_out.values()))
        named = ", ".join(labels[:_NAMED_STEPS]) + (", ..." if labels[_NAMED_STEPS:] else "")
        raise CompileError(
            f"no output depends on {named}. Compile with also=[step] to run such a step for its "
            "side effect, or with also=[] to leave it out"
        )


def _find_setup(classes: list[ClassNode]) -> list[DAGNode]:
    """What runs once, as plain Ray calls, to make the graph's own actors."""
    setup: list[DAGNode] = upstream_first(classes, DAGNode._children)
    #: For each node that depends on the input, the step by which it does.
    takes_input: dict[DAGNode, DAGNode | None] = {}
    for node in setup:
        tainted = [child for child in node._children() if child in takes_input]
        if tainted or isinstance(node, InputNode):
            through = [*map(takes_input.get, tainted), node if node._is_step else None]
            takes_input[node] = next((step for step in through if step is not None), None)
        if isinstance(node, DataflowNode):
            raise CompileError(
                f"a constructor depends on {node._label} ({node._line}), but an actor is made "
                "once, when the graph is compiled; pass it to a method instead"
            )
        if isinstance(node, ClassNode):
            if tainted:
                step = takes_input[node]
                raise CompileError(
                    f"the constructor of {node._label} depends on the input"
                    f"{'' if step is None else f' through {step._label}'}, but the actor is made "
                    "once, when the graph is compiled; pass the input to a method instead"
                )
            _check_class(node)
    return setup


def _check_class(node: ClassNode) -> None:
    check_arguments(
        node._label, method_parameters(node._body, "__init__"), node._args, node._kwargs
    )
    options = node._options
    if options.get("get_if_exists") or options.get("lifetime") == "detached":
        option = "get_if_exists" if options.get("get_if_exists") else "lifetime='detached'"
        raise CompileError(
            f"{node._label} is bound with {option}, but a graph ends the actors that it makes; "
            "make this one with .remote(), and bind methods on its handle"
        )


def order_steps(nodes: list[DAGNode]) -> list[StepNode]:
    """Bind order, except where `after` names a step on another actor that was bound later."""
    steps = [n for n in nodes if n._is_step and isinstance(n, StepNode)]
    steps.sort(key=lambda step: step._order)
    before = predecessors(steps)
    followers: list[list[int]] = [[] for _ in steps]
    for index, earlier in enumerate(before):
        for other in earlier:
            followers[other].append(index)
    waiting = Counter({index: len(earlier) for index, earlier in enumerate(before)})
    ready = [index for index, earlier in enumerate(before) if not earlier]
    ordered: list[StepNode] = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(steps[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(steps):
        cycle = " waits for ".join(steps[i]._label for i in _find_cycle(before, waiting))
        raise CompileError(
            f"after() makes a cycle: {cycle}. An actor runs its steps in the order they were "
            "bound, so bind them in the order they should run"
        )
    return ordered


def predecessors(steps: Sequence[StepNode]) -> list[set[int]]:
    index_of: dict[DAGNode, int] = {step: index for index, step in enumerate(steps)}
    latest: dict[Hashable, int] = {}
    before = []
    for index, step in enumerate(steps):
        earlier = {index_of[origin] for origin in steps_needed(step) if origin in index_of}
        for actor in actors_of(step):
            if actor in latest:
                earlier.add(latest[actor])
            latest[actor] = index
        before.append(earlier)
    return before


def _find_cycle(before: list[set[int]], waiting: Counter[int]) -> list[int]:
    path: dict[int, int] = {}
    index = next(index for index, count in waiting.items() if count)
    while index not in path:
        path[index] = len(path)
        index = next(other for other in before[index] if waiting[other])
    return [*list(path)[path[index] :], index]
