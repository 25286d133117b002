"""Starts a Ray instance that talks to this host only. Import it before `ray`.

The examples, benchmarks and tests use it. In your own program, `ray.init()` is all you need.
"""

import atexit
import os
import shutil
import sys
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
        RAY_USAGE_STATS_REPORT_URL="",  # or `start_nodes` would report that statistics are off
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, binds loopback on Linux too
    )


if not Path("~/ray_bootstrap_config.yaml").expanduser().exists() or (
    os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
):
    _keep_ray_local()  # unless a parent process has done so


def send_notices_to_stderr() -> None:
    """Ray prints notices, such as of a worker's death, from a thread: even in mid-line."""
    from ray._private import worker

    relay = worker.print_worker_logs

    def divert(logs: dict[str, Any], file: Any, *rest: Any, **options: Any) -> None:
        is_notice = logs.get("pid") in ("raylet", "autoscaler")
        relay(logs, sys.stderr if is_notice else file, *rest, **options)

    if relay.__module__ == worker.__name__:
        worker.print_worker_logs = divert


def start_nodes(count: int, num_cpus: int = 8, **options: object) -> Any:
    """Several Ray nodes on this host. Node i has the resource "node<i>"; the driver is on 0."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for node in range(count):
        head = {} if node else {"include_dashboard": False}
        resources = {f"node{node}": 1, **options.pop("resources", {})}
        cluster.add_node(num_cpus=num_cpus, resources=resources, **head)
    send_notices_to_stderr()
    ray.init(cluster.address, logging_level="ERROR", **options)
    return cluster


def start(num_cpus: int = 8, **options: object) -> None:
    import ray

    send_notices_to_stderr()
    ray.init("local", num_cpus=num_cpus, include_dashboard=False, logging_level="ERROR", **options)
