"""An entry in `sys.modules` does not mean that a library can be used."""

import pytest

from tests.support import scripts

BLOCKED = "sys.modules['torch'] = None\n"
#: Another thread is in the middle of importing it.
PARTIAL = """
    import builtins, threading
    builtins.begun = threading.Event()
    threading.Thread(target=__import__, args=["torch"], daemon=True).start()
    assert begun.wait(60)
"""
SLOW_TORCH = "import threading\nbegun.set()\nthreading.Event().wait()\n"
PROGRAM = """
    import numpy as np
    from tensorwire.dag import InputNode
    from tests.support.actors import MAX_WAIT, Worker
    from tests.support.plain_cluster import PlainActor, compile_plain

    class Tensor:
        pass

    if __name__ == "__main__":
        actor = PlainActor(Worker, fresh=True)
        with InputNode() as inp:
            output = actor.bind("echo", inp).with_tensor_transport()
        with compile_plain(output) as graph:
            print(graph.execute((np.ones(3), 1)).get(MAX_WAIT)[0].sum())
            print(type(graph.execute(Tensor()).get(MAX_WAIT)).__name__)
        actor.end()
"""


@pytest.mark.long
@pytest.mark.parametrize("state", [BLOCKED, PARTIAL], ids=["blocked", "partial"])
def test_a_graph_runs_while_torch_is_unusable(tmp_path, state):
    scripts.write(tmp_path, SLOW_TORCH, name="torch.py")
    program = scripts.write(tmp_path, "import sys\n", state, PROGRAM)
    assert scripts.run(program).split() == ["3.0", "Tensor"]
