"""Tells a SerialActor when each of Ray's calls begins and ends.

Ray has no hook for either, so this wraps two functions that it calls for every task: one just
before the method, and one after the result has been stored. The result may be part of the actor's
state, so a step must not run before then.
"""

import threading
from typing import Any

import ray
from ray._private import client_mode_hook

from ..runtime.worker.serial_actor import SerialActor

_installing = threading.Lock()
_actor: SerialActor | None = None


def serial_actor(instance: object) -> SerialActor | None:
    """None if Ray runs several of this actor's calls at once."""
    global _actor
    worker = ray._private.worker.global_worker
    core_worker = worker.core_worker
    if core_worker.current_actor_is_asyncio() or core_worker.current_actor_max_concurrency() > 1:
        return None
    with _installing:
        if _actor is None:
            # An actor with concurrency groups runs its calls on another thread than the main one.
            is_in_call = not client_mode_hook._get_client_hook_status_on_thread()
            thread = threading.current_thread() if is_in_call else threading.main_thread()
            _actor = SerialActor(instance, thread.ident or 0)
            _install(_actor, worker)
            if is_in_call:
                _actor.begin_call(core_worker.get_current_task_name())
    return _actor


def prepare_to_compile_in_thread() -> None:
    """If this is a call of such an actor, another thread could neither tell that it is running
    nor read its settings. The graph may include this actor, whose steps then need both."""
    worker = ray._private.worker.global_worker
    instance = worker.actors.get(worker.actor_id) if worker.connected else None
    actor = None if instance is None else serial_actor(instance)
    if actor is not None and actor.thread == threading.get_ident():
        actor.publish_state()


def _install(actor: SerialActor, worker: Any) -> None:
    before_method = worker.record_task_log_start
    after_task = client_mode_hook._set_client_hook_status

    def begin(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == actor.thread:
            actor.begin_call(worker.core_worker.get_current_task_name())
        before_method(*args, **kwargs)

    def end(is_outermost: bool) -> None:
        after_task(is_outermost)
        if is_outermost and threading.get_ident() == actor.thread and not is_exiting():
            actor.end_call()

    def is_exiting() -> bool:
        """After `exit_actor()` Ray runs no more calls, so the lock is kept from the steps too."""
        return bool(worker.connected and worker.core_worker.get_current_actor_should_exit())

    worker.record_task_log_start = begin
    client_mode_hook._set_client_hook_status = end
