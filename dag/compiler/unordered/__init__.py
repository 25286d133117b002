"""The passes for a graph whose executions overlap and overtake each other.

nodes --lower--> tasks --place, sequence, check--> UnorderedFlow --route, lay out--> Plan
"""

from .flow import UnorderedFlow, trace_unordered, why_unordered
from .layout import lay_out

__all__ = ["UnorderedFlow", "lay_out", "trace_unordered", "why_unordered"]
