"""Surveys a running graph: it asks each actor, and looks from outside at those that are silent."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...channels.host import Placement
from ...channels.shm._core import Ledger, RingReader
from ..compiler.flow import DRIVER
from ..compiler.plan import Plan
from ..observe.readings import MeterFile, Reading, Tally, peek
from ..observe.stats import GraphStats, stats_of
from ..observe.status import GraphStatus, blame, status_of
from ..observe.survey import Place, Sighting, Survey
from . import protocol
from .inquiries import Inquiries

#: How long an actor gets to answer.
ANSWER_SECONDS = 0.5
#: A time-out is raised this much late at least, if an actor is silent, and a quarter late at most.
_HASTY_SECONDS = 0.05
_MOST_SPIED = 5

#: Runs a function on each of these actors' hosts, with its arguments. None where that fails.
CallBeside = Callable[[Callable[..., Any], Sequence[tuple[Placement, tuple[Any, ...]]]], list[Any]]

_logger = logging.getLogger("tensorwire")


class Observer:
    """For any thread. Nothing here waits for an actor without a deadline."""

    def __init__(
        self,
        plan: Plan,
        placements: Sequence[Placement],
        ledger: Ledger,
        results: Mapping[int, RingReader],
        call_beside: CallBeside,
    ) -> None:
        """`placements` is by party."""
        self.plan = plan
        self.places = {party: Place(at.address, at.pid) for party, at in enumerate(placements)}
        self._placements = placements
        self._ledger = ledger
        self._results = results
        self._call_beside = call_beside
        self._baseline: Survey | None = None
        # The supervisor and the launcher fill these in.
        self.inquiries = Inquiries({})
        self.meters: dict[int, MeterFile] = {}
        #: Each actor's last words: the time, its meter, and what it had recorded.
        self.farewells: dict[int, list[Any]] = {}
        self.ending: Callable[[], BaseException] | None = None
        self.dead: frozenset[int] = frozenset()

    def status(self) -> GraphStatus:
        return status_of(self._survey(ANSWER_SECONDS, has_stacks=True, goes_far=True))

    def stats(self, reset: bool) -> GraphStats:
        survey = self._survey(ANSWER_SECONDS, has_stacks=False, goes_far=True)
        stats = stats_of(survey, self._baseline)
        if reset:
            self._baseline = survey
        return stats

    def blame(self, execution: int | None, waited: float | None) -> str:
        """For a time-out's message. A caller who only polls does not pay for it."""
        if not waited or os.getpid() != self.places[DRIVER].pid:
            return ""
        try:
            seconds = min(max(waited / 4, _HASTY_SECONDS), ANSWER_SECONDS)
            return blame(status_of(self._survey(seconds, True, goes_far=False), execution))
        except Exception:  # the time-out itself must still be raised
            _logger.exception("could not find what holds up a compiled graph")
            return ""

    def _survey(self, seconds: float, has_stacks: bool, goes_far: bool) -> Survey:
        parties = range(1, len(self.plan.actors) + 1)
        submitted, sightings = self._ledger.submitted, {}
        for party, answer in self.inquiries.ask([protocol.STATUS, has_stacks], seconds).items():
            now, meter, stack, elsewhere = answer.body
            other = None if elsewhere is None else (elsewhere[0], elsewhere[1])
            sightings[party] = Sighting(Reading.parse(now, meter), True, False, stack, other)
        for party, (now, meter, _) in self.farewells.copy().items():
            sightings[party] = Sighting(Reading.parse(now, meter))
        silent = [party for party in parties if party not in sightings]
        sightings |= self._peek(silent, goes_far and self.ending is None, has_stacks and goes_far)
        if os.getpid() == self.places[DRIVER].pid:
            self._ledger.collect()
        results = {
            channel: Tally(
                ring.received, 0, 0, ring.received_bytes, ring.queued_sum, ring.queued_peak
            )
            for channel, ring in self._results.items()
        }
        completed, ending = self._ledger.completed, self.ending
        return Survey(
            plan=self.plan,
            places=self.places,
            sightings={party: sightings.get(party, Sighting()) for party in parties},
            submitted=max(submitted, completed),
            completed=completed,
            results=results,
            ending=None if ending is None else str(ending()).strip().partition("\n")[0],
            dead=self.dead,
        )

    def _peek(self, silent: Sequence[int], goes_far: bool, spies: bool) -> dict[int, Sighting]:
        by_host: dict[int, list[int]] = defaultdict(list)
        for party in silent:
            if party in self.meters:
                by_host[self.plan.hosts[party]].append(party)
        spies = spies and len(silent) <= _MOST_SPIED
        near = by_host.pop(self.plan.hosts[DRIVER], [])
        groups, found = [near], [peek([self.meters[party] for party in near], spies)]
        if goes_far and by_host:
            groups += by_host.values()
            calls = [
                (self._placements[own[0]], ([self.meters[p] for p in own], spies))
                for own in groups[1:]
            ]
            found += self._call_beside(peek, calls)
        return {
            party: Sighting(Reading.parse(seen[0], seen[1]), False, seen[2], seen[3])
            for own, peeked in zip(groups, found, strict=True)
            for party, seen in zip(own, peeked or (), strict=False)
            if seen is not None
        }
