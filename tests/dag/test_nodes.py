"""Ray's node API, uncompiled execution, and Ray's own engine beside ours."""

import asyncio
import pickle

import pytest

from tensorwire.channels import AutoTransportType, SharedMemoryType, TorchTensorType
from tensorwire.dag import (
    ClassMethodNode,
    CompileError,
    FunctionNode,
    InputNode,
    MultiOutputNode,
)
from tests.support.actors import PATIENCE, Worker, chain


def test_introspection(workers):
    with InputNode() as inp:
        first, second = workers[0].collect.options(num_returns=2).bind(inp[0], 5, k=[inp.k])
    call = first.class_method_call
    assert isinstance(first, ClassMethodNode) and call is second.class_method_call
    assert (first.is_class_method_output, first.is_class_method_call) == (True, False)
    assert (call.is_class_method_call, call.output_idx, second.output_idx) == (True, None, 1)
    assert (call.get_method_name(), call.num_returns) == ("collect", 2)
    assert (call.get_args(), call.get_kwargs()) == ((inp[0], 5), {"k": [inp.k]})
    assert call.get_options()["num_returns"] == 2
    assert call.get_other_args_to_resolve()["parent_class_node"] == workers[0]
    assert (inp[0].key, inp.k.key) == (0, "k")
    assert call.get_stable_uuid() == call.get_stable_uuid() != first.get_stable_uuid()
    for name in ("bind", "remote"):
        with pytest.raises(AttributeError, match="bound already"):
            getattr(call, name)


def test_walking_a_graph(workers):
    with InputNode() as x:
        shared = workers[0].add.bind(x, 1)
        left, right = workers[1].add.bind(shared, 10), workers[2].add.bind(shared, 100)
        output = MultiOutputNode([left, right])
    calls = []

    def evaluate(node):
        calls.append(node.get_stable_uuid())
        return 1000 if isinstance(node, InputNode) else sum(node.get_args())

    assert output.apply_recursive(evaluate) == 1011 + 1101
    assert calls == [node.get_stable_uuid() for node in (x, shared, left, right, output)]
    assert evaluate.cache[shared.get_stable_uuid()] == 1001

    seen = []
    left.traverse_and_apply(seen.append)
    assert sorted(map(id, seen)) == sorted(map(id, (x, shared, left, right, output)))
    replaced = x.apply_functional([left, {"x": x}], lambda node: node is x, lambda _: "input")
    assert replaced == [left, {"x": "input"}]


def test_a_copy_made_by_apply_recursive_or_pickle_compiles(workers):
    with InputNode() as inp:
        output = workers[1].add.bind(workers[0].add.bind(inp[0], 1), inp.k)
    for copy in (output.apply_recursive(lambda node: node), pickle.loads(pickle.dumps(output))):
        with copy.compile() as graph:
            assert copy is not output and graph.execute(1, k=10).get(PATIENCE) == 12


def test_what_nodes_refuse():
    with pytest.raises(ValueError, match="execute"):
        InputNode(1)
    with pytest.raises(ValueError, match="list or a tuple"):
        MultiOutputNode(InputNode())
    for key in (1.5, -1, slice(2)):
        with pytest.raises(AssertionError, match="position from 0 or a name"):
            InputNode()[key]
    with pytest.raises(TypeError, match=r"inp\[0\], inp\[1\]"):
        _, _ = InputNode()
    for options in (
        {"transport": "pigeon"},
        {"device": "tpu"},
        {"transport": "nccl", "device": "cpu"},
    ):
        with pytest.raises(ValueError, match=next(iter(options.values()))):
            InputNode().with_tensor_transport(**options)
    with pytest.raises(TypeError, match="ChannelType"):
        InputNode().with_type_hint("nccl")


def test_type_hints_ours_and_rays(ray):
    from ray.experimental.channel.torch_tensor_type import TorchTensorType as RaysType

    node = InputNode()
    assert node.type_hint == SharedMemoryType()
    assert node.with_tensor_transport(_static_shape=True) is node
    assert node.type_hint == AutoTransportType(static_shape=True)
    hint = node.with_type_hint(RaysType(_direct_return=True)).type_hint
    assert hint == TorchTensorType(direct_return=True)


def test_uncompiled_execution_is_plain_ray_calls(ray, workers):
    double = ray.remote(lambda n: 2 * n)
    with InputNode() as inp:
        made = ray.remote(Worker).bind()
        made.record.bind("bound earlier")
        tens, ones = workers[0].apply.options(num_returns=2).bind(divmod, double.bind(inp.n), 10)
        output = MultiOutputNode([ones, workers[1].add.bind(tens, 1), made.history.bind()])
    refs = output.execute(n=21, _ray_cache_refs=True)
    assert all(isinstance(ref, ray.ObjectRef) for ref in refs)
    assert ray.get(refs) == [2, 5, ["bound earlier"]] == ray.get(output.execute({"n": 21}))
    cached = asyncio.run(output.get_object_refs_from_last_execute())
    assert ray.get(cached[tens.get_stable_uuid()]) == 4
    output.clear_cache()
    assert asyncio.run(output.get_object_refs_from_last_execute()) == {}


def test_binds_that_are_not_ours_stay_rays(ray, spawn):
    actor, function = spawn(), ray.remote(lambda n: n + 1)
    with ray.dag.InputNode() as x:
        rays = actor.echo.bind(x)
        uncompiled = ray.remote(Worker).bind().echo.bind(function.bind(x))
    assert isinstance(rays, ray.dag.DAGNode) and ray.get(uncompiled.execute(1)) == 2
    with InputNode() as ours:
        assert isinstance(function.bind(1), FunctionNode)
        with pytest.raises(CompileError, match="Ray's InputNode"):
            actor.collect.bind(ours, rays)
    with chain(actor.echo) as graph:
        assert ray.get(graph.execute("ours")) == "ours"
        with pytest.raises(ValueError):
            ray.get([graph.execute(1), ray.put(1)])
