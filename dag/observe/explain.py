"""The plan, for people: where each value goes and why, and what each actor does, in order."""

from collections.abc import Iterator, Mapping

from .. import text
from ..compiler.flow import DRIVER
from ..compiler.plan import ChannelPlan, Plan, Read, Write
from .snapshot import Place


def explain(plan: Plan, places: Mapping[int, Place]) -> str:
    rows = [("edge", "from", "to", "transport", "depth", "why")]
    for channel in plan.edges():
        route = channel.route
        for reader in route.readers:
            ends = channel.label, plan.party_name(route.writer), plan.party_name(reader)
            way = plan.transport(channel, reader), str(route.capacity)
            rows.append((*ends, *way, reason_for(plan, channel, reader)))
    lines = [f"driver (pid {places[DRIVER].pid} on {places[DRIVER].host})", ""]
    lines += text.table(rows, numeric=(4,))
    if plan.groups:
        lines.append("")
    for group in plan.groups:
        lines.append(f"group {group.id}: {group.name} of {plan.party_names(group.members)}")
    for party in range(1, len(plan.actors) + 1):
        host, pid = places[party]
        lines += ["", f"{plan.party_name(party)} (pid {pid} on {host})"]
        lines += [f"  {line}" for line in _schedule(plan, party)]
    return "\n".join(map(text.printable, lines))


def reason_for(plan: Plan, channel: ChannelPlan, reader: int) -> str:
    writer, transport = channel.route.writer, plan.transport(channel, reader)
    reasons = [channel.reasons[reader]] if reader in channel.reasons else []
    if not reasons and DRIVER not in (writer, reader):
        reasons.append("no tensor hint")
    is_remote = plan.is_remote(channel, reader)
    if transport == "shared memory":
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
