"""The plan, for people: where each value goes and why, and what each actor does, in order."""

from collections.abc import Iterator

from .. import text
from ..compiler.flow import DRIVER
from ..compiler.mailbox import Iterate, Lag, Put, Take
from ..compiler.plan import ChannelPlan, Plan, Read, Write
from .blocks import Address, Blocks
from .places import Places, crossings_of, name_of, processes_of, title_of, transport_of
from .snapshot import channels_of, depth_of

_LAGS = {Lag.SAME_ITEM: "", Lag.PREVIOUS_ITEM: "the previous item of ", Lag.END: "the end of "}


def explain(plan: Plan, places: Places, stream_buffer_items: int = 0) -> str:
    blocks = None if plan.dataflow is None else Blocks(plan)
    rows = [("edge", "from", "to", "transport", "depth", "why")]
    for channel in channels_of(plan):
        route = channel.route
        for reader in route.readers:
            ends = channel.label, plan.party_name(route.writer), plan.party_name(reader)
            depth = str(depth_of(plan, channel, stream_buffer_items))
            way = transport_of(plan, places, channel, reader), depth
            rows.append((*ends, *way, reason_for(plan, places, channel, reader)))
    order = "ordered, since it has no stream, loop or branch: executions run in turn"
    if plan.dataflow is not None:
        order = f"unordered, since {plan.dataflow.reason}: executions overlap and overtake"
    lines = [
        f"the graph is {order}",
        f"driver (pid {places[DRIVER].pid} on {places[DRIVER].host})",
        "",
    ]
    lines += text.table(rows, numeric=(4,))
    if plan.groups:
        lines.append("")
    for group in plan.groups:
        lines.append(f"group {group.id}: {group.name} of {plan.party_names(group.members)}")
    if blocks is not None and (constructs := list(_constructs(blocks))):
        lines += ["", *constructs]
    for party in range(1, len(plan.actors) + 1):
        lines += ["", *_heading(plan, places, party)]
        schedule = _schedule(plan, party) if blocks is None else _block_schedule(blocks, party)
        lines += [f"  {line}" for line in schedule]
    return "\n".join(map(text.printable, lines))


def _heading(plan: Plan, places: Places, party: int) -> Iterator[str]:
    if plan.dataflow is not None and (pool := plan.dataflow.pool_of(party)) is not None:
        how = "by key" if pool.is_keyed else "by load"
        unit = "item" if pool.takes_items else "execution"
        limit = f", and gives it up to {pool.limit:,} calls at once" if pool.limit else ""
        choice = f"{plan.party_name(pool.chooser)} chooses one {how} for each {unit}{limit}"
        yield f"{title_of(plan, places, party)}: {choice}"
    for process in processes_of(plan, places, party):
        place = places[process]
        yield f"{name_of(plan, places, process)} (pid {place.pid} on {place.host})"


def reason_for(plan: Plan, places: Places, channel: ChannelPlan, reader: int) -> str:
    writer, transport = channel.route.writer, transport_of(plan, places, channel, reader)
    reasons = [channel.reasons[reader]] if reader in channel.reasons else []
    if not reasons and DRIVER not in (writer, reader):
        reasons.append("no tensor hint")
    is_remote, *is_mixed = crossings_of(plan, places, channel, reader)
    if is_mixed:
        reasons.append("by each replica's host")
    elif transport == "shared memory":
        reasons.append("same host")
    elif transport == "TCP" or (transport in ("CPUCommunicator", "Gloo") and is_remote):
        reasons.append("different hosts")
    return "; ".join(reasons)


def _schedule(plan: Plan, party: int) -> Iterator[str]:
    """A value is known by its slot, as %2."""
    actor = plan.actors[party - 1]
    if actor.constants:
        yield f"CONSTANT {', '.join(map('%{}'.format, actor.constants))}"
    for operation in actor.operations:
        if isinstance(operation, (Read, Write)):
            channel, verb = plan.channels[operation.channel], type(operation).__name__.upper()
            if isinstance(operation, Read):
                peers = f"<- {channel.label} from {plan.party_name(channel.route.writer)}"
            else:
                peers = f"-> {plan.party_names(channel.route.readers)}"
            yield f"{verb:8} %{operation.slot} {peers}"
        else:
            yield str(operation)


def _constructs(blocks: Blocks) -> Iterator[str]:
    plan = blocks.plan
    for number, scope in enumerate(blocks.dataflow.scopes):
        if scope.kind == "loop":
            limits = ("max_active", scope.max_active), ("max_turns", scope.max_turns)
            words = "".join(f", {name}={limit}" for name, limit in limits if limit is not None)
            yield f"loop: {blocks.scope_name(number)} on {plan.party_names(scope.parties)}{words}"
        elif scope.kind != "execution":
            yield f"stream: {scope.label}"
    for joint in blocks.dataflow.joints:
        yield f"reserved together: {plan.party_names(joint.parties)}, for {joint.label}"


def _block_schedule(blocks: Blocks, party: int) -> Iterator[str]:
    """A block runs whenever it has its values. Each numbers its slots on its own."""
    mailbox = blocks.mailboxes[party]
    for address in blocks.of(party):
        block, taken = blocks[address], blocks.taken_ports(address)
        if not block.operations and block.pool is None:
            continue
        yield f"{blocks.label(address)}, {blocks.when(address)}"
        for port in block.ports:
            if port not in taken and mailbox.ports[port].wanted is None:
                yield f"  AFTER    {blocks.sender(party, port)}"
        for number, lag in block.follows:
            yield f"  AFTER    {_LAGS[lag]}{mailbox.blocks[number].label}"
        if block.constants:
            yield f"  CONSTANT {', '.join(map('%{}'.format, block.constants))}"
        for _, one in blocks.operations(address):
            if isinstance(one, Take):
                yield f"  READ     %{one.slot} <- {blocks.sender(party, one.port)}"
            elif isinstance(one, Iterate):
                port = blocks[Address(party, one.block)].ports[-1]
                yield f"  ITERATE  %{one.slot} <- {blocks.sender(party, port)}"
            elif isinstance(one, Put):
                verb = "COPY" if one.copies else "KEEP"
                yield f"  {verb:8} %{one.slot} as {mailbox.edges[one.edge].label}"
            elif isinstance(one, Write):
                readers = blocks.plan.channels[one.channel].route.readers
                yield f"  WRITE    %{one.slot} -> {blocks.plan.party_names(readers)}"
            else:
                yield f"  {one}"
