"""A reader's side of one version: choosing it, waiting for it, and taking it."""

import _thread
import mmap
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._native._core import copy_arrays
from ..arguments import Deadline
from ..control.descriptors import Descriptor, naming_limits
from ..errors import ChannelTimeoutError, MismatchError, VersionGoneError
from ..interrupts import is_interrupt
from ..waiting import SlowWait
from . import origin as words
from .boards import Board, ListedSegment, ListedVersion
from .buffers import Buffer
from .copies import Move, Step, from_segments
from .dtypes import as_tensor
from .fetcher import find
from .layouts import CACHED
from .member import Member, Waiting
from .plans import (
    Layouts,
    Piece,
    Wants,
    check_covered,
    check_targets,
    entries_of,
    everything_in,
    locate,
)
from .states import Outline, flatten, nest

#: Whatever the timeout, a call waits this long to join, or for a board that is known to be coming.
#: After that, it makes do with the board that it has.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Choice:
    version: int | None
    newer_than: int | None
    timeout: float | None

    def allows(self, number: int) -> bool:
        is_newer = self.newer_than is None or number > self.newer_than
        return is_newer and self.version in (None, number)

    def __str__(self) -> str:
        if self.version is not None:
            return f"version {self.version}"
        return (
            "a first version" if self.newer_than is None else f"a version after {self.newer_than}"
        )


class Leased(NamedTuple):
    version: ListedVersion
    pieces: list[Piece]
    #: By the number that the pieces give them.
    segments: dict[int, tuple[ListedSegment, Buffer, Descriptor]]

    def shared(self, piece: Piece) -> Any:
        segment, buffer, _ = self.segments[piece.segment]
        return piece.chunk.view(buffer.mapping(segment.layout.nbytes))[(*piece.in_chunk, ...)]


class _Search:
    """`wants_of` raises MismatchError if a version does not fit."""

    def __init__(
        self, member: Member, choice: Choice, needs: Any, wants_of: Callable[[ListedVersion], Wants]
    ) -> None:
        self._member, self._choice, self._needs, self._wants_of = member, choice, needs, wants_of
        self._deadline, self._slow = Deadline(choice.timeout), SlowWait("a load of weights")
        self._patience = Deadline(_PATIENCE_SECONDS)
        #: The newest version when there first was one. None that is later need be waited for.
        self._enough: int | None = None
        self._is_board_stale = self._is_arriving = False

    def _sleep(self, awaited: str, deadline: Deadline) -> float:
        return deadline.left_up_to(self._slow.seconds_left(awaited))

    def _catch_up(self) -> Waiting[None]:
        """So that a version is seen once its last publish has returned."""
        member, deadline, creator = self._member, self._deadline, self._member.origin.description
        patience = self._patience
        while not member.has_board and member.reason is None:
            if deadline.passed and patience.passed:
                raise ChannelTimeoutError(f"{creator} has not answered yet")
            yield self._sleep(creator, patience if deadline.passed else deadline)
        if (newest := member.newest) is not None:
            while member.board.newest < newest and member.reason is None and not patience.passed:
                yield self._sleep(creator, patience)
        elif not deadline.passed:
            request = member.send(words.SYNC)
            while not (request.is_done or deadline.passed or patience.passed or member.reason):
                yield patience.left_up_to(self._sleep(creator, deadline))

    def run(self) -> Waiting[Leased | None]:
        member, choice, deadline = self._member, self._choice, self._deadline
        member.fetcher.need(self._needs)
        yield from self._catch_up()
        while True:
            reason, board = member.reason, member.board
            if (leased := self._try(board, reason is not None)) is not None:
                return leased
            if reason is not None:
                raise reason.error()
            self._is_board_stale |= board is not member.board  # its buffers may have been let go
            if self._is_arriving:
                member.fetcher.need(self._needs)
                member.fetcher.urge()
            awaited = f"{choice} to reach this host" if self._is_arriving else str(choice)
            awaited += f", and {board.trouble}" if board.trouble and not self._is_arriving else ""
            if self._is_board_stale and not self._patience.passed:
                yield _POLL_SECONDS
            elif not deadline.passed:
                yield self._sleep(awaited, deadline)
            elif choice.timeout == 0 or choice.newer_than is not None:
                return None
            else:
                raise ChannelTimeoutError(
                    f"a load of weights timed out after {choice.timeout:g} s, waiting for {awaited}"
                )

    def _try(self, board: Board, is_last_chance: bool) -> Leased | None:
        self._is_board_stale = self._is_arriving = False
        candidates = [one for one in board.versions if self._choice.allows(one.number)]
        if candidates and self._enough is None:
            self._enough = candidates[0].number
        for version in candidates:
            try:
                wants = self._wants_of(version)
                check_covered(version.number, version.layouts, wants)
            except MismatchError:
                if version is candidates[0]:
                    raise
                continue
            where = find(version, wants, self._member.holdings.held)
            if not where.is_here:
                self._is_arriving |= not where.is_lost
                continue
            is_enough = version.number >= (self._enough or 0) or self._deadline.passed
            if self._is_arriving and not (is_enough or is_last_chance):
                return None
            if (leased := _lease(version, where.here, wants)) is not None:
                return leased
            self._is_board_stale = True
            if not is_last_chance:
                return None
        if not (self._is_arriving or is_last_chance):
            self._check_not_gone(board, candidates)
        return None

    def _check_not_gone(self, board: Board, candidates: list[ListedVersion]) -> None:
        choice, keep = self._choice, self._member.origin.keep
        if board is not self._member.board:
            return
        kept = [one.number for one in board.versions[:keep]]
        if candidates and candidates[0].number in kept and choice.newer_than is None:
            raise VersionGoneError(
                f"version {candidates[0].number} is lost: every process on a host that had a part "
                "of it has exited, and that part had not been copied to another host"
            )
        if choice.version is not None and choice.version < board.newest:
            held = ", ".join(map(str, reversed(kept)))
            raise VersionGoneError(
                f"version {choice.version} is gone, or not every writer published it. The channel "
                f"keeps the last {keep}, and now holds {held}"
            )


def _lease(
    version: ListedVersion, here: list[tuple[ListedSegment, Buffer]], wants: Wants
) -> Leased | None:
    pieces, segments = locate(tuple(one.layout for one, _ in here), wants)[0], {}
    for number in {piece.segment for piece in pieces}:
        segment, buffer = here[number]
        if (lease := buffer.lease(segment.stamp)) is None:
            return None
        segments[number] = segment, buffer, lease
    return Leased(version, pieces, segments)


def _search(
    member: Member, choice: Choice, needs: Any, wants_of: Callable[[ListedVersion], Wants]
) -> Waiting[Leased | None]:
    search, requested = _Search(member, choice, needs, wants_of), member.fetcher.requested
    leased = None
    try:
        if choice.version is not None:
            requested[search] = choice.version
        leased = yield from search.run()
        return leased
    finally:
        if leased is None and choice.version is not None:  # the caller may be polling for it
            requested[None] = choice.version
        requested.pop(search, None)


class Commit:
    """The copies of one load. Iterating makes them, and gives the version last."""

    def __init__(self, member: Member, leased: Leased, steps: list[Step]) -> None:
        self._leased, self._has_begun = leased, [False]
        note = partial(setattr, member, "loaded", leased.version.number)
        self._steps = [partial(self._has_begun.append, True), *steps, note]

    def _calling(self, steps: list[Any]) -> Iterator[Any]:
        return chain(map(partial.__call__, steps), [self._leased.version.number])

    def __iter__(self) -> Iterator[Any]:
        return self._calling(self._steps)

    def finish_despite(self, error: BaseException) -> Iterator[Any]:
        """Copies to a device run Python code, and so can be interrupted. They are then made again,
        and Ctrl-C is put off until the load has returned, as it is for other tensors."""
        if not (self._has_begun[-1] and is_interrupt(error)):
            raise error
        while True:
            try:
                list(self)
                break
            except BaseException as another:
                if not is_interrupt(another):
                    raise
        is_main = threading.current_thread() is threading.main_thread()
        if (
            type(error) is KeyboardInterrupt
            and is_main
            and callable(signal.getsignal(signal.SIGINT))
        ):
            return self._calling([partial(_thread.interrupt_main)])
        raise error


@lru_cache(CACHED)
def _match(outline: Outline, layouts: Layouts) -> tuple[Wants, list[int]]:
    """What a target wants of a version, and the number of the local for each want."""
    entries = entries_of(layouts)
    blocks = [block for block in outline.blocks if block.name in entries]
    return tuple(block[:2] for block in blocks), [block.number for block in blocks]


def _wants(outline: Outline, strict: bool, version: ListedVersion) -> Wants:
    check_targets(version.number, version.layouts, outline.entries, strict)
    return _match(outline, version.layouts)[0]


def prepare_load(
    member: Member, mapping: Any, choice: Choice, strict: bool
) -> Waiting[Commit | None]:
    while True:
        outline, locals_ = state = flatten(mapping, True)
        leased = yield from _search(member, choice, outline.needs, partial(_wants, outline, strict))
        if leased is None:
            return None
        if not state.has_moved:
            break
    numbers, moves = _match(outline, leased.version.layouts)[1], {}
    with naming_limits():
        for piece in leased.pieces:  # tied targets are written once
            number = numbers[piece.want]
            move = Move(locals_[number], piece.in_want, leased.shared(piece), piece.chunk.dtype)
            moves[number, piece.region] = move
    steps = from_segments(moves.values())
    # So that autograd refuses a backward pass through weights that have changed.
    for data in (locals_[number].data for number in numbers):
        if not isinstance(data, np.ndarray) and not data.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(data)
    return Commit(member, leased, steps)


def read(member: Member, choice: Choice) -> Waiting[tuple[int, dict[Any, Any]] | None]:
    def wants_of(version: ListedVersion) -> Wants:
        return everything_in(version.layouts)

    if (leased := (yield from _search(member, choice, None, wants_of))) is None:
        return None
    with naming_limits():
        state = _assemble(leased, wants_of(leased.version))
    member.loaded = leased.version.number
    return leased.version.number, state


def _assemble(leased: Leased, wants: Wants) -> dict[Any, Any]:
    pieces_of: dict[str, list[Piece]] = defaultdict(list)
    for piece in leased.pieces:
        pieces_of[wants[piece.want][0]].append(piece)
    entries, values, copies = entries_of(leased.version.layouts), {}, []
    private: dict[int, mmap.mmap] = {}
    tied: dict[Any, Any] = {}
    for name, entry in entries.items():
        pieces = pieces_of[name]
        key = tuple((one.segment, one.chunk.offset, one.region) for one in pieces) or name
        if key not in tied:
            if len(pieces) == 1:
                number, chunk = pieces[0].segment, pieces[0].chunk
                if number not in private:  # copy-on-write. It keeps the lease
                    segment, _, lease = leased.segments[number]
                    size = segment.layout.nbytes
                    private[number] = mmap.mmap(lease.fileno(), size, access=mmap.ACCESS_COPY)
                array = chunk.view(private[number])
            else:
                array = np.empty(entry.shape, entry.dtype.storage)
                copies += [(array[one.in_want], leased.shared(one)) for one in pieces]
            is_torch = entry.is_torch or not entry.dtype.is_in_numpy
            tied[key] = as_tensor(array, entry.dtype) if is_torch else array
        values[name] = tied[key]
    copy_arrays(tuple(copies))
    return nest(entries, values)
