"""The host of a Ray driver or worker."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import ray
from ray.exceptions import ActorDiedError, RayTaskError

from .plain import Host, Placement, RefRegistry
from .ray_background import call_soon


class RayHost(Host):
    pickler = ray.cloudpickle.CloudPickler
    reference_types = (ray.ObjectRef, ray.actor.ActorHandle)

    @cached_property
    def ref_registry(self) -> RefRegistry:
        from .ray_ref_registry import RayRefRegistry

        return RayRefRegistry()

    def call_in_background(self, call: Callable[[], object]) -> None:
        call_soon(call)

    def placement(self) -> Placement:
        placement, node = super().placement(), ray.get_runtime_context().get_node_id()
        return replace(placement, machine=f"{placement.machine}/{node}")

    def address(self) -> str:
        if not ray.is_initialized():
            return super().address()
        return str(ray.util.get_node_ip_address())

    def assigned_devices(self, device_type: str) -> dict[int, str] | None:
        context = ray.get_runtime_context()
        if context.worker.mode != ray.WORKER_MODE:
            return None
        resource = "GPU" if device_type in ("cuda", "xpu") else device_type.upper()
        ids = context.get_accelerator_ids().get(resource)
        if not ids:
            return None if ids is None else {}
        manager = ray._private.accelerators.get_accelerator_manager_for_resource(resource)
        visible = manager.get_current_process_visible_accelerator_ids()
        if visible is None:  # the process sees the whole machine
            return {int(id_): str(id_) for id_ in ids}
        if missing := [str(id_) for id_ in ids if str(id_) not in visible]:
            raise RuntimeError(
                f"Ray gave this process {resource} {', '.join(missing)}, but "
                f"{manager.get_visible_accelerator_ids_env_var()} is {','.join(visible)!r}"
            )
        return {visible.index(str(id_)): str(id_) for id_ in ids}

    def root_cause(self, error: BaseException) -> BaseException:
        cause: BaseException = error.cause if isinstance(error, RayTaskError) else error
        return cause

    def task_error(
        self, cause: BaseException, step: str, traceback: str, pid: int, address: str
    ) -> BaseException:
        error = RayTaskError(step, traceback, cause, proctitle=step, pid=pid, ip=address)
        # A step's SystemExit or KeyboardInterrupt must not end its caller.
        raised: BaseException = (
            error.as_instanceof_cause() if isinstance(cause, Exception) else error
        )
        return raised

    def death_error(self, message: str, actor_id: str) -> BaseException:
        error = ActorDiedError()
        error.actor_id, error.error_msg = actor_id, message
        raised: BaseException = error
        return raised


RAY_HOST = RayHost()
