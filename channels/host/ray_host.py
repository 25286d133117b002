"""The host of a Ray driver or worker."""

from functools import cached_property

import ray
from ray.exceptions import ActorDiedError, RayTaskError

from .plain import Cloakroom, Host


class RayHost(Host):
    pickler = ray.cloudpickle.CloudPickler
    reference_types = (ray.ObjectRef, ray.actor.ActorHandle)

    @cached_property
    def cloakroom(self) -> Cloakroom:
        from .ray_cloakroom import RayCloakroom

        return RayCloakroom()

    def address(self) -> str:
        if not ray.is_initialized():
            return super().address()
        return str(ray.util.get_node_ip_address())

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
