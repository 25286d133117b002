"""Creating, finding and destroying the groups of this process."""

import logging
import operator
import os
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from ..arguments import check_timeout
from ..errors import ChannelBrokenError
from ..platform.running import is_ray_running
from .backends import GLOO, NCCL, Choice, check_available, resolve
from .declarations import Assignment, Declarations, GroupConfig, dead_ranks
from .handle import GroupHandle
from .joins import JoinCount
from .membership import Membership

DEFAULT_TIMEOUT_MS = 30_000
#: Ray's NCCL groups ignore `gloo_timeout`, and wait this long for each other.
_NCCL_TIMEOUT_SECONDS = 180.0
#: For actors to confirm that they have left. One that is busy finds out by itself.
_CONFIRM_SECONDS = 2.0

_logger = logging.getLogger("tensorwire")
#: Held while the table changes, and never while waiting for other members.
_lock = threading.RLock()
_memberships: dict[str, Membership] = {}
#: The actors of the groups created here. A group does not keep its actors alive.
_created: dict[str, list["weakref.ref[Any]"]] = {}
_join_counts: dict[str, JoinCount] = {}


class RankError(ValueError, AssertionError):
    """A rank or world size is out of range. Ray raises either type, by back end."""


def init_collective_group(
    world_size: int,
    rank: int,
    backend: str = NCCL,
    group_name: str = "default",
    gloo_timeout: float | None = DEFAULT_TIMEOUT_MS,
) -> None:
    """Join a group, in an actor or a task. With gloo it returns once all members have come, and
    otherwise at once. `gloo_timeout` is in milliseconds, and limits the wait for the members."""
    _require_worker()
    _check_name(group_name)
    world_size, rank = _integer(world_size, "world_size"), _integer(rank, "rank")
    if world_size < 1:
        raise RankError(f"world_size must be 1 or more, not {world_size}")
    if not 0 <= rank < world_size:
        raise RankError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    config = _config(resolve(backend), gloo_timeout)
    with _lock:
        if (earlier := _memberships.get(group_name)) and not earlier.is_lost():
            raise RuntimeError(f"this process is in a group {group_name!r} already; destroy it")
        _leave(group_name)
        joins = _join_counts.setdefault(group_name, JoinCount())
        membership = Membership(group_name, world_size, rank, config, None, joins)
        _memberships[group_name] = membership
    if config.choice.name == GLOO:
        try:
            membership.communicator()
        except BaseException:
            membership.close()
            raise


def create_collective_group(
    actors: Iterable[Any],
    world_size: int,
    ranks: Iterable[int],
    backend: str = NCCL,
    group_name: str = "default",
    gloo_timeout: float | None = DEFAULT_TIMEOUT_MS,
) -> None:
    """Make `actors[i]` rank `ranks[i]` of a group. It waits for none of them: each joins when it
    is next free, or at its first call."""
    _check_name(group_name)
    actors, ranks = list(actors), [_integer(rank, "each rank") for rank in ranks]
    _check_ranks(actors, _integer(world_size, "world_size"), ranks)
    if not is_ray_running():
        raise RuntimeError("create_collective_group needs actors, and Ray is not running")
    from ..platform.ray_members import call_each, id_of, is_of_this_job

    actor_ids = [id_of(actor) for actor in actors]
    if len(set(actor_ids)) < len(actor_ids):
        raise RuntimeError("an actor can have only one rank in a group")
    if foreign := [actor for actor in actors if not is_of_this_job(actor)]:
        raise RuntimeError(
            f"{foreign[0]} belongs to another Ray job, which has group names of its own; "
            f"have that job's actors call init_collective_group"
        )
    try:
        choice = resolve(backend)
    except ValueError as error:
        raise RuntimeError(str(error)) from None  # Ray's type
    config, declarations = _config(choice, gloo_timeout), Declarations(group_name)
    if held := declarations.assignments():
        if len(held) >= held[0].world_size and not dead_ranks(held):
            raise RuntimeError(f"there is a group {group_name!r} already; destroy it")
        _dissolve(group_name, held, actors)
    declarations.declare(actor_ids, ranks, config)
    _created[group_name] = [weakref.ref(actor) for actor in actors]
    call_each(actors, _catch_up, group_name, timeout=0)


def destroy_collective_group(group_name: str = "default") -> None:
    """A member leaves. On the driver, or in a creator that is no member, it ends for all. NCCL
    calls that have been made finish first, unless a peer has died or will never make its own."""
    if _is_worker():
        with _lock:
            membership = _memberships.pop(group_name, None)
            is_member = membership is not None
            if not is_member and (own := _own_assignment(group_name)):
                Declarations(group_name).store.delete(own.key)
                is_member = True
            elif membership is not None:
                is_heard = membership.is_abort_known
                membership.begin_to_close()
        if is_member or group_name not in _created:
            _created.pop(group_name, None)
            if membership is not None:
                membership.close()
                if membership.aborted and not is_heard:
                    raise ChannelBrokenError(membership.aborted)
            return
    held = Declarations(group_name).assignments() if is_ray_running() else []
    if not held and group_name not in _created:
        raise RuntimeError(
            f"create_collective_group has made no group {group_name!r}; one from "
            f"init_collective_group is destroyed by each member, in its actor or task"
        )
    _dissolve(group_name, held, [])


def is_group_initialized(group_name: str = "default") -> bool:
    """Whether this process is in a group of that name, which has not failed."""
    return _is_worker() and _find_working(group_name) is not None


def get_rank(group_name: str = "default") -> int:
    """-1 outside the group."""
    membership = _find_working(group_name)
    return -1 if membership is None else membership.rank


def get_collective_group_size(group_name: str = "default") -> int:
    """-1 outside the group."""
    membership = _find_working(group_name)
    return -1 if membership is None else membership.world_size


def get_group_handle(group_name: str = "default") -> GroupHandle:
    """Raises RuntimeError if there is no such group here, and its failure if it has failed."""
    membership = _find(group_name) or _join_from_environment(group_name)
    if membership is None:
        raise RuntimeError(
            f"this process is in no group {group_name!r}; call init_collective_group here, or "
            f"create_collective_group on the driver"
        )
    membership.check()
    return GroupHandle(membership)


def known_membership(name: str) -> Membership | None:
    """Without asking Ray."""
    return _memberships.get(name) if isinstance(name, str) else None


def _find_working(name: str) -> Membership | None:
    membership = _find(name)
    return None if membership is None or membership.failure else membership


def _find(name: str) -> Membership | None:
    if (membership := _memberships.get(name)) is not None and membership.failure is None:
        membership.refresh()
        if membership.failure is None:
            return membership
    _require_worker()
    with _lock:
        membership, own = _memberships.get(name), _own_assignment(name)
        if own is None or (membership and (membership.assignment == own or not membership.failure)):
            return membership
        _leave(name)
        if (config := Declarations(name).config(own)) is None:
            return None
        _memberships[name] = Membership(name, own.world_size, own.rank, config, own, JoinCount())
        return _memberships[name]


def _own_assignment(name: str) -> Assignment | None:
    from ..platform.ray_members import own_actor_id

    if (actor_id := own_actor_id()) is None or not isinstance(name, str):
        return None
    return next(iter(Declarations(name).assignments(actor_id)), None)


def _join_from_environment(name: str) -> Membership | None:
    if os.environ.get("collective_group_name") != name:  # noqa: SIM112
        return None
    try:
        size, rank, backend = (
            os.environ[f"collective_{field}"] for field in ("world_size", "rank", "backend")
        )
    except KeyError as error:
        raise RuntimeError(f"collective_group_name is set, and {error.args[0]} is not") from None
    timeout = int(os.environ.get("collective_gloo_timeout", DEFAULT_TIMEOUT_MS))  # noqa: SIM112
    init_collective_group(int(size), int(rank), backend, name, timeout)
    return _memberships.get(name)


def _leave(name: str) -> None:
    if membership := _memberships.pop(name, None):
        membership.close()


def _catch_up(_instance: object, name: str) -> None:
    """In an actor: leave a group that its creator has ended, and join one that it has made."""
    try:
        with _lock:
            membership = _memberships.get(name)
            if membership is not None and membership.is_superseded():
                _leave(name)
            _find(name)
    except Exception as error:  # its first call will meet the same, and has a caller to tell
        _logger.warning("This actor cannot join the group %r: %r", name, error)


def _begin_to_leave(_instance: object, name: str) -> bool:
    """If its group has been withdrawn. Returns whether it may have NCCL calls to finish."""
    with _lock:
        membership = _memberships.get(name)
        if membership is None or not (membership.assignment and membership.is_superseded()):
            return False
        membership.begin_to_close()
        return membership.transport == NCCL


def _leave_if_withdrawn(_instance: object, name: str) -> str:
    """Returns the words for what it has aborted, if anything."""
    with _lock:
        membership = _memberships.get(name)
        if membership is None or not (membership.assignment and membership.is_superseded()):
            return ""
        del _memberships[name]
    membership.close()
    return membership.aborted


def _log_abort(leaving: "Future[str]") -> None:
    if leaving.exception() is None and (words := leaving.result()):
        _logger.warning("As its group was destroyed, %s.", words)


def _dissolve(name: str, held: list[Assignment], candidates: list[Any]) -> None:
    if not is_ray_running():
        return
    from ..platform.ray_members import call_each, id_of, own_actor_id

    Declarations(name).withdraw(held)
    _leave_if_withdrawn(None, name)
    known = [actor for ref in _created.get(name, ()) if (actor := ref()) is not None]
    actors = {id_of(actor): actor for actor in (*known, *candidates)}
    others = {assignment.actor_id for assignment in held} - {own_actor_id()}
    reachable = [actor for actor_id, actor in actors.items() if actor_id in others]
    begun = call_each(reachable, _begin_to_leave, name, timeout=0)
    leavings = call_each(reachable, _leave_if_withdrawn, name, timeout=_CONFIRM_SECONDS)
    for beginning, leaving in zip(begun, leavings, strict=True):
        if leaving.done() or (
            beginning.done() and not beginning.exception() and beginning.result()
        ):
            _log_abort(leaving)
        else:
            leaving.add_done_callback(_log_abort)


def _config(choice: Choice, gloo_timeout: float | None) -> GroupConfig:
    milliseconds = check_timeout(gloo_timeout, "gloo_timeout")
    check_available(choice)
    if choice.name == NCCL and milliseconds == DEFAULT_TIMEOUT_MS:
        return GroupConfig(choice, _NCCL_TIMEOUT_SECONDS)
    if gloo_timeout is None or milliseconds == 0:  # as in Ray
        milliseconds = DEFAULT_TIMEOUT_MS
    return GroupConfig(choice, None if milliseconds is None else milliseconds / 1000)


def _check_ranks(actors: list[Any], world_size: int, ranks: list[int]) -> None:
    if world_size < 1 or not len(actors) == len(ranks) == world_size:
        raise RuntimeError(
            f"a group needs one or more members, each with an actor and a rank; world_size is "
            f"{world_size}, with {len(actors)} actors and {len(ranks)} ranks"
        )
    if sorted(ranks) != list(range(world_size)):
        raise RuntimeError(f"ranks must have each of 0 to {world_size - 1} once, unlike {ranks}")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"group_name must be a string that is not empty, not {name!r}")


def _integer(value: Any, name: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _is_worker() -> bool:
    if not is_ray_running():
        return False
    from ..platform.ray_members import is_worker

    return is_worker()


def _require_worker() -> None:
    if not _is_worker():
        raise RuntimeError("only a Ray actor or task can be a member of a named group")
