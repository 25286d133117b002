"""Pure passes from nodes to a checked Plan. Nothing here allocates or calls an actor.

nodes --trace--> Flow --route--> channels, groups --schedule--> Plan --check
"""

from collections.abc import Sequence

from ...channels.platform import Placement
from .check import check
from .flow import Flow
from .plan import Plan
from .route import Sizing, route
from .schedule import schedule
from .trace import Bindings, trace

__all__ = ["Bindings", "Flow", "Plan", "Sizing", "make_plan", "trace"]


def make_plan(flow: Flow, placements: Sequence[Placement], sizing: Sizing) -> Plan:
    """`placements` has the driver's, then each actor's."""
    plan = schedule(flow, route(flow, placements, sizing))
    check(plan)
    return plan
