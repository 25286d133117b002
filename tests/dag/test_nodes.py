"""Ray's node API, uncompiled execution, and Ray's own engine beside ours."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tensorwire.channels import AutoTransportType, SharedMemoryType, TorchTensorType
from tensorwire.dag import (
    ClassMethodNode,
    CompileError,
    FunctionNode,
    InputNode,
    MultiOutputNode,
    allreduce,
)
from tests.support.actors import MAX_WAIT, Worker, chain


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
            assert copy is not output and graph.execute(1, k=10).get(MAX_WAIT) == 12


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


def test_rays_multi_output_node_of_our_nodes_is_ours(ray, workers):
    with InputNode() as x:
        outputs = [actor.echo.bind(x) for actor in workers[:2]]
    with ray.dag.MultiOutputNode(outputs).experimental_compile() as graph:
        assert ray.get(graph.execute(1)) == [1, 1]
    assert not isinstance(ray.dag.MultiOutputNode([workers[0].echo.bind(1)]), MultiOutputNode)


def test_nothing_in_one_of_rays_hints_is_dropped(ray):
    from ray.experimental import channel
    from ray.experimental.channel.shared_memory_channel import SharedMemoryType as RaysMemory
    from ray.experimental.channel.torch_tensor_type import TorchTensorType as RaysTensors

    assert InputNode().with_type_hint(RaysMemory(num_shm_buffers=3)).type_hint.num_shm_buffers == 3
    given = channel.CPUCommunicator(0, [])
    assert InputNode().with_type_hint(RaysTensors(given)).type_hint.communicator is given


def test_a_block_ends_for_its_thread_while_another_thread_is_in_it(ray):
    function, shared = ray.remote(lambda: None), InputNode()
    with ThreadPoolExecutor(1) as other:
        with shared:
            other.submit(shared.__enter__).result()
            with shared:
                pass
            assert isinstance(function.bind(), FunctionNode)
        assert not isinstance(function.bind(), FunctionNode)
        assert isinstance(other.submit(function.bind).result(), FunctionNode)
        other.submit(shared.__exit__).result()


def test_uncompiled_execution_refuses_hidden_nodes_and_cycles(workers):
    with InputNode() as x:
        hiding = workers[0].echo.bind(SimpleNamespace(inside=x))
        first = workers[0].echo.bind(x)
        second = workers[1].echo.bind(first)
    with pytest.raises(TypeError, match=r"Worker\.echo.*hides the node input"):
        hiding.execute(1)
    with pytest.raises(ValueError, match=r"cycle through Worker\.echo"):
        first.after(second).execute(1)


class Model:
    def __init__(self, scale=1):
        self.scale = scale

    def execute(self, n):
        return self.scale * n

    compile = after = options = clear_cache = get_stable_uuid = __call__ = execute

    @staticmethod
    def negate(n):
        return -n

    @classmethod
    def name(cls, _):
        return cls.__name__

    def split(self, n):
        return divmod(n, 10)

    def stream(self, n):
        yield n


def test_a_class_nodes_methods_win_over_the_nodes_own(ray):
    names = ["execute", "compile", "after", "options", "clear_cache", "get_stable_uuid", "__call__"]
    with InputNode() as n:
        model, value = ray.remote(Model).bind(2), n
        for name in [*names, "negate"]:
            value = getattr(model, name).bind(value)
        output = MultiOutputNode([value, model.name.bind(n)])
    with output.apply_recursive(lambda node: node).compile() as graph:
        assert ray.get(graph.execute(1)) == [-128, "Model"]
    assert ray.get(model.execute().execute.remote(4)) == 8


def test_several_returns_of_a_class_node_are_one_node_that_unpacks(ray):
    with InputNode() as n:
        both = ray.remote(Model).bind().split.options(num_returns=2).bind(n)
        tens, ones = both
    assert ray.get(both.execute(42)) == [4, 2] and tens.num_returns == 2
    with MultiOutputNode([ones, both]).compile() as graph:
        assert ray.get(graph.execute(42)) == [2, (4, 2)]


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda m, f, x: m.split.bind(x, 1), TypeError, r"Model\.split\(n\).*too many"),
        (lambda m, f, x: m.negate.bind(), TypeError, r"Model\.negate\(n\).*missing"),
        (lambda m, f, x: f(lambda: 0).bind(x), TypeError, r"<lambda>\(\).*too many"),
        (lambda m, f, x: m.split.options(num_cpus=1).bind(x), TypeError, "split.*'num_cpus'"),
        (lambda m, f, x: m.split.options(num_returns=-1).bind(x), ValueError, "num_returns"),
        (lambda m, f, x: m.split.bind(x)[0], TypeError, r"Model\.split.*num_returns"),
        (lambda m, f, x: m.split(x), TypeError, r"write \.split\.bind"),
        (lambda m, f, x: m.split.remote(x), AttributeError, r"write \.split\.bind"),
        (lambda m, f, x: m.missing, AttributeError, "Model has no method 'missing'"),
        (
            lambda m, f, x: m.negate.bind(m.stream.bind(x).iterator()).compile(),
            CompileError,
            "async",
        ),
        (
            lambda m, f, x: f(lambda s: s).bind(x.each().iterator()).compile(),
            CompileError,
            "async def",
        ),
        (lambda m, f, x: f(Model).bind(1, 2).split.bind(x).compile(), TypeError, r"Model\(scale"),
    ],
)
def test_a_mistake_with_a_class_or_function_node_is_named(ray, mistake, error, text):
    with InputNode() as x, pytest.raises(error, match=text):
        mistake(ray.remote(Model).bind(), ray.remote, x)


def test_a_collective_that_is_called_on_nodes_points_to_bind(workers):
    with InputNode() as x:
        nodes = [worker.collect.bind(x) for worker in workers]
    for given in (nodes, [nodes, nodes], nodes[0]):
        with pytest.raises(TypeError, match=r"write allreduce\.bind\(nodes\)"):
            allreduce(given)
