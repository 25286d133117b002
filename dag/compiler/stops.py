"""Says which blocks of an unordered graph stop, when a step fails or a reader leaves its stream."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .flow import DRIVER
from .mailbox import ROOT

#: A party and one of its blocks, or DRIVER and one of its ports.
Address: TypeAlias = tuple[int, int]
#: The party of an exit that is the cond scope of that number.
COND = -1
#: An exit that stays to the end of its stream, since a step runs there for its side effect.
STAYS = (-2, 0)


class Abort(NamedTuple):
    #: By party, the blocks that go on. All others are cancelled.
    survivors: dict[int, tuple[int, ...]]
    #: Those of the survivors that stop at the index of the failed item.
    limited: dict[int, tuple[int, ...]]
    #: The driver's ports whose writers survive.
    ports: frozenset[int]


@dataclass
class ScopeStops:
    """One scope's blocks, and its relations to other scopes."""

    blocks: list[Address] = field(default_factory=list)
    #: The blocks of the execution's own scope that start it.
    openers: list[Address] = field(default_factory=list)
    #: Where its items go out of it. It closes when all of these have left.
    exits: set[Address] = field(default_factory=set)
    #: The exits of other scopes that leave when it closes.
    entries: list[Address] = field(default_factory=list)
    #: For a cond scope, the scopes that it chooses between.
    sources: list[int] = field(default_factory=list)
    #: The scopes whose items are made from its items.
    children: list[int] = field(default_factory=list)
    #: The steps that take it as an iterator.
    owners: list[Address] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Stops:
    scopes: list[ScopeStops]
    #: For each block and each of the driver's ports.
    scope_of: Mapping[Address, int]
    #: For the same, the blocks that it cannot run without.
    needs: Mapping[Address, list[Address]]
    #: For each ADVANCE, its OPEN or EACH, which is not among its `needs`.
    openers: Mapping[Address, Address]
    #: The exits that leave with a CHOOSE.
    behind: Mapping[Address, list[Address]]

    def __post_init__(self) -> None:
        self._aborts = {ROOT: Abort({}, {}, frozenset())}
        self._leaves: dict[Address, list[int]] = defaultdict(list)
        for number, scope in enumerate(self.scopes):
            for exit in scope.exits:
                self._leaves[exit].append(number)

    def after_failure(self, party: int, block: int) -> Abort:
        """What must go on, for the items before a failed one to arrive."""
        scope = self.scope_of[party, block]
        if scope not in self._aborts:
            self._aborts[scope] = self._abort(scope)
        return self._aborts[scope]

    def after_leaving(self, left: set[Any], exit: Address) -> dict[int, tuple[int, ...]]:
        """By party, the blocks to close. `left` starts empty in each execution, and is updated."""
        closing: list[Address] = []
        leaving = [exit]
        for one in leaving:
            if one in left:
                continue
            left.add(one)
            leaving += self.behind.get(one, ())
            if one[0] > DRIVER:
                closing.append(one)
            for number in self._leaves.get(one, ()):
                scope = self.scopes[number]
                if scope.exits <= left:
                    closing += [*scope.blocks, *scope.openers]
                    leaving += scope.entries
        return _by_party(closing)

    def _abort(self, failed: int) -> Abort:
        stopped = _closure([failed], lambda number: self.scopes[number].sources)
        going = _closure(stopped, lambda number: self.scopes[number].children)

        def needs(block: Address) -> list[Address]:
            if block in self.openers and self.scope_of[block] not in stopped:
                return [*self.needs[block], self.openers[block]]
            return self.needs[block]

        scopes = [self.scopes[number] for number in going]
        survivors = _closure([b for scope in scopes for b in (*scope.blocks, *scope.owners)], needs)
        ports = frozenset(
            port
            for (party, port), scope in self.scope_of.items()
            if party == DRIVER
            if scope in going or all(writer in survivors for writer in self.needs[party, port])
        )
        limited = [block for number in stopped for block in self.scopes[number].blocks]
        return Abort(_by_party(survivors), _by_party(limited), ports)


def _closure(first: Iterable[Any], neighbours: Any) -> set[Any]:
    found = set(first)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _by_party(blocks: Iterable[Address]) -> dict[int, tuple[int, ...]]:
    found = defaultdict(list)
    for party, block in sorted(set(blocks)):
        found[party].append(block)
    return {party: tuple(own) for party, own in found.items()}
