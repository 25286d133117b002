"""Tells a compile whose actors cannot start which graphs hold their resources.

Running a notebook's cell again is the usual cause: its variable holds the old graph, and so the old
actors, until the new `compile` returns.
"""

import gc
import logging
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from ray.exceptions import RayError

from ..errors import ResourcesHeldError
from ..nodes.regions import users_line
from ..runtime.driver import notebooks
from ..runtime.driver.shortages import UNIT, Claim, scarce_resources, total_of
from . import resources

#: Time for Ray to hear of the actors that were just created or killed.
FIRST_LOOK_SECONDS = 0.5
#: What Ray adds to the name of a resource in a placement group.
_GROUP_SUFFIX = re.compile(r"_group_(\d+_)?[0-9a-f]+$")

_logger = logging.getLogger("tensorwire")


class Graph(Protocol):
    _is_compiled: bool

    @property
    def name(self) -> str: ...

    def _held_actors(self) -> list[Any]: ...


class _Shortage(NamedTuple):
    description: str
    #: The graphs that have a part in it.
    holders: list["HolderWatch"]


#: Not a WeakSet, which one thread cannot read while another adds to it.
_watches: dict[int, "weakref.ref[HolderWatch]"] = {}


class HolderWatch:
    """One for each graph. Make it on the thread that calls `compile`."""

    def __init__(self, graph: Graph, is_awaited: bool) -> None:
        self._graph = weakref.ref(graph)
        cell = notebooks.running_cell()
        self._origin = cell.line if cell else users_line()
        is_main = threading.current_thread() is threading.main_thread()
        #: Otherwise the program runs on, and may be about to tear the old graph down.
        self._blocks_program = bool(cell and cell.is_waiting) or (is_main and not is_awaited)
        self._began = time.monotonic()
        self._next_look, self._has_collected, self._has_warned = FIRST_LOOK_SECONDS, False, False
        # A callback in Python could swallow a Ctrl-C.
        _watches[id(self)] = weakref.ref(self, partial(_watches.pop, id(self)))

    def check(self) -> None:
        """While actors are awaited. Raises ResourcesHeldError if the wait could never end."""
        graph, waited = self._graph(), time.monotonic() - self._began
        if graph is None or graph._is_compiled or waited < self._next_look or self._has_warned:
            return
        self._next_look = waited + max(FIRST_LOOK_SECONDS, waited / 4)
        with suppress(RayError):  # the GCS is restarting, or Ray was shut down
            if self._blocks_program:  # else a collection would hold up its other work
                self._free_garbage()
            if self._others() and not resources.may_grow() and (shortage := self._shortage(())):
                self._report(shortage)

    def describe(self) -> str | None:
        """Who holds what the awaited actors need, be it a graph or any other actor."""
        with suppress(RayError):
            if self._waiting() and (shortage := self._shortage(resources.living_actors())):
                return shortage.description
        return None

    def _free_garbage(self) -> None:
        """A graph in a reference cycle, and a compile that failed, still hold their actors."""
        if not self._has_collected and self._waiting():
            self._has_collected = True
            notebooks.clear_last_traceback(through_module=f"{__package__}.cluster")
            gc.collect()

    def _actor_ids(self) -> set[str]:
        graph = self._graph()
        return set() if graph is None else {a._actor_id.hex() for a in graph._held_actors()}

    def _waiting(self) -> bool:
        return any(claim.node is None for claim in resources.claims_of(self._actor_ids()).values())

    def _others(self) -> dict["HolderWatch", set[str]]:
        """The graphs that hold actors which this one does not use, with those actors."""
        own, found = self._actor_ids(), {}
        for reference in _watches.copy().values():
            if (watch := reference()) and (graph := watch._graph()) and graph._is_compiled:
                found[watch] = watch._actor_ids() - own
        return {watch: actor_ids for watch, actor_ids in found.items() if actor_ids}

    def _shortage(self, more_actors: Collection[str]) -> _Shortage | None:
        """That which the other graphs' actors cause, together with `more_actors`."""
        own, graphs = resources.claims_of(self._actor_ids()), self._others()
        if not (waiting := [claim for claim in own.values() if claim.node is None]):
            return None
        claims = resources.claims_of(set(more_actors).union(*graphs.values()) - own.keys())
        scarce = scarce_resources(resources.node_totals(), own.values(), claims.values())
        if not scarce:
            return None
        claims = {i: one for i, one in claims.items() if one.node and scarce & one.amounts.keys()}
        parts, holders = [], []
        for watch, actor_ids in graphs.items():
            if (held := [claims[i] for i in actor_ids if i in claims]) and (old := watch._graph()):
                holders.append(watch)
                name = f"the graph {old.name!r}, compiled at {watch._origin},"
                parts.append(f"{name} holds {_amounts(held, scarce)}")
        if rest := [claims[i] for i in set(claims).difference(*graphs.values())]:
            parts.append(f"other actors ({_classes(rest)}) hold {_amounts(rest, scarce)}")
        waiting = [claim for claim in waiting if scarce & claim.amounts.keys()]
        needs = f"the new actors ({_classes(waiting)}) need {_amounts(waiting, scarce)}"
        return _Shortage(f"{needs}, but {' and '.join(parts)}", holders)

    def _report(self, shortage: _Shortage) -> None:
        """No variable may have an old graph or the error, as the traceback would keep them."""
        if not (calls := self._teardown_calls(shortage.holders)):
            return
        if self._blocks_program:
            raise _error(shortage, calls)
        self._has_warned = True
        words = "The compile at %s waits for another graph to be torn down: %s."
        _logger.warning(words, self._origin, shortage.description)

    def _teardown_calls(self, holders: list["HolderWatch"]) -> list[str]:
        own, graphs = self._actor_ids(), ((watch, watch._graph()) for watch in holders)
        return [_teardown_call(old, watch._actor_ids() & own) for watch, old in graphs if old]


def _error(shortage: _Shortage, calls: list[str]) -> ResourcesHeldError:
    error = ResourcesHeldError(
        f"compile would wait forever: {shortage.description}. Run {' and '.join(calls)}, "
        "and then compile again"
    )
    error._graphs = [watch._graph for watch in shortage.holders]
    return error


def _teardown_call(graph: Graph, shared_actors: Collection[str]) -> str:
    call = "teardown()" if shared_actors else "teardown(kill_actors=True)"
    if variable := notebooks.variable_of(graph):
        return f"`{variable}.{call}`"
    return f"`{call}` on {graph.name!r}, which is in this error's `graphs`"


def _classes(claims: Collection[Claim]) -> str:
    counts = Counter(claim.class_name for claim in claims)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def _amounts(claims: Collection[Claim], names: Collection[str]) -> str:
    """A placement group's resource has two names, and it has a resource that is Ray's own."""
    totals = sorted(total_of(claims).items(), key=lambda item: item[1])
    shown = {_GROUP_SUFFIX.sub("", name): units for name, units in totals if name in names}
    shown.pop("bundle", None)
    return " and ".join(f"{units / UNIT:.12g} {name}" for name, units in sorted(shown.items()))
