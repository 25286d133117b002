"""The tutorial, and cells that are run again, in a real Jupyter kernel."""

import asyncio
import re

import pytest

from .test_docs import ROOT, check_output, examples_of

pytestmark = pytest.mark.long

#: Makes the `ray.init()` of a cell safe: see examples/local_ray.py.
SET_UP = """
from examples import local_ray
import ray

def _init():
    ray.init = _real_init
    local_ray.start(num_cpus=2)

_real_init, ray.init = ray.init, _init
"""
CLASS = """
from tensorwire.dag import InputNode
ray.init()

@ray.remote(num_cpus=1)
class Stage:
    def forward(self, x):
        return x + 1
"""
CELL = """a, b = Stage.remote(), Stage.remote()
with InputNode() as x:
    output = b.forward.bind(a.forward.bind(x))
graph = {}
print(graph.execute(1).get())
"""
FUNCTION = """def build():
    a, b = Stage.remote(), Stage.remote()
    with InputNode() as x:
        return b.forward.bind(a.forward.bind(x)).compile()
"""


class CellFailed(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell, and returns what it printed. The kernel's sockets are files."""
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_core.utils import ensure_event_loop
    from zmq import Context

    monkeypatch.chdir(tmp_path)
    with Context() as context:
        manager = KernelManager(
            transport="ipc",
            ip="kernel",
            connection_file=str(tmp_path / "kernel.json"),
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so it is this Python's
            context=context,
        )
        manager.start_kernel()
        client = manager.client(context=context)

        def run(code):
            messages = []
            reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
            if (content := reply["content"])["status"] != "ok":
                raise CellFailed(f"{content['ename']}: {content['evalue']}")
            contents = [message["content"] for message in messages]
            return "".join(one["text"] for one in contents if one.get("name") == "stdout")

        try:
            client.start_channels(hb=False)
            client.wait_for_ready(timeout=120)
            run(SET_UP)
            yield run
            run("ray.shutdown()")
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
            ensure_event_loop().close()  # the client's own
            asyncio.set_event_loop(None)


def test_the_tutorial_prints_what_it_shows(run):
    for block, text in examples_of(ROOT / "docs" / "tutorial.md", "python"):
        check_output(run(block.code), block, text)


def test_a_cell_that_is_run_again_is_told_which_graph_to_tear_down(run):
    def check_refused(cell, origin):
        with pytest.raises(CellFailed) as raised:
            run(cell)
        assert str(raised.value) == (
            "ResourcesHeldError: compile would wait forever: the new actors (2 Stage) need 2 CPU, "
            f"but the graph 'Stage.forward', compiled at {origin}, holds 2 CPU. "
            "Run `graph.teardown(kill_actors=True)`, and then compile again"
        )
        run(re.search("`(.*)`", str(raised.value))[1])

    run(CLASS)
    assert run(CELL.format("output.compile()")) == "3\n"
    check_refused(CELL.format("output.compile()"), "Cell In[3], line 4")
    # The last traceback has the actors of the compile that failed, which can now start.
    assert run(CELL.format("await output.compile_async()")) == "3\n"
    check_refused(CELL.format("await output.compile_async()"), "Cell In[6], line 4")
    run(f"del a, b, output\n{FUNCTION}")
    run("graph = build()")
    check_refused("graph = build()", "Cell In[10], line 1")
    assert run("graph = build()\nprint(graph.execute(1).get())") == "3\n"
    # A graph that is torn down, though a variable still has it, holds nothing.
    run("graph.teardown()")
    for _ in range(2):
        assert run("with build() as graph:\n    print(graph.execute(1).get())") == "3\n"
