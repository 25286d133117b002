"""One member's part in a collective.

A communicator hangs, or corrupts memory, if one member stays away or brings another shape. So
each member first does all that can fail, and sends a header on an ordinary channel: what it brings,
or its failure. All see the same headers, so all go ahead or none does.

If every member brings one dense array, the communicator is called next. Anything else is a tree,
and so are the inputs of a bucket and of a batch. If only some members bring a tree, the others
send their headers again, as those of a tree with one leaf.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import msgpack

from .....channels.codec import Failure, wire
from .....channels.communicators import ndarrays
from .....channels.transport.device.resources import Accelerator
from ....compiler.plan import CollectiveOp
from ..serial_actor import SerialActor
from .arrays import ArrayCollective, Prepared
from .descriptions import Describer, Description
from .headers import HeaderExchange, first_failure, first_frame
from .tree_call import Job, TreeCollective

#: Takes the error, the step, and what was being done.
Fail: TypeAlias = Callable[[BaseException, str, str], Failure]

_TREES = bytes([wire.TREES])


class CollectiveCall:
    def __init__(
        self,
        operation: CollectiveOp,
        accelerator: Accelerator,
        exchange: HeaderExchange,
        names: dict[int, str],
        actor: SerialActor | None,
        unlock: Callable[[], None],
        fail: Fail,
        fatal: Callable[[BaseException, str, str], Exception],
    ) -> None:
        """`fail` fails one execution, and the error that `fatal` makes ends the graph."""
        self._label, self._exchange = operation.label, exchange
        self._actor, self._unlock, self._fail, self._fatal = actor, unlock, fail, fatal
        self._preparing = f"preparing it in {names[exchange.party]}"
        self._array = ArrayCollective(operation, accelerator, exchange, names)
        gather = replace(operation, method="allgather", op=None)  # for sparse tensors
        self._by_kind = {"allgather": ArrayCollective(gather, accelerator, exchange, names)}
        self._by_kind[operation.method] = self._array
        members = list(exchange.members)
        self._trees = TreeCollective(
            operation, accelerator, members, exchange.party, names, self._array.allocate
        )
        self._describer = Describer()

    def run(self, inputs: list[Any], failure: Failure | None) -> Sequence[Any] | Failure:
        """A result for each input. A member that is given a failure passes it to the others."""
        value = inputs[0] if len(inputs) == 1 else inputs
        if failure is None and not self._array.takes(value):
            return self._run_tree(value, len(inputs), is_first=True)
        own = first = failure or self._prepare(self._array, value)

        def copy() -> None:
            nonlocal own, value
            if not isinstance(own, Failure) and value is not None:
                own = self._array.prepare(copied := ndarrays.snapshot(value))
                value = copied

        sent = own.message if isinstance(own, Failure) else own.header
        headers = self._exchange.exchange(sent, self._label, partial(self._make_way, copy))
        if own is not first and not isinstance(own, Failure):  # a header may hold the input
            headers = [own.header if header is sent else header for header in headers]
        outcome = self._complete(self._array, own, headers)
        return self._run_tree(value, 1, is_first=False) if outcome is None else outcome

    def _make_way(self, copy: Callable[[], None]) -> bool:
        """A member that is late may be waiting for a call of this actor. Once all headers are in,
        no member needs a lock any more."""
        if self._actor is None or not self._actor.lock.is_wanted:
            return self._actor is None
        try:
            copy()
        except Exception:  # no memory for a copy, so the lock stays
            return True
        self._unlock()
        return True

    def _prepare(self, call: ArrayCollective, array: Any) -> Prepared | Failure:
        try:
            return call.prepare(array)
        except BaseException as error:
            return self._fail(error, self._label, self._preparing)

    def _complete(
        self, call: ArrayCollective, own: Prepared | Failure, headers: list[Any]
    ) -> tuple[Any] | Failure | None:
        """The result of a collective of one array. None if another member has a tree."""
        if isinstance(own, Failure):
            return own
        try:
            agreed = call.agree(own, headers)
        except ValueError as error:
            return self._fail(error.with_traceback(None), self._label, "")
        if not isinstance(agreed, Prepared):
            return agreed
        assert agreed.run is not None
        try:
            return (agreed.run(headers),)
        except BaseException as error:
            raise self._fatal(error, self._label, "inside its communicator") from None

    def _run_bucket(self, kind: str, make: Callable[[], Any]) -> Any:
        call = self._by_kind[kind]
        own: Prepared | Failure
        try:
            own = call.prepare(make())
        except BaseException as error:
            own = self._fail(error, self._label, self._preparing)
        sent = own.message if isinstance(own, Failure) else own.header
        outcome = self._complete(call, own, self._exchange.exchange(sent, self._label, _go_on))
        return outcome[0] if isinstance(outcome, tuple) else outcome

    def _run_tree(self, tree: Any, inputs: int, is_first: bool) -> Sequence[Any] | Failure:
        """`is_first` is false if the members have exchanged headers already."""
        try:
            own = self._describer.describe(tree)
        except BaseException as error:
            failure = self._fail(error, self._label, self._preparing)
            self._exchange.exchange(failure.message, self._label, partial(self._make_way, _go_on))
            return failure

        def copy() -> None:
            nonlocal own
            own = own.snapshot()

        frames = self._describe([own], partial(self._make_way, copy) if is_first else _go_on)
        if not isinstance(frames, Failure) and any(frame[0] != wire.TREES for frame in frames):
            frames = self._describe([own], _go_on)
        if isinstance(frames, Failure):
            return frames
        try:
            job = self._trees.start(own, [_calls_in(frame)[0] for frame in frames])
        except (TypeError, ValueError) as error:
            return self._fail(error.with_traceback(None), self._label, "")
        self._trees.transfer([job], self._run_bucket)
        try:
            return job.failure or self._results(job, inputs)
        except Exception as error:
            return self._fail(error, self._label, "putting its result together")

    def _describe(
        self, calls: Sequence[Description | None], on_late: Callable[[], bool]
    ) -> list[bytes] | Failure:
        """Every member's header."""
        header = _TREES + msgpack.packb([call and (call.layout, call.values) for call in calls])
        received = self._exchange.exchange(header, self._label, on_late)
        frames = [bytes(first_frame(header)) for header in received]
        return first_failure(self._exchange.members, frames) or frames

    def _results(self, job: Job, inputs: int) -> Sequence[Any]:
        result = self._trees.finish(job)
        return (result,) if inputs == 1 else result

    def run_batch(self, calls: Sequence[Sequence[Any]]) -> list[Sequence[Any] | Exception | None]:
        """Each call's results, or its error on this member. All members find None for the same
        calls. Those are to run alone, which reports the fault that they may have."""
        outcomes: list[Sequence[Any] | Exception | None] = [None] * len(calls)
        if len(calls) == 1:
            return outcomes
        own = list(map(self._describe_call, calls))
        if isinstance(frames := self._describe(own, self._unlock_batch), Failure):
            return outcomes
        jobs = {}
        for number, described in enumerate(zip(*map(_calls_in, frames), strict=True)):
            if (description := own[number]) is not None and None not in described:
                with suppress(TypeError, ValueError):
                    jobs[number] = self._trees.start(description, described)
        self._trees.transfer(list(jobs.values()), self._run_bucket)
        for number, job in jobs.items():
            try:
                outcomes[number] = None if job.failure else self._results(job, len(calls[number]))
            except Exception as error:
                outcomes[number] = error
        return outcomes

    def _describe_call(self, inputs: Sequence[Any]) -> Description | None:
        try:
            return self._describer.describe(inputs[0] if len(inputs) == 1 else list(inputs))
        except Exception:
            return None

    def _unlock_batch(self) -> bool:
        """The late member may be calling this actor. A batch's inputs are its own copies."""
        self._unlock()
        return True


def _calls_in(frame: bytes) -> Any:
    return msgpack.unpackb(frame[1:], use_list=False)


def _go_on() -> Any:
    return True
