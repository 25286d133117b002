"""Starts a Ray instance that talks to this host only. Import it before `ray`.

The examples, benchmarks and tests use it. In your own program, `ray.init()` is all you need.
"""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any


def _keep_ray_local() -> None:
    # At every start Ray asks cloud metadata addresses which provider it is on, even with usage
    # statistics off, unless this file is in the home folder. So it gets a temporary home.
    home, owner = tempfile.mkdtemp(), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, binds loopback on Linux too
    )


if not Path("~/ray_bootstrap_config.yaml").expanduser().exists() or (
    os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
):
    _keep_ray_local()  # unless a parent process has done so


def start_nodes(count: int, num_cpus: int = 8, **options: object) -> Any:
    """Several Ray nodes on this host. Node i has the resource "node<i>"; the driver is on 0."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for node in range(count):
        head = {} if node else {"include_dashboard": False}
        resources = {f"node{node}": 1, **options.pop("resources", {})}
        cluster.add_node(num_cpus=num_cpus, resources=resources, **head)
    ray.init(cluster.address, logging_level="ERROR", **options)
    return cluster


def start(num_cpus: int = 8, **options: object) -> None:
    import ray

    ray.init("local", num_cpus=num_cpus, include_dashboard=False, logging_level="ERROR", **options)
