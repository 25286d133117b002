"""What binding on Ray's own handles gives inside loops and branches."""

import pytest

from tensorwire.dag import CompileError, DAGNode, InputNode, Loop, cond
from tensorwire.dag.compiler import trace


class Reader:
    def plain(self, items=None): ...
    async def awaiting(self, items): ...
    async def yielding(self, items):
        yield


def test_binds_on_a_handle_know_their_block_and_which_methods_are_async(spawn):
    reader = spawn(Reader)
    with Loop() as loop:
        turns = reader.plain.bind()
        loop.repeat()
    assert isinstance(turns, DAGNode) and not trace(turns, None)[0].is_ordered
    chosen = cond(True, reader.plain.bind, lambda: None)
    assert "Reader.plain" in [step.label for step in trace(chosen, None)[0].steps]
    with InputNode() as x:
        items = x.each().iterator()
        for method in (reader.awaiting, reader.yielding):
            assert not trace(method.bind(items), [])[0].is_ordered
        with pytest.raises(CompileError, match=r"test_binding\.py:\d+\) takes .* `async def`"):
            trace(reader.plain.bind(items), [])
