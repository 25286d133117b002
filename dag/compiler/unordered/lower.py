"""Turns nodes into tasks, and gives each its scope and its guards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...errors import CompileError
from ...nodes import (
    ClassNode,
    DAGNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
    ReturnNode,
    StepNode,
)
from ...nodes.base import DataflowNode, StreamNode, upstream_first
from ...nodes.branches import ChoiceNode, ChosenNode, ConditionNode
from ...nodes.collectives import CollectiveNode, CollectiveOutputNode
from ...nodes.loops import LoopNode, RepeatNode, StateNode
from ...nodes.patterns import Constant, Container, Pattern, leaves, replace_leaves
from ...nodes.regions import Region
from ..bindings import Binder, hinted_parts, method_of
from ..lockstep import find_groups
from ..mailbox import Kind
from ..order import data_needs
from .batches import batch_of, batch_of_collective, check_lockstep, is_uniform
from .build import Builder
from .rules import check_may_stream, check_visible, only_stream, scope_of
from .tasks import (
    EXECUTION,
    Context,
    Guard,
    Input,
    Iterated,
    Merged,
    Network,
    Output,
    Scope,
    Site,
    Source,
    State,
    Task,
    Together,
    parts_of,
)


def lower(
    nodes: list[DAGNode], outputs: Sequence[Pattern], also: Sequence[DAGNode], binder: Binder
) -> Network:
    return _Lowering(binder).run(nodes, outputs, also)


def _name(node: DAGNode) -> str:
    return f"{node._label} ({node._line})"


class _Lowering:
    def __init__(self, binder: Binder) -> None:
        self._binder = binder
        self._network = Network()
        self._build = Builder(self._network, binder)
        self._contexts: dict[Region | None, Context] = {None: Context()}
        #: A ChoiceNode and a LoopNode have a list of values.
        self._values: dict[DAGNode, Any] = {}
        #: For each of the user's steps, the tasks that take its arguments.
        self._calls: dict[StepNode, list[Task]] = {}

    def run(
        self, nodes: list[DAGNode], outputs: Sequence[Pattern], also: Sequence[DAGNode]
    ) -> Network:
        for node in upstream_first(sorted(nodes, key=lambda node: node._order), data_needs):
            if node._is_step or isinstance(node, DataflowNode):
                self._add(node, self._context(node._region))
        for step, tasks in self._calls.items():
            for source in (one for other in step._after for one in self._ends(other)):
                for task in tasks:
                    check_visible(_name(step), source, task.guards)
                    self._build.run_after(task, source)
        self._build.finish_loops()
        for source in upstream_first([one for node in also for one in self._ends(node)], parts_of):
            if isinstance(source, Output):
                source.task.is_effect = True
        self._network.outputs = tuple(map(self._output, outputs))
        self._add_lockstep(nodes)
        self._add_hints(nodes)
        return self._network

    def _context(self, region: Region | None) -> Context:
        if region not in self._contexts:
            assert region is not None and region.wanted is not None
            outer, test = self._contexts[region.parent], self._values[region.entry]
            guard = Guard(test, region.wanted, region.entry._line)
            self._contexts[region] = Context(test.scope, (*outer.guards, guard), outer.loop)
        return self._contexts[region]

    def _add(self, node: DAGNode, context: Context) -> None:
        if isinstance(node, CollectiveNode):
            self._collective(node, context)
        elif isinstance(node, StepNode):
            self._values[node] = self._step(node, context)
        elif isinstance(node, StreamNode):
            self._values[node] = self._stream(node, context)
        elif isinstance(node, ConditionNode):
            test = self._pattern(node._args[0], node._label)
            self._values[node] = self._build.template(Kind.TEST, "test", node._line, test, context)
        elif isinstance(node, ChoiceNode):
            self._values[node] = self._choice(node, context)
        elif isinstance(node, LoopNode):
            self._values[node] = self._loop(node, context)
        elif isinstance(node, RepeatNode):
            self._repeat(node, context)
        else:
            assert isinstance(node, (StateNode, ChosenNode))
            self._values[node] = self._values[node._args[0]][node._index]

    def _pattern(self, pattern: Pattern, user: str) -> Pattern:
        return replace_leaves(pattern, lambda leaf: self._leaf(leaf, user))

    def _leaf(self, leaf: Any, user: str) -> Pattern:
        if type(leaf) is Constant:
            return self._binder.constant(leaf.value, user)
        if isinstance(leaf, ClassNode):
            return self._binder.constant(leaf, user)
        if isinstance(leaf, MultiOutputNode):
            return Container("list", tuple(self._pattern(item, user) for item in leaf._args))
        if isinstance(leaf, InputNode):
            return Input(None)
        if isinstance(leaf, InputAttributeNode):
            return Input(leaf._input_key)
        if isinstance(leaf, ReturnNode):
            member = leaf._member if isinstance(leaf, CollectiveOutputNode) else 0
            return Output(self._calls[leaf._call][member], leaf.output_idx or 0)
        if leaf not in self._values:
            raise CompileError(f"{user} uses a {type(leaf).__name__}, which cannot be compiled")
        return self._values[leaf]

    def _ends(self, node: DAGNode) -> list[Source]:
        """What has been made when this node has finished."""
        if isinstance(node, StepNode) and not node._is_generator:
            return [Output(task) for task in self._calls[node]]
        value = self._values[node]
        return [value.stream if isinstance(value, Iterated) else value]

    def _site(self, node: StepNode) -> Site:
        if (replicas := node._replicas) is None:
            return self._build.site_of(self._binder.party_of(node))
        key = None if replicas._key is None else self._leaf(replicas._key, node._label)
        if key is not None and not isinstance(key, Source):
            raise CompileError(
                f"the key of {_name(node)} must be one value or one stream, and "
                f"{replicas._key._label} is neither; make it in a step"
            )
        return Site(replicas=replicas, key=key)

    def _step(self, node: StepNode, context: Context) -> Pattern:
        site, name = self._site(node), _name(node)
        args = [self._pattern(arg, node._label) for arg in (*node._args, *node._kwargs.values())]
        found = list(leaves(args))
        found += [] if site.key is None else [site.key]
        scope = scope_of(name, [one for one in found if not isinstance(one, Iterated)], context)
        iterators: list[Task] = []

        def read_by_iterator(leaf: Any) -> Any:
            if not isinstance(leaf, Iterated):
                return leaf
            _check_takes_iterator(node, leaf, scope)
            check_visible(name, leaf.stream, context.guards)
            iterators.append(self._build.iterator(leaf, node._line, context.guards, site))
            return iterators[-1]

        args = [replace_leaves(arg, read_by_iterator) for arg in args]
        task = self._build.add(
            Kind.OPEN if node._is_generator else Kind.CALL,
            node._label,
            node._line,
            context._replace(scope=scope),
            site,
            args=tuple(args[: len(node._args)]),
            kwargs=dict(zip(node._kwargs, args[len(node._args) :], strict=True)),
            returns=1 if node._is_generator else max(node.num_returns, 1),
            method=method_of(node),
            concurrency_group=node._options.get("concurrency_group") or "",
            iterators=tuple(iterators),
            batch=batch_of(node, name, bool(iterators)),
        )
        self._calls[node] = [task]
        if node._is_generator:
            check_may_stream(f"the generator {name}", context)
            task = self._build.advance(task)
        for iterator in iterators:
            iterator.partner = task
        values = tuple(Output(task, part) for part in range(task.returns))
        return values[0] if len(values) == 1 else Container("tuple", values)

    def _collective(self, node: CollectiveNode, context: Context) -> None:
        collective = self._binder.collective(node, first=0)
        inputs = [tuple(self._leaf(one, node._label) for one in own) for own in node._inputs]
        scope = scope_of(_name(node), [one for own in inputs for one in own], context)
        batch = batch_of_collective([one for own in inputs for one in own], scope)
        members = self._calls[node] = [
            self._build.add(
                Kind.CALL,
                node._label,
                node._line,
                context._replace(scope=scope),
                self._build.site_of(party),
                args=own,
                returns=len(own),
                method=node._kind,
                collective=collective,
                batch=batch,
            )
            for party, own in zip(collective.members, inputs, strict=True)
        ]
        self._network.joints.append(Together(node._label, members))
        for row in zip(*inputs, strict=True):
            feeders = [one.task for one in row if isinstance(one, Output)]
            if (
                len(feeders) == len(row) > 1
                and is_uniform(feeders)
                and all(
                    (task.kind, task.scope, task.guards) == (Kind.CALL, scope, context.guards)
                    and not (task.collective or task.iterators)
                    for task in feeders
                )
            ):
                self._network.optional_joints.append(Together(feeders[0].label, feeders))

    def _stream(self, node: StreamNode, context: Context) -> Any:
        name, argument = _name(node), self._pattern(node._args[0], node._label)
        if node._operation == "each":
            check_may_stream(name, context)
            context = context._replace(scope=scope_of(name, [argument], context))
            return self._build.each(node._label, node._line, argument, context)
        stream = only_stream(name, argument, context)
        if node._operation == "iterator":
            return Iterated(node._label, stream)
        if any(guard.test.scope is not EXECUTION for guard in context.guards):
            check_may_stream(name, context._replace(loop=None))
        kind = Kind(node._operation)
        return self._build.fold(kind, node._label, node._line, stream, context.guards)

    def _choice(self, node: ChoiceNode, context: Context) -> list[Merged]:
        returned = [self._pattern(arg, node._label) for arg in node._args[1:]]
        branches = [self._context(region) for region in node._branches]
        #: Two values of one cond can be paired if they can in each branch.
        scopes: dict[tuple[Scope, Scope], Scope] = {}
        merged = []
        for index in range(node._size):
            label = "cond" if node._size == 1 else f"cond[{index}]"
            first, second = (
                self._build.branch_result(label, node._line, value, branch)
                for value, branch in zip(returned[index :: node._size], branches, strict=True)
            )
            scope, pair = first.scope, (first.scope, second.scope)
            if first.scope is not second.scope:
                if EXECUTION in pair:
                    raise CompileError(
                        f"one branch of {_name(node)} returns a stream where the other returns a "
                        "single value; use collect() or last() on the one, or each() on the other"
                    )
                if pair not in scopes:
                    scopes[pair] = self._build.scope("cond", label, node._line, pair)
                scope = scopes[pair]
            merged.append(Merged(label, scope, context.guards, context.loop, (first, second)))
        return merged

    def _loop(self, node: LoopNode, context: Context) -> list[State]:
        name = _name(node)
        if node._repeat is None:
            raise CompileError(f"{name} never calls repeat(), which gives the next turn's state")
        check_may_stream(name, context)
        initial = [self._pattern(arg, node._label) for arg in node._args]
        for value in initial:
            if (scope := scope_of(name, [value], context)) is not EXECUTION:
                raise CompileError(
                    f"{name} cannot start from the items of {scope}, since a loop runs once in an "
                    "execution; pass the stream whole, with collect() or last()"
                )
        loop = self._build.scope("loop", node._label, node._line, ())
        loop.max_active, loop.max_turns = node._max_active, node._max_turns
        self._contexts[node._body] = Context(loop, context.guards, loop)
        return self._build.enter(loop, initial, context.guards)

    def _repeat(self, node: RepeatNode, context: Context) -> None:
        assert node._region is not None
        following = [self._pattern(arg, node._label) for arg in node._args]
        until = [self._pattern(arg, node._label) for arg in node._kwargs.values()]
        scope_of(_name(node), [*following, *until], context)
        state = self._values[node._region.entry]
        self._build.repeat(node._line, list(zip(state, following, strict=True)), until, context)

    def _output(self, output: Pattern) -> Pattern:
        for leaf in leaves([output]):
            if isinstance(leaf, DAGNode):
                user = f"the output {_name(leaf)}"
                value = self._leaf(leaf, "an output")
                is_alone = leaf is output and type(value) is not Container
                for part in leaves([value]):
                    if scope_of(user, [part], Context()) is not EXECUTION and not is_alone:
                        raise CompileError(
                            f"{user} puts a stream inside a list, tuple or dict; make each stream "
                            "an output of its own, in a MultiOutputNode, or use collect()"
                        )
        pattern = self._pattern(output, "an output")
        return self._build.by_turn(pattern) if isinstance(pattern, State) else pattern

    def _add_lockstep(self, nodes: list[DAGNode]) -> None:
        for group in find_groups(nodes):
            first, *_ = tasks = [self._calls[step][0] for step in group.steps]
            for task in tasks:
                if task.iterators:
                    raise CompileError(
                        f"lockstep ({group.line}) cannot take {task}, which takes an iterator; "
                        "pass the stream itself, or use collect()"
                    )
                if (task.scope, task.guards) != (first.scope, first.guards):
                    raise CompileError(
                        f"lockstep ({group.line}) needs steps that run equally often, but {first} "
                        f"and {task} are in different streams, loops or branches"
                    )
            check_lockstep(group.line, tasks)
            self._network.joints.append(Together(f"lockstep of {first.label}", tasks))

    def _add_hints(self, nodes: list[DAGNode]) -> None:
        """A node's own hint wins over that of a node which stands for other values."""
        hints, passed = self._network.hints, defaultdict(list)
        for node, parts in hinted_parts(nodes):
            for value in leaves(self._leaf(part, node._label) for part in parts):
                if isinstance(value, (Input, Output)) and not isinstance(node, MultiOutputNode):
                    hints[value] = node.type_hint
                else:
                    passed[node].append(value.stream if isinstance(value, Iterated) else value)
        for node, values in passed.items():
            for value in upstream_first(values, _options):
                if isinstance(value, (Input, Output)):
                    hints.setdefault(value, node.type_hint)


def _options(value: Any) -> list[Source]:
    return parts_of(value) if isinstance(value, (Merged, State)) else []


def _check_takes_iterator(node: StepNode, iterated: Iterated, scope: Scope) -> None:
    if node._is_async is False:
        raise CompileError(
            f"{_name(node)} takes {iterated.label}, so it must be an `async def`, or it would "
            "block its actor while it waits; or pass the stream itself, or use collect()"
        )
    if scope is not EXECUTION:
        raise CompileError(
            f"{_name(node)} runs for each item of {scope}, so it cannot take {iterated.label}, "
            "which can be read only once; use collect()"
        )
