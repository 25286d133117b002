"""Carries `install()` to the workers that run this process's actors and tasks.

Ray sends them each class and function as a pickle. We wrap that, so that a worker installs before
it imports the program's modules. A runtime environment could not do this: it is the user's, and
it is fixed by `ray.init`.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import ray


def _loader() -> Callable[[bytes, bool], Any]:
    """A nested function is pickled whole, so a worker that lacks tensorwire can run it."""

    def install_and_load(pickled: bytes, is_class: bool) -> Any:
        worker = import_module("ray._private.worker").global_worker
        is_new_actor = (
            worker.mode == ray.WORKER_MODE
            and not worker.actor_id.is_nil()
            and worker.actors.get(worker.actor_id) is None
        )
        if is_new_actor or not is_class:  # whoever gets an actor's handle loads its class too
            try:
                import_module("tensorwire.dag").install()
            except ImportError as error:
                problem = (
                    "this program called tensorwire.dag.install(), but the worker that compiles "
                    f"this graph cannot import tensorwire ({error}); add it to its environment"
                )

                def refuse(*args: Any, **options: Any) -> None:
                    raise ImportError(problem)

                if rays := getattr(import_module("ray.dag"), "DAGNode", None):
                    rays.experimental_compile = refuse
        return pickle.loads(pickled)

    return install_and_load


@dataclass
class _Export:
    pickled: bytes
    is_class: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _loader(), (self.pickled, self.is_class)


def _wrap_pickles(module_name: str, is_class: bool) -> None:
    module: Any = import_module(module_name)
    original = module.pickle_dumps

    def pickle_dumps(code: Any, *args: Any, **options: Any) -> Any:
        pickled = original(code, *args, **options)
        if isinstance(code, type) != is_class:  # a set-up hook, which Ray knows by its pickle
            return pickled
        return ray.cloudpickle.dumps(_Export(pickled, is_class))

    module.pickle_dumps = pickle_dumps


def _forget_exported_classes() -> None:
    """Ray exports a class once, and notes that on it. Notes that were made until now are hidden."""
    name, since = "last_export_cluster_and_job", "_tensorwire_last_export"
    note = property(
        lambda metadata: vars(metadata).get(since),
        lambda metadata, job: vars(metadata).update({name: job, since: job}),
    )
    setattr(ray.actor._ActorClassMetadata, name, note)


def hook_exports() -> None:
    _wrap_pickles("ray._private.function_manager", is_class=True)
    _wrap_pickles("ray.remote_function", is_class=False)
    _forget_exported_classes()
