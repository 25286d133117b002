"""Keeps several executions in flight for `graph.map`, and yields their results in order."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ....channels.interrupts import is_interrupt
from ...compiler.plan import Plan
from .refs import CompiledDAGRef
from .unordered.table import MAX_RUNNING


def count_batched_calls(plan: Plan) -> int:
    """Enough for the largest batch to run while another fills. Replicas are counted apart."""
    pools = {pool.party for pool in plan.dataflow.pools} if plan.dataflow else ()
    sizes = [
        block.batch.max_size
        for party, actor in enumerate(plan.actors, start=1)
        if actor.mailbox and party not in pools
        for block in actor.mailbox.blocks
        if block.batch
    ]
    return min(2 * max(sizes, default=0), MAX_RUNNING)


def map_in_order(
    execute: Callable[[Any], Any], inputs: Iterator[Any], window: int
) -> Iterator[Any]:
    in_flight: deque[Any] = deque()
    while True:
        try:
            in_flight.append(execute(next(inputs)))
        except StopIteration:
            break
        except Exception as error:
            if is_interrupt(error):
                raise
            yield from _values(in_flight)  # what came before the bad input is not lost
            raise
        # The next input may be slow to come, so pass on all that is finished.
        while len(in_flight) >= window or (in_flight and _is_done(in_flight[0])):
            yield _value(in_flight.popleft())
    yield from _values(in_flight)


def _is_done(submitted: CompiledDAGRef | list[CompiledDAGRef]) -> bool:
    refs = submitted if isinstance(submitted, list) else [submitted]
    return not refs or refs[0].done()


def _value(submitted: CompiledDAGRef | list[CompiledDAGRef]) -> Any:
    return [ref.get() for ref in submitted] if isinstance(submitted, list) else submitted.get()


def _values(in_flight: deque[Any]) -> Iterator[Any]:
    while in_flight:
        yield _value(in_flight.popleft())
