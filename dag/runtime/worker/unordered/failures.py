"""Tells the driver of a block that fails or leaves a stream, and stops the blocks that it names.

Only the driver knows the whole graph. The execution is not over here until its answer has come.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .....channels._native._core import Activation, Executor, Mailbox, RingClosed
from .....channels.codec import Failure
from .....channels.executions import LocalGraph
from ....compiler.mailbox import ROOT, Kind, MailboxPlan, Scope
from ... import protocol
from ..base_program import ActorExit, without_our_frames
from .joints import Turns


class _Program(Protocol):
    plan: MailboxPlan
    scopes: tuple[Scope, ...]
    mailbox: Mailbox
    executor: Executor
    local: LocalGraph
    turns: Turns
    stopped: bool


class Failures:
    """For the scheduler's thread."""

    def __init__(
        self,
        program: _Program,
        is_exit: Callable[[BaseException], bool],
        report: Callable[..., None],
        tell: Callable[[list[Any]], None],
    ) -> None:
        self._program, self._mailbox, self._blocks = program, program.mailbox, program.plan.blocks
        self._is_exit, self._report, self._tell = is_exit, report, tell
        self._has_loop = any(block.loop is not None for block in self._blocks)
        self._block_at = {at: n for n, block in enumerate(self._blocks) for at in block.operations}

    @property
    def _running(self) -> int:
        return self._block_at[self._program.executor.current or 0]

    def fail(self, error: BaseException, step: str, doing: str = "") -> None:
        """Report it, and end the block that is running with it."""
        if self._program.stopped and not self._is_exit(error):
            raise RingClosed from None
        self._note(error, step)
        self.end_with(self.report(without_our_frames(error), step, doing))
        self._drop_frames(error)

    def end_with(self, failure: Failure) -> None:
        self._mailbox.activation.stop(self._running, 0, failure.message)

    def fail_late(self, activation: Activation, error: BaseException, step: str) -> None:
        """For a block that has ended."""
        self._note(error, step)
        doing = f"closing it in execution {activation.number}"
        self._report(activation.number, Failure.of(without_our_frames(error), step, doing))
        self._drop_frames(error)

    def _drop_frames(self, error: BaseException) -> None:
        """A frame that names its own error is in a cycle, which would keep a loop's state."""
        pending: list[Any] = [error] if self._has_loop else []
        while pending:
            if (one := pending.pop()) is not None and one.__traceback__ is not None:
                self._mailbox.garbage.append(one.__traceback__)
                BaseException.with_traceback(one, None)
                pending += one.__cause__, one.__context__

    def _note(self, error: BaseException, step: str) -> None:
        if self._is_exit(error):
            raise ActorExit(step) from None
        if (turn := self._program.turns.current) is not None:
            self._program.local.on_step_failed(turn, step, error)

    def report(self, error: BaseException, step: str, doing: str = "") -> Failure:
        activation, item, number = self._mailbox.activation, self._mailbox.item, self._running
        block, place = self._blocks[number], f"execution {activation.number}"
        if block.scope != ROOT:
            unit = "turn" if self._program.scopes[block.scope].kind == "loop" else "item"
            place = f"{unit} {item} of {place}"
        failure = Failure.of(error, step, f"{doing}, in {place}" if doing else f"running {place}")
        activation.pin()
        self._mailbox.flush()
        # A turn is complete although it could not be told whether another follows.
        item += block.kind is Kind.REPEAT
        self._report(activation.number, failure, activation.key, number, item)
        return failure

    def leave(self, activation: Activation, block: int) -> None:
        activation.pin()
        self._tell([protocol.LEFT, activation.number, activation.key, block])

    def on_close(self, key: int, is_answer: bool, blocks: Sequence[int]) -> None:
        if (activation := self._mailbox.find(key)) is not None:
            for block in blocks:
                activation.stop(block, 0, None)
            if is_answer:
                activation.unpin()

    def on_abort(
        self, key: int, survivors: list[int], limited: list[int], item: int, report: bytes
    ) -> None:
        if (activation := self._mailbox.find(key)) is not None:
            for block in sorted(set(range(len(self._blocks))).difference(survivors)):
                activation.stop(block, 0, report)
            for block in limited:
                activation.stop(block, item, report)
