"""Seeded random programs with streams, loops and branches, and how to bind one as a graph."""

from dataclasses import dataclass, field, replace
from typing import Any

from tensorwire import dag
from tensorwire.channels import ReduceOp

from .random_steps import Traits

CONSTANTS = [7, "text", None, 2.5]
ITERATING = ("fold", "relay")


@dataclass(eq=False)
class Scope:
    #: The node whose items it counts.
    source: "Node"
    #: The numbers of the nodes at which its items start, through any flattening or iterator.
    origins: frozenset
    is_endless: bool = False
    has_max_active: bool = False


@dataclass(eq=False)
class Pool:
    """Stands for a `Replicas`."""

    number: int
    is_async: bool
    key: "Node | None" = None

    def __repr__(self):
        return f"replicas{self.number}" + (f"(key={self.key})" if self.key else "")


@dataclass(eq=False, repr=False)
class Node:
    """`kind` is a method of `Steps` or `AsyncSteps`, or one of the kinds in `Binder`."""

    kind: str
    number: int
    #: None is the execution's.
    scope: Scope | None
    #: The tests of the branches that it is in, each with the value that chooses the branch.
    guards: tuple
    #: Nodes and constants.
    args: list
    #: Whether its value always tells its execution.
    is_tagged: bool = True
    actor: int | None = None
    traits: Traits | None = None
    method: str = ""
    packing: str = "plain"
    after: list = field(default_factory=list)
    #: The streams that it takes as iterators.
    iterated: list = field(default_factory=list)
    #: For a generator or `each`: the scope of its arguments.
    outer: Scope | None = None
    #: A loop has one list of nodes here, and a cond has two.
    bodies: list = field(default_factory=list)
    #: A loop's state, or a cond's or a collective's results.
    parts: list = field(default_factory=list)
    #: For a state: its value in the next turn. For a loop: `until`.
    next: Any = None
    options: dict = field(default_factory=dict)
    #: If it has one, it runs there and not on `actor`.
    pool: Pool | None = None

    def __repr__(self):
        return f"n{self.number}"

    def pack(self, values):
        """The call's positional and keyword arguments."""
        if self.packing == "nested":
            return ([values[0], {"rest": tuple(values[1:])}],), {}
        if self.packing == "named":
            return tuple(values[1:]), {"first": values[0]}
        return tuple(values), {}


@dataclass
class Program:
    name: str
    #: Whether it may wait for the end of a stream that it pauses, which the compiler must refuse.
    may_be_refused: bool
    options: dict
    nodes: list = field(default_factory=list)
    body: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    also: list = field(default_factory=list)
    #: Lists of steps that must make the same calls.
    in_lockstep: list = field(default_factory=list)
    #: Each execution has one of these.
    priorities: tuple = (0,)

    @property
    def steps(self):
        return [node for node in self.nodes if node.traits]

    @property
    def pools(self):
        return list(dict.fromkeys(step.pool for step in self.steps if step.pool))

    def __str__(self):
        lines = [f"program {self.name}: {self.outputs}, also {self.also}, {self.options}"]
        for node in self.nodes:
            facts = {name: getattr(node, name) for name in ("guards", "after", "iterated", "next")}
            facts |= node.options | {"scope": node.scope and node.scope.source}
            shown = ", ".join(f"{name}={value}" for name, value in facts.items() if value)
            step = f" on {node.pool or node.actor} {node.traits[1:]}" if node.traits else ""
            lines.append(f"  {node} = {node.method or node.kind}{node.args}{step} {shown}")
        return "\n".join(lines)


@dataclass
class _Place:
    """Where nodes are being bound."""

    body: list
    visible: list
    guards: tuple = ()
    #: In a loop, or in a branch that each item chooses.
    scope: Scope | None = None

    def inner(self, **changes):
        return replace(self, body=[], visible=list(self.visible), **changes)


class _Maker:
    def __init__(self, rng, name, is_async, has_tensors):
        self.rng, self.is_async, self.has_tensors = rng, is_async, has_tensors
        options = {
            "ordered": False,
            "stream_buffer_items": rng.choice([1, 1, 2, 3, 64]),
            "stream_buffer_bytes": rng.choice([1, 1000, 100_000, 16 << 20, 16 << 20]),
        }
        self.program = Program(name, rng.random() < 0.3, options)
        self.can_fail = rng.random() < 0.5
        self.unused = []

    def chance(self, probability):
        return self.rng.random() < probability

    def add(self, place, kind, scope, args=(), is_visible=True, **fields):
        node = Node(kind, len(self.program.nodes), scope, place.guards, list(args), **fields)
        self.use(*args, *node.iterated, *node.after)
        self.program.nodes.append(node)
        place.body.append(node)
        if is_visible:
            place.visible.append(node)
            self.unused.append(node)
        return node

    def use(self, *nodes):
        self.unused = [node for node in self.unused if node not in nodes]

    def choose(self, nodes):
        fresh = [node for node in nodes if node in self.unused]
        return self.rng.choice(fresh if fresh and self.chance(0.6) else nodes)

    def usable(self, place, scope):
        """The nodes of this scope, and values that cannot be waiting for its end."""
        is_free = scope is None or self.program.may_be_refused
        return [
            node
            for node in place.visible
            if node.scope is scope
            or (node.scope is None and (is_free or node.number < min(scope.origins)))
        ]

    def streams(self, place):
        return [node for node in place.visible if node.scope]

    def any_scope(self, place):
        if place.scope or not self.streams(place) or self.chance(0.25):
            return place.scope
        return self.choose(self.streams(place)).scope

    def arguments(self, place, scope, given=()):
        usable, args = self.usable(place, scope), list(given)
        if scope is not place.scope:
            args.append(self.choose([node for node in usable if node.scope is scope]))
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            args.append(self.rng.choice(CONSTANTS) if self.chance(0.1) else self.choose(usable))
        if not any(isinstance(arg, Node) and arg.is_tagged for arg in args):
            args.append(self.choose([node for node in usable if node.is_tagged]))
        self.rng.shuffle(args)
        return args

    def step(self, place, kind, scope, args, actor=None, after=(), iterated=(), **chosen):
        rng = self.rng
        actor = rng.randrange(len(self.is_async)) if actor is None else actor
        (size,) = rng.choices([0, 16, 200, 9000, 40_000], [20, 4, 4, 3, 1])
        is_tensor = self.has_tensors and "form" not in chosen and kind != "keep"
        size = size or 16 * is_tensor
        is_endless = (scope and scope.is_endless) or chosen.get("count", 0) is None
        traits = Traits(
            f"{self.program.name}/n{len(self.program.nodes)}",
            "array" if size else "int",
            min(size, 100) if is_endless else size,
            failure_odds=rng.choice([0, 6, 25]) if self.can_fail and not is_endless else 0,
            is_slow=self.chance(0.3),
            is_tensor=is_tensor,
        )._replace(**chosen)
        awaits = kind in ("call", "generate") and self.is_async[actor] and self.chance(0.7)
        return self.add(
            place,
            kind,
            scope,
            args,
            is_tagged=traits.form in ("int", "array"),
            actor=actor,
            traits=traits,
            method=f"{kind}_async" if awaits else kind,
            packing=rng.choice(["plain", "plain", "nested", "named"]),
            after=list(after),
            iterated=list(iterated),
        )

    def call_in(self, place, scope, given=(), **chosen):
        earlier = [node for node in self.usable(place, scope) if node.kind == "call"]
        after = [self.rng.choice(earlier)] if earlier and self.chance(0.2) else []
        args = self.arguments(place, scope, given)
        return self.step(place, "call", scope, args, after=after, **chosen)

    def call(self, place):
        self.call_in(place, self.any_scope(place))

    def start_scope(self, node, *outer, is_endless=False):
        node.outer = node.scope
        node.scope = Scope(
            node,
            frozenset().union(*(scope.origins for scope in outer)) or frozenset([node.number]),
            is_endless or any(scope.is_endless for scope in outer),
            any(scope.has_max_active for scope in outer),
        )
        return node

    def generate_in(self, place, scope, given=()):
        is_endless = scope is None and not place.guards and self.chance(0.15)
        count = None if is_endless else self.rng.choice([1, 3] if scope else [2, 6, 20])
        at_least = int(scope is not None and scope.is_endless)
        args = self.arguments(place, scope, given)
        node = self.step(place, "generate", scope, args, count=count, at_least=at_least)
        return self.start_scope(node, *filter(None, [scope]), is_endless=is_endless)

    def generate(self, place):
        self.generate_in(place, self.any_scope(place) if self.chance(0.5) else None)

    def each(self, place):
        lists = [node for node in place.visible if node.kind in ("collect", "input_list")]
        if lists and self.chance(0.4):
            whole = self.rng.choice(lists)
        else:
            scope = self.any_scope(place)
            at_least = int(scope is not None and scope.is_endless)
            count = 3 if scope else 12
            whole = self.call_in(place, scope, form="list", count=count, at_least=at_least)
        node = self.add(place, "each", whole.scope, [whole], is_tagged=whole.kind != "collect")
        self.start_scope(node, *filter(None, [whole.scope]))

    def end_of(self, place, stream):
        kind = self.rng.choice(["collect", "collect", "last"])
        return self.add(place, kind, None, [stream], is_tagged=kind == "last" and stream.is_tagged)

    def end(self, place):
        if finite := [node for node in self.streams(place) if not node.scope.is_endless]:
            self.end_of(place, self.choose(finite))

    def iterate(self, place):
        if not self.streams(place):
            return
        first, second = self.choose(self.streams(place)), self.choose(self.streams(place))
        scopes, iterated = [first.scope, second.scope], [first, second]
        # A step can itself deadlock on two iterators, in ways that no compiler sees.
        if (
            not self.program.may_be_refused
            or first.scope.origins & second.scope.origins
            or any(scope.has_max_active for scope in scopes)
            or any(len(node.iterated) > 1 for node in self.program.nodes)
        ):
            scopes, iterated = scopes[:1], iterated[:1]
        # By bind order it would wait for these actors' steps, which may wait for the stream's end.
        since = self.program.nodes[min(first.scope.origins) :]
        busy = {node.actor for node in since if node.kind == "call" and node.scope is None}
        actors = [
            actor
            for actor, is_async in enumerate(self.is_async)
            if is_async and (self.program.may_be_refused or actor not in busy)
        ]
        if not actors:
            return
        held = [node for node in self.usable(place, first.scope) if node.scope is None]
        args = [self.choose([node for node in held if node.is_tagged])]
        is_endless = any(scope.is_endless for scope in scopes)
        limit = self.rng.randint(0, 4) if is_endless or self.chance(0.4) else None
        kind, actor = self.rng.choice(ITERATING), self.rng.choice(actors)
        node = self.step(place, kind, None, args, actor, iterated=iterated, limit=limit)
        if kind == "relay":
            self.start_scope(node, *scopes).scope.is_endless = False

    def members(self, place, **chosen):
        scope = self.any_scope(place)
        actors = self.rng.sample(range(len(self.is_async)), self.rng.choice([2, 2, 3]))
        args = [self.arguments(place, scope) for _ in actors]
        steps = [
            self.step(place, "call", scope, *pair, **chosen)
            for pair in zip(args, actors, strict=True)
        ]
        self.program.in_lockstep.append(steps)
        return steps

    def lockstep(self, place):
        steps = self.members(place)
        place.body.append(Node("lockstep", -1, None, (), steps))

    def allreduce(self, place):
        steps = self.members(place, form="array", size=self.rng.choice([16, 16, 200, 9000]))
        node = self.add(place, "allreduce", steps[0].scope, steps, is_visible=False)
        for member in self.rng.sample(range(len(steps)), self.rng.randint(1, len(steps))):
            self.add(place, "reduced", node.scope, [node], options={"member": member})

    def fill(self, place, count):
        weights = {self.call: 5, self.allreduce: 0.7, self.lockstep: 0.5}
        if len(place.guards) < 2:
            weights[self.cond] = 1.5
        if place.scope is None:
            has_streams = bool(self.streams(place))
            weights |= {self.generate: 2 if has_streams else 6, self.each: 1.2, self.loop: 2}
            weights |= {self.end: 3 * has_streams, self.iterate: 3 * has_streams}
        if count:
            self.rng.choices(list(weights), list(weights.values()))[0](place)
            self.fill(place, count - 1)

    def loop(self, place):
        rng = self.rng
        is_endless = not place.guards and self.chance(0.15)
        options = {
            "max_active": rng.choice([None, None, 1, 2]),
            "max_turns": None if is_endless else rng.choice([None, None, 1, 3, 12]),
        }
        values = self.usable(place, None)
        initial = [self.choose([node for node in values if node.is_tagged])]
        initial += [rng.choice([*values, *CONSTANTS]) for _ in range(rng.randint(0, 2))]
        loop = self.add(place, "loop", None, is_visible=False, options=options)
        self.start_scope(loop, is_endless=is_endless)
        loop.scope.has_max_active = bool(options["max_active"])
        inner = place.inner(scope=loop.scope)
        states = [self.add(inner, "state", loop.scope, [v], is_tagged=False) for v in initial]
        states[0].is_tagged, loop.parts = True, list(states)
        self.fill(inner, rng.randint(0, 2))
        for _ in range(rng.choice([0, 1, 1, 2])):
            local = self.add(inner, "local", loop.scope, is_visible=False)
            local.next = self.step(inner, "keep", loop.scope, self.arguments(inner, loop.scope))
            local.next.options["local"] = local
            loop.parts.append(local)
        # Every state is read, and the first is new in each turn, so that `until` comes true.
        unread = [state for state in states[1:] if state in self.unused]
        states[0].next = self.call_in(inner, loop.scope, [states[0], *unread])
        for state in states[1:]:
            state.next = state if self.chance(0.3) else self.choose(self.usable(inner, loop.scope))
        if not options["max_turns"] or self.chance(0.5):
            count = None if is_endless else rng.choice([2, 6])
            given = [rng.choice([states[0], states[0].next])]
            loop.next = self.call_in(inner, loop.scope, given, form="flag", count=count)
        self.use(loop.next, *(state.next for state in states))
        loop.bodies.append(inner.body)
        made = inner.visible[len(place.visible) :]
        if not set(made) & set(self.unused):
            self.unused.append(rng.choice(made))
        place.visible += made

    def cond(self, place):
        scope = self.any_scope(place)
        flags = [n for n in self.usable(place, scope) if n.traits and n.traits.form == "flag"]
        flags = [node for node in flags if place.scope or node.scope is scope]
        if flags and self.chance(0.3):
            test = self.rng.choice(flags)
        else:
            test = self.call_in(place, scope, form="flag", count=2)
        cond = self.add(place, "cond", scope, [test], is_visible=False)
        gives_stream = scope is None and self.chance(0.4)
        width, returned = 1 if gives_stream else self.rng.choice([1, 1, 2]), []
        for wanted in (True, False):
            inner = place.inner(scope=scope, guards=(*place.guards, (test, wanted)))
            if scope is None:
                keeps = self.program.may_be_refused
                inner.visible = [
                    n for n in inner.visible if not n.scope or (keeps and not n.scope.is_endless)
                ]
            self.fill(inner, self.rng.randint(0, 2))
            returned.append(self.finish_branch(inner, cond, gives_stream, width))
            self.use(*returned[-1])
            cond.bodies.append(inner.body)
        for pair in zip(*returned, strict=True):
            is_tagged = all(isinstance(value, Node) and value.is_tagged for value in pair)
            part = self.add(place, "chosen", scope, [test, *pair], is_tagged=is_tagged)
            cond.parts.append(part)
            if gives_stream:
                self.start_scope(part, *(value.scope for value in pair))

    def finish_branch(self, place, cond, gives_stream, width):
        """What it returns, which needs all that was bound in it."""
        left = [node for node in self.unused if node.number > cond.number]
        if gives_stream and not left and self.streams(place):
            return [self.choose(self.streams(place))]
        if len(left) != 1 or gives_stream != (left[0].scope is not place.scope):
            left = [n if n.scope is place.scope else self.end_of(place, n) for n in left]
            if gives_stream:
                left = [self.generate_in(place, None, left)]
            elif len(left) > 1:
                left = [self.call_in(place, place.scope, left)]
        others = [*self.usable(place, place.scope), *CONSTANTS[:2]]
        return left + [self.rng.choice(others) for _ in range(width - len(left))]

    def make(self, most):
        program, place = self.program, _Place(self.program.body, [])
        self.add(place, "input", None)
        self.add(place, "input_list", None, is_tagged=False)
        self.use(*program.nodes)
        self.fill(place, self.rng.randint(1, most))
        if not program.steps or not self.unused:
            self.call(place)
        for node in self.unused:
            is_finite = not (node.scope and node.scope.is_endless)
            is_also = node.kind == "call" and is_finite and program.outputs and self.chance(0.4)
            (program.also if is_also else program.outputs).append(node)
        if self.chance(0.3):
            program.outputs.append(self.rng.choice(place.visible))
        self.rng.shuffle(program.outputs)
        return program


def random_program(rng, name, is_async, most=6, has_tensors=False):
    """`is_async` has an entry for each actor. `most` counts the constructs at the top level."""
    return _Maker(rng, name, is_async, has_tensors).make(most)


def bind_method(actor, name, returns, args, kwargs):
    method = getattr(actor, name)
    return (method.options(num_returns=returns) if returns > 1 else method).bind(*args, **kwargs)


class Binder:
    """`bind(actor, method, returns, args, kwargs)` binds a step. `members` is by pool."""

    def __init__(self, program, bind, members=None):
        self._bind, self._bound, self._members = bind, {}, members
        self.replicas = {}
        with dag.InputNode() as self._input:
            self._bind_all(program.body)
            outputs = self._values(program.outputs)
        self.output = dag.MultiOutputNode(outputs) if len(outputs) > 1 else outputs[0]
        self.options = program.options | {"also": self._values(program.also)}

    def _values(self, args):
        return [self._bound[arg] if isinstance(arg, Node) else arg for arg in args]

    def _bind_all(self, body):
        for node in body:
            if node not in self._bound:
                self._bound[node] = getattr(self, "step" if node.traits else node.kind)(node)

    def step(self, node):
        args, kwargs = node.pack(self._values(node.args))
        if node.iterated:
            iterators = [stream.iterator() for stream in self._values(node.iterated)]
            args = (len(iterators), *iterators, *args)
        if local := node.options.get("local"):
            args = (node.traits, self._bound[local], *args)
            value, self._bound[local, "next"] = self._call(node, 2, args, kwargs)
            return value
        bound = self._call(node, 1, (node.traits, *args), kwargs)
        bound.after(*self._values(node.after))
        return bound.with_tensor_transport("accelerator") if node.traits.is_tensor else bound

    def _call(self, node, returns, args, kwargs):
        if (pool := node.pool) is None:
            return self._bind(node.actor, node.method, returns, args, kwargs)
        if pool not in self.replicas:
            self.replicas[pool] = dag.Replicas(self._members[pool], self._bound.get(pool.key))
        return bind_method(self.replicas[pool], node.method, returns, args, kwargs)

    def input(self, _node):
        return self._input[0]

    def input_list(self, _node):
        return self._input[1]

    def each(self, node):
        return self._bound[node.args[0]].each()

    def collect(self, node):
        return self._bound[node.args[0]].collect()

    def last(self, node):
        return self._bound[node.args[0]].last()

    def lockstep(self, node):
        dag.lockstep(self._values(node.args))

    def allreduce(self, node):
        return dag.allreduce.bind(self._values(node.args), ReduceOp.MAX)

    def reduced(self, node):
        return self._bound[node.args[0]][node.options["member"]]

    def loop(self, node):
        initial = self._values(state.args[0] if state.args else [] for state in node.parts)
        with dag.Loop(*initial, **node.options) as loop:
            self._bound.update(zip(node.parts, loop.state, strict=True))
            self._bind_all(node.bodies[0])
            following = [(s, "next") if s.kind == "local" else s.next for s in node.parts]
            until = {"until": self._bound[node.next]} if node.next else {}
            loop.repeat(*(self._bound[key] for key in following), **until)

    def cond(self, node):
        def branch(index):
            self._bind_all(node.bodies[index])
            values = self._values(part.args[1 + index] for part in node.parts)
            return tuple(values) if len(values) > 1 else values[0]

        chosen = dag.cond(self._bound[node.args[0]], lambda: branch(0), lambda: branch(1))
        self._bound.update(
            zip(node.parts, chosen if len(node.parts) > 1 else [chosen], strict=True)
        )
