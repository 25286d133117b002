"""Puts the steps and the blocking transfers in one order, which every actor then follows.

Whatever waits for a peer takes one place in that order: a send with its receives, and all members
of a collective. So the earliest unfinished thing can always go on, and nothing deadlocks.

Any such order is safe, but most make actors wait for each other needlessly. This one comes from
running the graph with every step taking one tick. A transfer goes at the tick when its value is
made, where its sender and its receivers are all between two steps.
"""

from typing import NamedTuple

from ...channels.transport.device.types import CommunicatorType
from .flow import INPUT, Flow, Value
from .plan import ChannelPlan
from .route import Routing


class Transfer(NamedTuple):
    value: Value
    channel: ChannelPlan


def timeline(flow: Flow, routing: Routing) -> list[int | Transfer]:
    """Steps are given by their index."""
    transfers = [
        Transfer(value, channel)
        for value, channels in routing.by_value.items()
        for channel in channels
        if isinstance(channel.type, CommunicatorType)
    ]
    if not transfers:
        return list(range(len(flow.steps)))
    starts, depths = _earliest(flow)
    # Within a tick, upstream goes first: a stage's next input is then on its way during its step.
    places: list[tuple[tuple[int, ...], int | Transfer]] = [
        ((starts[t.value.step] + 1, 0, depths[t.value.step], t.channel.route.id), t)
        for t in transfers
    ]
    places += [((start, 1, 0, index), index) for index, start in enumerate(starts)]
    return [event for _, event in sorted(places, key=lambda place: place[0])]


def _earliest(flow: Flow) -> tuple[list[int], list[int]]:
    """For each step, its first possible tick, and its longest path of data from the input."""
    starts: list[int] = []
    depths: list[int] = []
    free_at = [0] * (len(flow.actors) + 1)
    while len(starts) < len(flow.steps):
        first = flow.steps[len(starts)]
        size = 1 if first.collective is None else len(first.collective.members)
        together = flow.steps[len(starts) : len(starts) + size]
        sources = [
            operand.step
            for step in together
            for operand in step.operands()
            if type(operand) is Value and operand.step != INPUT
        ]
        start = max(
            [*(free_at[step.party] for step in together), *(starts[s] + 1 for s in sources)]
        )
        depth = max((depths[source] + 1 for source in sources), default=0)
        for step in together:
            starts.append(start)
            depths.append(depth)
            free_at[step.party] = start + 1
    return starts, depths
