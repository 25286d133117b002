"""How the blocks of an unordered graph are joined, and what reports call them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .. import text
from ..compiler.flow import DRIVER
from ..compiler.mailbox import ROOT, Block, Edge, Iterate, Kind, MailboxPlan, Pool, Take
from ..compiler.plan import Compute, Operation, Plan, Write
from .places import Places
from .snapshot import carries_stream

#: The blocks that reports list as steps. A generator is listed once, as its ADVANCE.
STEP_KINDS = Kind.CALL, Kind.ADVANCE


class Address(NamedTuple):
    #: Or a replica, which has the blocks of its pool.
    party: int
    block: int


class Feed(NamedTuple):
    """One way in which a port gets items."""

    #: The reader's.
    edge: Edge
    #: None for the driver.
    writer: Address | None
    #: What is added to an item's index.
    offset: int


class Blocks:
    def __init__(self, plan: Plan, places: Places | None = None) -> None:
        assert plan.dataflow is not None
        self.plan, self.dataflow = plan, plan.dataflow
        planned = [plan.driver.mailbox, *(actor.mailbox for actor in plan.actors)]
        self.mailboxes = {n: one or MailboxPlan((), (), (), ()) for n, one in enumerate(planned)}
        self._parties = {n: one.replica.party for n, one in (places or {}).items() if one.replica}
        edges = [
            (party, edge)
            for party, mailbox in self.mailboxes.items()
            for edge in mailbox.edges
            if not edge.is_window
        ]
        writers = {e.channel: Address(p, e.block) for p, e in edges if e.block is not None}
        #: By party and port.
        self.feeds: dict[tuple[int, int], list[Feed]] = defaultdict(list)
        for party, edge in edges:
            writer = writers.get(edge.channel) if edge.block is None else Address(party, edge.block)
            if edge.channel is not None and edge.far_party is not None:
                edge = replace(edge, is_stream=carries_stream(plan, plan.channels[edge.channel]))
            for port, offset in edge.taps:
                self.feeds[party, port].append(Feed(edge, writer, offset))
        for process, party in self._parties.items():
            self.mailboxes[process] = self.mailboxes[party]
            for port in range(len(self.mailboxes[party].ports)):
                self.feeds[process, port] = [
                    feed
                    if feed.edge.block is None
                    else feed._replace(writer=Address(process, feed.edge.block))
                    for feed in self.feeds[party, port]
                ]
        self._numbers = {
            (address.party, position): address.block
            for address in self
            for position in self[address].operations
        }
        self._gates: dict[int, list[Address]] = defaultdict(list)
        for gate in filter(self.is_gate, self):
            self._gates[gate.party].append(gate)
        self.loops = [n for n, scope in enumerate(self.dataflow.scopes) if scope.kind == "loop"]

    def __getitem__(self, address: Address) -> Block:
        return self.mailboxes[address.party].blocks[address.block]

    def __iter__(self) -> Iterator[Address]:
        for party in range(1, len(self.plan.actors) + 1):
            yield from self.of(party)

    def party_of(self, process: int) -> int:
        return self._parties.get(process, process)

    def operations_of(self, process: int) -> tuple[Operation, ...]:
        return self.plan.actors[self.party_of(process) - 1].operations

    def is_gate(self, address: Address) -> bool:
        """Whether it only sends a value on to a replica, once that has been chosen."""
        ports, block = self.mailboxes[address.party].ports, self[address]
        return block.kind is Kind.FORWARD and any(ports[port].is_route for port in block.ports)

    def choice(self, pool: Pool, chooser: int) -> Address:
        """The block that chooses for a pool, unless the driver does."""
        return next(address for address in self.of(chooser) if self[address].pool == pool.party)

    def channels_from(self, address: Address) -> list[int]:
        """Those on which a block's results leave, also by way of gates."""
        gates = [
            gate
            for gate in self._gates.get(address.party, ())
            if any(
                f.writer == address
                for n in self.taken_ports(gate)
                for f in self.feeds[gate.party, n]
            )
        ]
        operations = (one for block in (address, *gates) for _, one in self.operations(block))
        return [one.channel for one in operations if isinstance(one, Write)]

    def label(self, address: Address) -> str:
        label = self[address].label
        if self[address].kind is Kind.CHOOSE:
            return f"the choice of a {label}"
        return f"the sending of {label} to a replica" if self.is_gate(address) else label

    def of(self, party: int) -> list[Address]:
        return [Address(party, number) for number in range(len(self.mailboxes[party].blocks))]

    def at(self, party: int, position: int) -> Address:
        """The block that has this operation."""
        return Address(party, self._numbers[self.party_of(party), position])

    def operations(self, address: Address) -> list[tuple[int, Operation]]:
        """Each with its position."""
        operations = self.operations_of(address.party)
        return [(position, operations[position]) for position in self[address].operations]

    def compute(self, address: Address) -> tuple[int, Compute]:
        """With its position. An ITERATOR has none."""
        return next((at, one) for at, one in self.operations(address) if isinstance(one, Compute))

    def taken_ports(self, address: Address) -> list[int]:
        return [one.port for _, one in self.operations(address) if isinstance(one, Take)]

    def opener(self, address: Address) -> Address:
        """The block that takes a step's arguments."""
        if self[address].kind is not Kind.ADVANCE:
            return address
        (feed,) = self.feeds[address.party, self.taken_ports(address)[0]]
        return feed.writer or address

    def arguments(self, address: Address) -> list[int]:
        """The ports of a step's arguments, those of its iterators included."""
        opener, own = self.opener(address), self.mailboxes[address.party].blocks
        iterators = [one.block for _, one in self.operations(opener) if isinstance(one, Iterate)]
        return [*self.taken_ports(opener), *(own[block].ports[-1] for block in iterators)]

    def scope_name(self, scope: int) -> str:
        label = self.dataflow.scopes[scope].label
        is_numbered = scope in self.loops and len(self.loops) > 1
        return f"{label} {self.loops.index(scope) + 1}" if is_numbered else label

    def unit(self, address: Address) -> str | None:
        """What the block's index counts, if it runs more than once."""
        scope = self[address].scope
        return None if scope == ROOT else "turn" if scope in self.loops else "item"

    def position(self, address: Address, execution: int, item: int) -> str:
        unit = self.unit(address)
        return f"{f'{unit} {item} of ' if unit else ''}execution {execution}"

    def work(self, address: Address, execution: int, item: int) -> str:
        """What a step that is running is for."""
        is_batched = self[address].batch is not None
        return "a batch with " * is_batched + self.position(address, execution, item)

    def when(self, address: Address) -> str:
        """How often a block runs in one execution, and in which branch."""
        block, ports = self[address], self.mailboxes[address.party].ports
        words = "once"
        if block.kind is Kind.ADVANCE:
            words = "as a stream"
        elif unit := self.unit(address):
            words = f"for each {unit} of {self.scope_name(block.scope)}"
        if (batch := block.batch) is not None:
            words += f", in batches of up to {batch.max_size:,}"
            words += f" that wait {text.duration(batch.max_wait)}" if batch.max_wait else ""
        guards = [
            f"{'' if ports[port].wanted else 'not '}{self._tested(address.party, port)}"
            for port in block.ports
            if ports[port].wanted is not None
        ]
        return f"{words}, if {' and '.join(guards)}" if guards else words

    def _tested(self, party: int, guard: int) -> str:
        test = self.feeds[party, guard][0].writer
        assert test is not None
        labels = [self.mailboxes[test.party].ports[port].label for port in self.taken_ports(test)]
        return ", ".join(labels) or "a constant"

    def sender(self, party: int, port: int) -> str:
        """A port's value, and where it comes from."""
        parties = {feed.writer.party if feed.writer else DRIVER for feed in self.feeds[party, port]}
        others = (
            "" if parties == {party} else self.plan.party_names(sorted(map(self.party_of, parties)))
        )
        return self.mailboxes[party].ports[port].label + (others and f" from {others}")

    def receiver(self, party: int, number: int) -> str:
        """An edge's value, and where it goes."""
        edge = self.mailboxes[party].edges[number]
        if edge.channel is None:
            return edge.label
        readers = self.plan.channels[edge.channel].route.readers
        return f"{edge.label} to {self.plan.party_names(readers[:3])}{', ...' * bool(readers[3:])}"
