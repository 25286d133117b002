"""How many calls a replica is given at once.

A call counts against the limit only while it is sure to make progress. One that waits for a reader,
for another pool or for ever, as a stream may, would otherwise hold up other executions.
"""

from collections.abc import Sequence

from .. import mailbox
from ..mailbox import Kind
from .tasks import Inlet, Network, Output, Pool, Task

#: One runs, and the next is there when it ends.
CALLS_PER_REPLICA = 2


def _is_brief(pool: Pool, tasks: Sequence[Task]) -> bool:
    return not pool.may_wait and all(task.scope is pool.scope for task in tasks)


def answering_step(pool: Pool, tasks: Sequence[Task]) -> Task | None:
    """Of the pool's tasks, the one whose first item frees the call's place before the call ends."""
    if _is_brief(pool, tasks) or not pool.can_start:
        return None
    first = pool.steps[0]
    if first.kind is Kind.CALL:
        return first
    return next(task for task in tasks if task.kind is Kind.ADVANCE and _opens(first, task))


def _opens(opener: Task, advance: Task) -> bool:
    inlet = advance.args[0]
    return isinstance(inlet, Inlet) and inlet.feeds[0][0] == Output(opener)


def plan_pool(pool: Pool, network: Network) -> mailbox.Pool:
    tasks = [task for task in network.tasks if task.party == pool.party]
    size = max(step.batch.max_size if step.batch else 1 for step in pool.steps)
    is_limited = pool.can_start or _is_brief(pool, tasks)
    return mailbox.Pool(
        party=pool.party,
        label=pool.steps[0].label,
        replicas=pool.replicas,
        chooser=pool.chooser,
        limit=CALLS_PER_REPLICA * size if is_limited else 0,
        is_keyed=pool.key is not None,
        takes_items=pool.takes_items,
    )
