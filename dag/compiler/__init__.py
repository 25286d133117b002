"""Pure passes from nodes to a checked Plan. Nothing here allocates or calls an actor.

nodes --trace--> Flow --route--> channels, groups --schedule--> Plan --check

An unordered graph shares `route`, and has its other passes in `unordered`.
"""

from collections.abc import Sequence

from ...channels.platform import Placement
from .bindings import Bindings
from .check import check
from .flow import Flow
from .plan import Plan
from .route import Sizing, route
from .schedule import schedule
from .trace import trace
from .unordered import UnorderedFlow, lay_out

__all__ = ["Bindings", "Flow", "Plan", "Sizing", "make_plan", "trace"]


def make_plan(flow: Flow, placements: Sequence[Placement], sizing: Sizing) -> Plan:
    """`placements` has the driver's, then each actor's."""
    routing = route(flow, placements, sizing)
    if isinstance(flow, UnorderedFlow):
        return lay_out(flow, routing, placements)
    plan = schedule(flow, routing)
    check(plan)
    return plan
