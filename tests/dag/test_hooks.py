"""Which binds are ours, and what becomes of those that were Ray's."""

from tensorwire.channels import AutoTransportType
from tensorwire.dag import DAGNode, InputNode, bind
from tests.support.actors import MAX_WAIT, Worker


def test_bind_is_ours_whatever_it_is_given(ray, workers):
    first, second = bind(workers[0].echo.options(num_returns=2), (1, 2))
    made = bind(ray.remote(Worker).options(num_cpus=0))
    others = bind(ray.remote(lambda n: -n).options(num_cpus=0), 1), bind(made.echo, 1)
    assert all(isinstance(node, DAGNode) for node in (first, second, made, *others))
    assert not isinstance(workers[0].echo.bind(1), DAGNode)


def test_rays_nodes_keep_their_returns_and_hints(workers):
    first, second = workers[0].echo.options(num_returns=2).bind((10, 20))
    hinted = workers[0].echo.bind(first).with_tensor_transport(device="cpu")
    with InputNode() as n:
        output = workers[1].collect.bind(n, hinted, second)
    assert isinstance(output.get_args()[1].type_hint, AutoTransportType)
    with output.compile() as graph:
        assert graph.execute(1).get(MAX_WAIT) == ((1, 10, 20), {})
