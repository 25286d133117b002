"""Sketches a compiled unordered graph. Blocks that only pass a value on get no box."""

from collections.abc import Iterator

from ..compiler import mailbox
from ..compiler.flow import DRIVER, Flow
from ..compiler.plan import CollectiveOp, Plan
from ..nodes.inputs import label_of
from ..nodes.patterns import leaves
from .blocks import Address, Blocks, Feed
from .explain import reason_for
from .places import Places, transport_of
from .sketch import (
    LOCAL,
    NEXT_TURN,
    STREAM,
    Arrow,
    Box,
    Kind,
    Sketch,
    actors_in,
    branch_name,
    collective_label,
    note_of,
)
from .snapshot import depth_of

_Block = mailbox.Kind
#: Their readers' arrows come from where their own values do.
_PASSED_THROUGH = _Block.TEST, _Block.FORWARD, _Block.ITERATOR, _Block.KEY


def sketch_blocks(
    flow: Flow, plan: Plan, places: Places, has_details: bool, stream_buffer_items: int
) -> Sketch:
    return _BlockSketcher(plan, places, has_details, stream_buffer_items).sketch(flow)


class _BlockSketcher:
    def __init__(
        self, plan: Plan, places: Places, has_details: bool, stream_buffer_items: int
    ) -> None:
        self._plan, self._places, self._blocks = plan, places, Blocks(plan)
        self._has_details, self._stream_buffer_items = has_details, stream_buffer_items
        self._actors, driver_host = actors_in(plan, places)
        self._sketch = Sketch(driver_host=driver_host)
        self._boxes: dict[Address, int] = {}
        self._inputs: dict[str, int] = {}
        sent = self._blocks.mailboxes[DRIVER].edges
        inputs = {*plan.driver.inputs.values(), *plan.driver.sent}
        #: The driver's channels for an execution's start, and for routes.
        self._without_value = {edge.channel for edge in sent} - inputs

    def sketch(self, flow: Flow) -> Sketch:
        for key in (*self._plan.driver.inputs, *self._plan.driver.echoes, *self._plan.driver.keys):
            if (label := label_of(key)) not in self._inputs:
                self._inputs[label] = self._sketch.add(Box(Kind.INPUT, label))
        numbers = {party: iter(self._blocks.of(party)) for party in self._actors}
        addresses = [next(numbers[step.party]) for step in flow.steps]
        for address, step in zip(addresses, flow.steps, strict=True):
            first = address if step.collective is None else addresses[step.collective.first]
            if first != address:
                self._boxes[address] = self._boxes[first]
            else:
                self._add_box(address)
        for address, box in self._boxes.items():
            for arrow in self._arriving(address):
                if arrow.source != box or arrow.role == NEXT_TURN:
                    self._sketch.connect(arrow._replace(target=box))
        self._add_choices()
        self._add_outputs()
        return self._sketch

    def _add_box(self, address: Address) -> None:
        """A generator, an `each`, a `collect` and a `last` are two blocks with one box."""
        blocks, block = self._blocks, self._blocks[address]
        is_choice = block.kind is _Block.FORWARD and block.label.partition("[")[0] == "cond"
        has_box = is_choice and not blocks.is_gate(address)
        if block.kind in (*_PASSED_THROUGH, _Block.ENTER, _Block.CHOOSE) and not has_box:
            return
        first = blocks.opener(address)
        if block.kind is _Block.EMIT:
            first = Address(address.party, block.follows[0][0])
        if first != address:
            if first in self._boxes:
                self._boxes[address] = self._boxes[first]
            return
        unit, call = blocks.unit(address), blocks.compute(address)[1]
        note = ""
        if unit and block.kind in (_Block.CALL, _Block.OPEN):
            note = "each item" if block.loop is None else "each turn"
        note = note_of(note, block.batch)
        box = Box(Kind.STEP, block.label, self._actors[address.party], note=note)
        if isinstance(call, CollectiveOp):
            label = collective_label(block.label, call.method, self._actors[call.root])
            box = Box(Kind.COLLECTIVE, label, None, self._plan.groups[call.group].short_name, note)
        elif block.kind is _Block.REPEAT:
            box = box._replace(
                kind=Kind.CONSTRUCT, label=f"{blocks.scope_name(block.scope)}.repeat"
            )
        elif block.kind not in (_Block.CALL, _Block.OPEN):
            box = box._replace(kind=Kind.CONSTRUCT)
        self._boxes[address] = self._sketch.add(box)

    def _arriving(self, address: Address) -> Iterator[Arrow]:
        """Their targets are left to the caller."""
        blocks, block = self._blocks, self._blocks[address]
        if block.kind is _Block.ADVANCE:
            return
        ports, arguments = blocks.mailboxes[address.party].ports, blocks.arguments(address)
        guards = [port for port in block.ports if ports[port].wanted is not None]
        for port in guards:
            role = branch_name(bool(ports[port].wanted))
            yield from (arrow._replace(role=role) for arrow in self._to_port(address.party, port))
        for port in arguments:
            for arrow in self._to_port(address.party, port):
                if block.kind is _Block.REPEAT:
                    arrow = arrow._replace(role="until")
                elif port not in block.ports:
                    arrow = arrow._replace(role="iterator")
                elif arrow.role == STREAM and self._is_in_loop(port, address):
                    arrow = arrow._replace(role="")
                yield arrow
        for port in sorted(set(block.ports).difference(guards, arguments)):
            for arrow in self._to_port(address.party, port):
                yield arrow._replace(is_after=True, role="", part="")

    def _is_in_loop(self, port: int, reader: Address) -> bool:
        writers = [feed.writer for feed in self._blocks.feeds[reader.party, port] if feed.writer]
        loop = self._blocks[reader].loop
        return loop is not None and any(self._blocks[one].loop == loop for one in writers)

    def _to_port(self, party: int, port: int, seen: tuple[Address, ...] = ()) -> Iterator[Arrow]:
        """`seen` has the blocks passed so far, as state may go from turn to turn unchanged."""
        for feed in self._blocks.feeds[party, port]:
            for arrow in self._from(feed, seen):
                if feed.edge.channel is not None:
                    arrow = self._over(arrow, feed.edge.channel, party)
                is_stream = feed.edge.is_stream and not (
                    feed.writer and self._blocks.is_gate(feed.writer)
                )
                if feed.offset or (is_stream and not arrow.role):
                    arrow = arrow._replace(role=NEXT_TURN if feed.offset else STREAM)
                yield arrow

    def _from(self, feed: Feed, seen: tuple[Address, ...]) -> Iterator[Arrow]:
        writer, label = feed.writer, feed.edge.label
        if writer is None:
            if feed.edge.channel not in self._without_value:
                yield Arrow(self._inputs[label], 0)
            return
        block = self._blocks[writer]
        if block.kind in (_Block.ENTER, _Block.REPEAT, _Block.CHOOSE) or writer in seen:
            return
        if writer in self._boxes:
            part = label.removeprefix(block.label) if label.startswith(f"{block.label}[") else ""
            source = self._boxes[writer]
            yield Arrow(source, 0, part, transport=self._sketch.boxes[source].communicator or LOCAL)
            return
        if block.kind is _Block.EMIT:  # the end of a stream that has no box of its own
            writer = Address(writer.party, block.follows[0][0])
        for port in self._blocks[writer].ports:
            if self._blocks.mailboxes[writer.party].ports[port].wanted is None:
                yield from self._to_port(writer.party, port, (*seen, writer))

    def _over(self, arrow: Arrow, number: int, reader: int) -> Arrow:
        plan, channel = self._plan, self._plan.channels[number]
        arrow = arrow._replace(transport=transport_of(plan, self._places, channel, reader))
        if not self._has_details:
            return arrow
        why = filter(None, reason_for(plan, self._places, channel, reader).split("; "))
        depth = depth_of(plan, channel, self._stream_buffer_items)
        return arrow._replace(details=(f"depth {depth}", *why))

    def _add_choices(self) -> None:
        """A pool's key, and the tests of its branches, lead to its first step."""
        blocks, inputs = self._blocks, iter(self._plan.driver.keys)
        for pool in blocks.dataflow.pools:
            arrows: list[Arrow] = []
            if pool.chooser != DRIVER:
                ports = blocks.mailboxes[pool.chooser].ports
                own = blocks[blocks.choice(pool, pool.chooser)].ports
                roles = {n: branch_name(w) for n in own if (w := ports[n].wanted) is not None}
                for port, role in (roles | ({own[-1]: "key"} if pool.is_keyed else {})).items():
                    arrows += [one._replace(role=role) for one in self._to_port(pool.chooser, port)]
            elif pool.is_keyed:
                arrows = [Arrow(self._inputs[label_of(next(inputs))], 0, role="key")]
            box = next(box for address, box in self._boxes.items() if address.party == pool.party)
            for arrow in arrows:
                self._sketch.connect(Arrow(arrow.source, box, arrow.part, role=arrow.role))

    def _add_outputs(self) -> None:
        driver, ports = self._plan.driver, len(self._blocks.mailboxes[DRIVER].ports)
        for index, output in enumerate(driver.outputs):
            label = f"output[{index}]" if driver.is_multi_output else "output"
            box = self._sketch.add(Box(Kind.OUTPUT, label))
            for leaf in leaves([output]):
                if leaf < ports:
                    for arrow in self._to_port(DRIVER, leaf):
                        self._sketch.connect(arrow._replace(target=box))
                elif leaf - ports < len(driver.echoes):
                    echo = self._inputs[label_of(driver.echoes[leaf - ports])]
                    self._sketch.connect(Arrow(echo, box))
