"""Ray's workers, forked from a server: an actor costs 0.2 s, not 0.6 s, or 2 s with torch.

Ray starts stand_in.py in place of its worker script. That asks server.py for a child, which runs
Ray's own script with the stand-in's arguments, environment and output. The child has not imported
tensorwire, and has neither torch nor NumPy in `sys.modules` until it imports them.

`FRESH` gives an actor a new interpreter, and FRESH_RAY_WORKERS=1 in the environment gives all one.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
#: An actor's options, for a test of what importing a library costs or needs.
FRESH = {"runtime_env": {"env_vars": {"FRESH_RAY_WORKERS": "1"}}}


@contextmanager
def forking(*modules):
    """For the nodes that this process starts inside the block. They must end inside it too.

    If `modules` are named, a worker starts with those imported, and the server loads no torch.
    """
    import ray
    from ray._private.parameter import RayParams

    set_defaults = RayParams.update_if_absent

    def with_stand_in(params, **defaults):
        if "worker_path" in defaults:
            defaults["worker_path"] = str(HERE / "stand_in.py")
        set_defaults(params, **defaults)

    script = Path(ray.__file__).parent / "_private" / "workers" / "default_worker.py"
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/server")
        listener.listen()
        command = [sys.executable, HERE / "server.py", str(listener.fileno()), script, *modules]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]),
            mock.patch.object(RayParams, "update_if_absent", with_stand_in),
        ):
            listener.close()
            os.environ["FORKED_RAY_WORKERS"] = f"{address}{os.pathsep}{script}"
            yield
