"""How the members of a named group find each other, among the keys that earlier ones have left.

    card/<seat>                 what a member has asked for; a seat is its rank and a random name
    inbox/<seat>/call           the leader's roll call: a number, and the seats that it goes to
    inbox/<seat>/answer         the number of the last call that the member has seen
    inbox/<seat>/verdict        the Agreement, or an error; the first one stands
    inbox/<seat>/quit/<number>  why a member that had answered that call will not come after all

The member with the lowest seat leads.

M1  A seat serves one attempt, so nobody reads a note that was meant for another.
M2  Only cards that have just answered a roll call form a group, or are held to disagree.
M3  A leader looks at the cards again before its verdict. Each member writes its card before it
    looks, so two that claim rank 0 cannot both form a group.
M4  A member removes its card before its inbox, and a sender looks for the card after sending.
    So no key outlives its member, and those of the dead go when the next member comes upon them.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..control.group import name_ranks
from ..errors import ChannelBrokenError, ChannelTimeoutError
from .backends import Offer
from .errors import MismatchError
from .notes import Notes

if TYPE_CHECKING:
    from ..platform.ray_members import Worker

__all__ = ["Agreement", "Card", "Meeting", "clear_seats"]

#: A process that has just been killed may still answer, so a disagreement must last this long.
_GRACE_SECONDS = 1.0
#: Between looks for the dead, and before a roll call is repeated.
_SWEEP_SECONDS = 1.0


@dataclass(frozen=True)
class Card:
    rank: int
    world_size: int
    offer: Offer
    worker: "Worker"


@dataclass(frozen=True)
class Agreement:
    transport: str
    comm_id: Any
    #: In rank order.
    workers: list["Worker"]


@dataclass(frozen=True)
class _RollCall:
    number: str
    seats: list[str]


class Meeting:
    """One member's attempt. One thread drives it, and any may ask for its `failure`.

    Members meet only those of the same `token`. `decide` turns all offers into a transport and
    a communicator's id.
    """

    def __init__(
        self,
        notes: Notes,
        token: str,
        card: Card,
        decide: Callable[[Sequence[Offer]], tuple[str, Any]],
    ) -> None:
        self._notes, self._token, self._card, self._decide = notes, token, card, decide
        self._seat = f"{token}/{card.rank:08d}-{uuid.uuid4().hex}"
        self._cards = {self._seat: card}
        self._answered: _RollCall | None = None
        self._called: _RollCall | None = None
        self._unanswered: set[str] = set()
        self._leads = False
        self._swept_at = self._called_at = -_SWEEP_SECONDS
        #: When the others were last seen to do something.
        self.stirred_at = self._changed_at = time.monotonic()

    def enter(self) -> None:
        self._notes.put(f"card/{self._seat}", self._card)

    def step(self) -> Agreement | None:
        """Never waits. Raises if the group cannot form."""
        if time.monotonic() - self._swept_at >= _SWEEP_SECONDS:
            self._sweep()
        if self._leads and self._verdict() is None:
            self._lead()
        self._answer()
        verdict: Agreement | Exception | None = self.failure() or self._verdict()
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    def failure(self) -> Exception | None:
        """What another member has found to be wrong."""
        verdict = self._verdict()
        if not isinstance(verdict, Exception) and (call := self._answered):
            verdict = self._notes.get(f"inbox/{self._seat}/quit/{call.number}")
        return verdict if isinstance(verdict, Exception) else None

    def timeout_error(self, seconds: float) -> ChannelTimeoutError:
        self._cards = {}
        self._read_cards(self._seats())
        present = {card.rank: seat for seat, card in self._cards.items()}
        if missing := set(range(self._card.world_size)) - set(present):
            awaited = f"{name_ranks(missing)} to join"
        else:
            silent = {rank for rank, seat in present.items() if seat in self._unanswered}
            awaited = f"{name_ranks(silent)} to answer" if silent else "rank 0 to hear from all"
        conflict = _conflict(list(self._cards.values()))
        return ChannelTimeoutError(
            f"rank {self._card.rank} timed out after {seconds:g} s, waiting for {awaited}"
            + (f", and {conflict}" if conflict else "")
        )

    def call_off(self, error: Exception) -> None:
        """Fail all who are here, with one cause. Returns if there is a verdict already."""
        seats = self._seats()
        if self._verdict() is None:  # or the cards may be those of the members' next attempt
            self._tell(seats, "verdict", error)
            raise error

    def leave(self, error: BaseException | None = None) -> None:
        """With an error, those who may count on this member are told."""
        known = None if error is None else self.failure()
        self._notes.store.delete(f"card/{self._seat}")
        self._notes.clear(f"inbox/{self._seat}/")
        if error is None:
            return
        present = set(filter(self._is_alive, self._seats()))
        if call := self._answered:
            told = known or ChannelBrokenError(f"rank {self._card.rank} could not join: {error}")
            self._tell(sorted(present.intersection(call.seats)), f"quit/{call.number}", told)

    def _verdict(self) -> Any:
        return self._notes.get(f"inbox/{self._seat}/verdict")

    def _answer(self) -> None:
        call = self._notes.get(f"inbox/{self._seat}/call")
        if call is not None and call != self._answered:
            self._answered, self.stirred_at = call, time.monotonic()
            self._notes.put(f"inbox/{self._seat}/answer", call.number)

    def _seats(self, prefix: str | None = None) -> list[str]:
        keys = self._notes.store.keys(f"card/{self._token}/" if prefix is None else prefix)
        return [key.removeprefix("card/") for key in keys]

    def _sweep(self) -> None:
        """Find out whether this member leads. If so, remove the dead, whatever their token."""
        self._swept_at = time.monotonic()
        self._leads = next(filter(self._is_alive, self._seats()), None) == self._seat
        for seat in self._seats("card/") if self._leads else ():
            self._is_alive(seat)

    def _is_alive(self, seat: str) -> bool:
        if seat == self._seat:
            return True
        card = self._cards.get(seat) or self._notes.get(f"card/{seat}")
        if card is not None and card.worker.has_ended():
            self._remove(seat)
            return False
        return card is not None

    def _remove(self, seat: str) -> None:
        self._notes.store.delete(f"card/{seat}")
        self._notes.clear(f"inbox/{seat}/")

    def _read_cards(self, seats: list[str]) -> None:
        known = self._cards
        living = [seat for seat in seats if seat in known or self._is_alive(seat)]
        cards = {seat: known.get(seat) or self._notes.get(f"card/{seat}") for seat in living}
        self._cards = {seat: card for seat, card in cards.items() if card is not None}

    def _tell(self, seats: Sequence[str], topic: str, value: object) -> None:
        for seat in seats:
            self._notes.put(f"inbox/{seat}/{topic}", value, overwrite=topic == "call")
        for seat in set(seats) - set(self._seats()):
            self._notes.clear(f"inbox/{seat}/")

    def _lead(self) -> None:
        seats, now = self._seats(), time.monotonic()
        if seats != list(self._cards):
            self._read_cards(seats)
            self._called, self._unanswered = None, set()
            self.stirred_at = self._changed_at = now
        seats, cards = list(self._cards), list(self._cards.values())
        self._leads = seats[:1] == [self._seat]
        conflict = _conflict(cards)
        is_due = (
            now - self._changed_at >= _GRACE_SECONDS
            if conflict
            else len(cards) == self._card.world_size
        )
        if self._leads and is_due and self._have_all_answered(seats):
            verdict = MismatchError(conflict) if conflict else self._agreement(cards)
            if self._seats() == seats:
                self._tell(seats[::-1], "verdict", verdict)

    def _have_all_answered(self, seats: list[str]) -> bool:
        now = time.monotonic()
        if self._called is None:
            self._called, self._unanswered = _RollCall(uuid.uuid4().hex, seats), set(seats)
            self._called_at, self.stirred_at = -_SWEEP_SECONDS, now
        if now - self._called_at >= _SWEEP_SECONDS:  # an earlier leader's may have replaced it
            self._tell(sorted(self._unanswered), "call", self._called)
            self._called_at = now
            self._answer()
        self._unanswered = {
            seat
            for seat in self._unanswered
            if self._notes.get(f"inbox/{seat}/answer") != self._called.number
        }
        return not self._unanswered

    def _agreement(self, cards: list[Card]) -> Agreement | Exception:
        try:
            transport, comm_id = self._decide([card.offer for card in cards])
        except MismatchError as error:
            return error
        except Exception as error:
            return RuntimeError(f"the group cannot form: {error}")
        return Agreement(transport, comm_id, [card.worker for card in cards])


def clear_seats(notes: Notes, token: str) -> None:
    """For a meeting that is over, whose members may have been killed."""
    notes.clear(f"card/{token}/")
    notes.clear(f"inbox/{token}/")


def _conflict(cards: Sequence[Card]) -> str | None:
    """Of cards in rank order."""
    for one, other in pairwise(cards):
        first, second = f"rank {one.rank}", f"rank {other.rank}"
        if one.rank == other.rank:
            return f"two members have joined as {first}"
        if one.world_size != other.world_size:
            return (
                f"{first} has a world size of {one.world_size}, and {second} of {other.world_size}"
            )
        if (mine := _backend(one.offer)) != (theirs := _backend(other.offer)):
            return f"{first} has the back end {mine}, and {second} has {theirs}"
    return None


def _backend(offer: Offer) -> str:
    return offer.backend.lower() + (f" ({offer.class_name})" if offer.class_name else "")
