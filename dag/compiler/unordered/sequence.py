"""Says which blocks of an actor follow which, and refuses waits that form a cycle."""

from collections import defaultdict

from ...errors import CompileError
from ..cycles import CycleError, order_jointly
from ..mailbox import Kind, Lag
from .batches import share_limits
from .pausing import check_pausing
from .tasks import Network, Scope, Task, is_prefix, once_only


def sequence(network: Network) -> None:
    """Afterwards each task comes after those that it waits for, and the joints are final."""
    steps: dict[tuple[int, Scope], list[Task]] = defaultdict(list)
    for task in network.tasks:
        if task.kind is Kind.CALL:
            steps[task.party, task.scope].append(task)
    for own in steps.values():
        _keep_bind_order(own)
    _sort(network)
    share_limits(network.joints)
    check_pausing(network)


def _keep_bind_order(steps: list[Task]) -> None:
    """A step that is skipped waits for nothing, so each follows all back to one that is not."""
    in_loop = sum(task.loop is not None for task in steps)
    for position, task in enumerate(steps):
        for index in reversed(range(position)):
            earlier = steps[index]
            # Two that read iterators must overlap, or one would pause the other's stream.
            if not (task.iterators and earlier.iterators):
                task.follows.append((earlier, Lag.SAME_ITEM))
            if not earlier.iterators and is_prefix(earlier.guards, task.guards):
                break
        else:
            for index in reversed(range(position + 1, in_loop)):
                task.follows.append((steps[index], Lag.PREVIOUS_ITEM))
                if steps[index].guards == once_only(task.guards):
                    break


def _sort(network: Network) -> None:
    tasks = network.tasks
    index_of = {task: index for index, task in enumerate(tasks)}
    joined = {task for joint in network.joints for task in joint.tasks}
    optional = []
    for joint in network.optional_joints:
        if joined.isdisjoint(joint.tasks):
            joined.update(joint.tasks)
            optional.append(joint)
    before = [
        dict.fromkeys(index_of[other] for other in task.waits_for(with_back_edges=False))
        for task in tasks
    ]
    required, wished = (
        [[index_of[task] for task in joint.tasks] for joint in joints]
        for joints in (network.joints, optional)
    )
    try:
        order, kept = order_jointly(before, required, wished)
    except CycleError as cycle:
        check_pausing(network)  # which explains more, if it is the cause
        path = " waits for ".join(str(tasks[index]) for index in cycle.path)
        raise CompileError(
            f"after() or lockstep makes a cycle: {path}. An actor runs the steps of one stream, "
            "or of none, in the order they were bound, so bind them in the order they should run"
        ) from None
    firsts = {tasks[group[0]] for group in kept}
    network.joints += [joint for joint in optional if joint.tasks[0] in firsts]
    network.optional_joints = []
    network.tasks = [tasks[index] for index in order]
