"""Builds plans of unordered graphs without actors, and runs them in one process."""

from collections import defaultdict

from tensorwire.channels.platform import Placement
from tensorwire.dag import ClassMethodNode, Replicas
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tensorwire.dag.compiler.mailbox import ROOT, Iterate, Kind, Lag, PortMode, Put, Take
from tensorwire.dag.compiler.plan import Compute, Write
from tensorwire.dag.nodes.base import upstream_first
from tensorwire.dag.nodes.patterns import assemble
from tests.support.plain_cluster import PlainActor


class _Unstarted(PlainActor):
    def __init__(self, name):
        self._name = name


def replicas(name, key=None):
    return Replicas([_Unstarted(name)], key)


def replicate(node, on):
    """As if the step had been bound on these Replicas."""
    node._replicas = on
    if on._key is not None:
        node._depend_on(on._key)
    return node


def step(name, *args, returns=None, **kwargs):
    """`name` is "A.f". Any hashable object will do for an actor."""
    actor, method = name.split(".")
    other = {"parent_class_node": actor}
    return ClassMethodNode(method, args, kwargs, {"num_returns": returns}, other, actor)._returns()


def generator(name, *args):
    return step(name, *args, returns="streaming")


class Compiled:
    def __init__(self, output, also=None, pids=None, **options):
        self.flow, self.bindings = trace(output, also, **options)
        self.names = ["driver", *self.flow.actors]
        places = [Placement("here", "127.0.0.1", (pids or {}).get(name, 1)) for name in self.names]
        self.plan = make_plan(self.flow, places, Sizing())
        self.mailboxes = [self.plan.driver.mailbox, *(a.mailbox for a in self.plan.actors)]

    def find(self, label, kind=None):
        """The party and the number of the one such block."""
        (address,) = [
            (party, number)
            for party, mailbox in enumerate(self.mailboxes)
            for number, block in enumerate(mailbox.blocks)
            if block.label == label and kind in (None, block.kind)
        ]
        return address

    def block(self, label, kind=None):
        party, number = self.find(label, kind)
        return self.mailboxes[party].blocks[number]

    def ports(self, label, kind=None):
        ports = self.mailboxes[self.find(label, kind)[0]].ports
        return [(ports[port].label, ports[port].mode) for port in self.block(label, kind).ports]

    def follows(self, label):
        blocks = self.mailboxes[self.find(label)[0]].blocks
        return {blocks[number].label: lag for number, lag in self.block(label).follows}

    def labels(self, by_party):
        mailboxes = self.mailboxes
        return {mailboxes[p].blocks[n].label for p, numbers in by_party.items() for n in numbers}

    def sent(self):
        """Each value's label, with its writer and one of its readers."""
        return {
            (channel.label, self.names[channel.route.writer], self.names[reader])
            for channel in self.plan.edges()
            for reader in channel.route.readers
        }

    def run(self, value, call):
        """One execution. `call(method, *args)` stands for every actor."""
        return _Execution(self, call).run(value)


class _Execution:
    """Runs whatever is ready. When nothing is, the first stream that is waited for has ended.

    Each pool has one member."""

    def __init__(self, compiled, call):
        self.compiled, self.plan, self.call = compiled, compiled.plan, call
        self.items = defaultdict(dict)  # by party and port
        self.next = defaultdict(int)  # by party and block
        self.made = defaultdict(int)
        self.kept = defaultdict(list)
        counts, upstream = defaultdict(int), {}
        for task in compiled.flow.network.tasks:
            found = upstream_first([task], lambda one: [*one.waits_for(with_back_edges=True)])
            upstream[task.party, counts[task.party]] = len(found)
            counts[task.party] += 1
        self.blocks = sorted(upstream, key=upstream.get)

    def run(self, value):
        driver = self.plan.driver
        for edge in driver.mailbox.edges:
            if not edge.taps:
                self.write(edge.channel, 0, value if edge.channel in driver.sent else None)
        while sum(self.advance(*block, False) for block in self.blocks) or any(
            self.advance(*block, True) for block in self.blocks
        ):
            pass
        values = []
        for port, spec in enumerate(driver.mailbox.ports):
            items = [self.items[0, port][index] for index in range(len(self.items[0, port]))]
            values.append(items if spec.mode is PortMode.ITEMS else items[0])
        values += [value] * len(driver.echoes)
        values += [self.compiled.bindings.constants[index] for index in driver.constants]
        return [assemble(output, values.__getitem__) for output in driver.outputs]

    def deliver(self, party, edge, index, value):
        for port, offset in edge.taps:
            assert offset == 0 or edge.is_back_edge
            assert index + offset not in self.items[party, port]
            self.items[party, port][index + offset] = value

    def write(self, channel, index, value):
        route = self.plan.channels[channel].route
        (out,) = [e for e in self.compiled.mailboxes[route.writer].edges if e.channel == channel]
        for reader in route.readers:
            mailbox = self.compiled.mailboxes[reader]
            (edge,) = [edge for edge in mailbox.edges if edge.channel == channel]
            assert (edge.is_stream, edge.is_back_edge) == (out.is_stream, out.is_back_edge)
            pool_of = self.plan.dataflow.pool_of
            for one, other in ((route.writer, reader), (reader, route.writer)):
                assert not pool_of(one) or other in (0, *pool_of(one).neighbours)
            if pool_of(reader):
                assert out.route_port is not None or route.writer == 0
            elif not pool_of(route.writer):
                (link,) = [link for link in mailbox.links if link.peer == route.writer]
                assert link.incoming is not None
                assert link.outgoing is not None or not edge.is_stream
            self.deliver(reader, edge, index, value)

    def is_off(self, party, block):
        ports = self.compiled.mailboxes[party].ports
        return any(
            self.items[party, port].get(0, ports[port].wanted) != ports[port].wanted
            for port in block.ports
            if ports[port].wanted is not None and ports[port].mode is not PortMode.ITEMS
        )

    def advance(self, party, number, is_quiet):
        mailbox = self.compiled.mailboxes[party]
        block, index = mailbox.blocks[number], self.next[party, number]
        operations = [self.plan.actors[party - 1].operations[i] for i in block.operations]
        needs_end = block.kind is Kind.EMIT or any(isinstance(op, Iterate) for op in operations)
        modes = [mailbox.ports[port].mode for port in block.ports]
        assert (PortMode.ITEMS in modes) == (block.scope != ROOT) or block.kind is Kind.ADVANCE
        pool = self.plan.dataflow.pool_of(party)
        if pool and pool.takes_items:  # an item that is skipped has no call
            index = min((i for i in self.items[party, block.ports[0]] if i >= index), default=index)
        if (
            block.kind is Kind.ITERATOR
            or needs_end > is_quiet
            or (index and PortMode.ITEMS not in modes)
        ):
            return False
        if self.is_off(party, block):
            return False
        taken = {}
        for port, mode in zip(block.ports, modes, strict=True):
            at = index if mode is PortMode.ITEMS else 0
            if at not in self.items[party, port]:
                return False
            taken[port] = self.items[party, port][at]
            if mailbox.ports[port].wanted is not None and taken[port] != mailbox.ports[port].wanted:
                self.next[party, number] = index + 1
                return True
        for other, lag in block.follows:
            is_behind = lag is not Lag.END and self.next[party, other] <= index - lag
            if is_behind and not self.is_off(party, mailbox.blocks[other]):
                return False
        self.next[party, number] = index + 1
        if block.kind is Kind.CHOOSE:
            self.choose(party, number, index)
        else:
            self.perform(party, number, index, operations, taken)
        return True

    def choose(self, party, number, index):
        for edge in self.compiled.mailboxes[party].edges:
            if edge.block == number and not edge.is_window:
                self.deliver(party, edge, index, None)
                if edge.channel is not None:
                    self.write(edge.channel, index, None)

    def perform(self, party, number, index, operations, taken):
        actor, constants = self.plan.actors[party - 1], self.compiled.bindings.constants
        block = actor.mailbox.blocks[number]
        slots = {slot: constants[actor.constants[key]] for slot, key in block.constants.items()}
        for op in operations:
            if isinstance(op, Take):
                slots[op.slot] = taken[op.port]
            elif isinstance(op, Iterate):
                items = self.items[party, actor.mailbox.blocks[op.block].ports[-1]]
                slots[op.slot] = [items[index] for index in range(len(items))]
        (call,) = [op for op in operations if isinstance(op, Compute)]
        args = [assemble(arg, slots.__getitem__) for arg in call.args]
        for result in self.results(party, number, index, call.method, args):
            slots.update({call.results[0]: result, call.done: None})
            if block.kind is Kind.ADVANCE:
                index = self.made[party, number]
                self.made[party, number] += 1
            for op in operations:
                if isinstance(op, Put):
                    self.deliver(party, actor.mailbox.edges[op.edge], index, slots[op.slot])
                elif isinstance(op, Write):
                    self.write(op.channel, index, slots[op.slot])

    def results(self, party, number, index, method, args):
        blocks = self.compiled.mailboxes[party].blocks
        block = blocks[number]
        match block.kind:
            case Kind.CALL | Kind.OPEN:
                return [self.call(method, *args)]
            case Kind.EACH | Kind.FORWARD:
                return args
            case Kind.ADVANCE:
                return args[0]
            case Kind.TEST:
                return [bool(args[0])]
            case Kind.COLLECT | Kind.LAST:
                self.kept[party, number] += args
                return []
            case Kind.EMIT if block.partner is not None:
                kept = self.kept[party, block.partner]
                return [kept if blocks[block.partner].kind is Kind.COLLECT else kept[-1]]
            case Kind.REPEAT:
                is_last = any(args) or index + 1 == self.plan.dataflow.scopes[block.scope].max_turns
                return [] if is_last else [None]
        return [None]
