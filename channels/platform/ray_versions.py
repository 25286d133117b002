"""The releases of Ray that we support, and every private name of theirs that we use.

`tensorwire doctor` runs this file alone, so it imports nothing of ours.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

OLDEST = (2, 50)
NEWEST_TESTED = (2, 61)
FIRST_UNKNOWN = (3, 0)

_WORKER = "ray._private.worker.global_worker"
_MANAGER = "ray._private.accelerators.get_accelerator_manager_for_resource()"
_ACTOR_RECORD = "ray.core.generated.gcs_pb2.ActorTableData"

#: By what has them. A function has the names that its code defines or assigns. Of "a|b",
#: one will do.
REQUIRED = {
    "ray._config": "metrics_report_interval_ms",
    "ray._private": "serialization",
    "ray._private.accelerators": "get_accelerator_manager_for_resource",
    _MANAGER: "get_current_process_visible_accelerator_ids get_visible_accelerator_ids_env_var",
    "ray._private.client_mode_hook": "_get_client_hook_status_on_thread _set_client_hook_status",
    "ray._private.function_manager": "pickle_dumps",
    "ray._private.ray_constants": "DEBUG_AUTOSCALING_STATUS",
    "ray._private.state": "actors total_resources_per_node",
    "ray._private.state.state": "_connect_and_get_accessor|global_state_accessor",
    "ray._private.worker": "_connect_or_shutdown_lock",
    "ray._private.worker.connect": "gcs_client",
    _WORKER: (
        "actor_id actors connected core_worker current_cluster_and_job current_task_name "
        "get_accelerator_ids_for_accelerator_resource mode node "
        "original_visible_accelerator_ids record_task_log_start"
    ),
    f"{_WORKER}.core_worker": (
        "current_actor_is_asyncio current_actor_max_concurrency get_current_actor_should_exit "
        "get_current_task_name get_event_loop"
    ),
    f"{_WORKER}.gcs_client": "get_all_job_info internal_kv_exists",
    f"{_WORKER}.node": "is_head session_name",
    "ray._raylet": "PythonFunctionDescriptor",
    "ray._raylet.GlobalStateAccessor": "get_actor_info",
    "ray.actor": "_make_actor",
    "ray.actor.ActorClass": "__ray_metadata__ _default_options _remote",
    "ray.actor.ActorHandle": "_actor_id _ray_actor_creation_function_descriptor",
    "ray.actor.ActorMethod": "_actor _method_name _num_returns _signature",
    "ray.actor._ActorClassMetadata": "last_export_cluster_and_job modified_class",
    "ray.actor._ActorClassMethodMetadata": "_cache methods",
    "ray.actor._modify_class": "__ray_actor_class__ __ray_call__ __ray_terminate__",
    "ray.actor.method": "__ray_concurrency_group__ __ray_num_returns__",
    _ACTOR_RECORD: "ALIVE DEAD FromString address class_name required_resources state",
    "ray.core.generated.gcs_pb2.JobTableData": "is_dead",
    "ray.experimental.internal_kv": (
        "_internal_kv_del _internal_kv_get _internal_kv_initialized _internal_kv_list "
        "_internal_kv_put"
    ),
    "ray.remote_function": "pickle_dumps",
    "ray.runtime_context.RuntimeContext": "worker",
    "ray.util.metrics.Counter": "_record",
}
#: Ray may delete its own graphs. These are needed only while it has the class.
OF_RAYS_GRAPHS = {
    "ray.dag.class_node.ClassNode": "_body _last_call",
    "ray.dag.class_node._UnboundClassMethodNode": "_actor _method_name _options bind",
    "ray.dag.dag_node.DAGNode": "_stable_uuid _type_hint _upstream_nodes",
    "ray.dag.function_node.FunctionNode": "_body",
    "ray.experimental.channel.auto_transport_type.AutoTransportType": (
        "_direct_return _static_shape"
    ),
}
#: The code that uses these looks for them first, and can do without.
OPTIONAL = {
    "ray._private.worker": "CompiledDAGRef",
    "ray.actor.ActorMethod": "_bind",
    "ray.dag.compiled_dag_node": "_shutdown_all_compiled_dags",
    "ray.dag.context": "_default_context",
    "ray.experimental.channel.accelerator_context": "_global_custom_context",
    "ray.experimental.channel.shared_memory_channel.SharedMemoryType": "_num_shm_buffers",
    "ray.util.tracing.tracing_helper._inject_tracing_into_class": "_ray_trace_ctx _resume_span",
}
#: The classes of objects that do not exist until Ray runs, or that cannot be asked until then.
_CLASSES = {
    _MANAGER: "ray._private.accelerators.AcceleratorManager",
    _WORKER: "ray._private.worker.Worker",
    f"{_WORKER}.core_worker": "ray._raylet.CoreWorker",
    f"{_WORKER}.gcs_client": "ray._raylet.InnerGcsClient",
    f"{_WORKER}.node": "ray._private.node.Node",
}


def check_ray() -> None:
    """It covers Ray's own graphs only once they are imported, as importing them is slow."""
    version = import_module("ray").__version__
    check_ray_version(version)
    if not missing_names():
        return
    with suppress(Exception):  # so that one error lists them all
        import_module("ray.dag")
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST_TESTED))
    raise ImportError(
        f"Ray {version} lacks private names that tensorwire uses: {', '.join(missing_names())}; "
        f"install a release of Ray from {oldest} to {newest}, or a newer tensorwire"
    )


def check_ray_version(version: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    is_nightly = version.startswith("3.0.0.dev")  # what Ray calls every build from its main branch
    if not (is_nightly or OLDEST <= release < FIRST_UNKNOWN):
        wanted = f"ray>={OLDEST[0]}.{OLDEST[1]},<{FIRST_UNKNOWN[0]}"
        raise ImportError(
            f"tensorwire does not support Ray {version}; install a release in {wanted!r}"
        )


def missing_names() -> list[str]:
    owners = {path: _find(_CLASSES.get(path, path)) for path in REQUIRED}
    if _find(_WORKER) is None:
        owners[_WORKER] = None
    for path in OF_RAYS_GRAPHS:
        module, _, name = path.rpartition(".")
        kind = getattr(sys.modules.get(module), name, None)
        if getattr(kind, "__module__", None) == module:  # else it is gone, or it is ours by now
            owners[path] = kind
    missing = []
    for path, owner in owners.items():
        names = (REQUIRED | OF_RAYS_GRAPHS)[path].split()
        missing += [path] if owner is None else [f"{path}.{n}" for n in names if not _has(owner, n)]
    return missing


def _find(path: str) -> Any:
    found: Any = import_module("ray")
    for name in path.split(".")[1:]:
        if isinstance(found, ModuleType) and not hasattr(found, name):
            with suppress(Exception):  # Ray's own modules may need what is missing
                import_module(f"{found.__name__}.{name}")
        found = getattr(found, name, None)
    return found


def _has(owner: Any, name: str) -> bool:
    if any(hasattr(owner, one) for one in name.split("|")):
        return True
    if hasattr(owner, "DESCRIPTOR"):  # a protocol buffer
        return name in owner.DESCRIPTOR.fields_by_name
    # What only instances have shows in the code of their class.
    members = vars(owner).values() if isinstance(owner, type) else [owner]
    return any(name in names for member in members for names in _names_in(member))


def _names_in(member: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(member, CodeType):
        yield member.co_names
        yield tuple(name for name in member.co_varnames if name.startswith("_"))
        for inner in member.co_consts:
            yield from _names_in(inner)
    elif isinstance(member, FunctionType):
        yield from _names_in(getattr(inspect.unwrap(member), "__code__", None))
    elif isinstance(member, (classmethod, property)):
        yield from _names_in(member.fget if isinstance(member, property) else member.__func__)
