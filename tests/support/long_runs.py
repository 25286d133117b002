"""The Ray of a program that starts actors by the thousand, such as the chaos run."""

import gc
import os
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from examples import local_ray  # before anything imports Ray

from . import nodes, ray_workers


@contextmanager
def own_ray(module, node_count=nodes.COUNT):
    """This process and every worker have `module` imported. The settings are conftest.py's."""
    import ray

    os.environ.update(
        PYTHONPATH=str(Path(__file__).parents[2]),
        RAY_ENABLE_AUTO_CONNECT="0",
        REPORTER_UPDATE_INTERVAL_MS="600000",
        RAY_LOG_MONITOR_MANY_FILES_THRESHOLD="0",
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    import_module(module)
    cluster = None
    with ray_workers.forking(module):
        try:
            # The actors ask for no CPU, and Ray starts an idle worker for each.
            if node_count > 1:
                cluster = local_ray.start_nodes(node_count, num_cpus=1, log_to_driver=False)
            else:
                local_ray.start(num_cpus=1, log_to_driver=False)
            # Ray opens some of its own descriptors and threads at the first call.
            ray.get(ray.remote(lambda: None).remote())
            gc.collect()
            gc.freeze()  # or each collection would walk through every module
            yield
        finally:
            ray.shutdown()
            if cluster is not None:
                cluster.shutdown()
