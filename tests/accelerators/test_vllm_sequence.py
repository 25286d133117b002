"""What vLLM's Ray executor does, in its order, by Ray's names, after `install()`."""

import pytest

from tests.dag.helpers import repeat
from tests.support import scripts

PROGRAM = """
    import contextlib, os, sys, threading, uuid
    from dataclasses import dataclass
    from importlib.util import find_spec

    import tensorwire.dag
    from tensorwire.channels.testing import simulated_gpus
    tensorwire.dag.install()
    os.environ["RAY_CGRAPH_get_timeout"] = "300"
    assert find_spec("ray.experimental.compiled_dag_ref") is not None

    import torch
    from ray.dag import InputNode, MultiOutputNode
    from ray.exceptions import RayChannelError
    from ray.experimental.channel.accelerator_context import register_accelerator_context
    from ray.experimental.channel.communicator import Communicator, TorchTensorAllocator

    TRANSPORT, HAS_GPUS = sys.argv[1], sys.argv[2] == "gpus"
    STAGES, SHARDS = 2, 2

    def state():
        return vars(sys.modules["ray"]).setdefault("_engine", {"sent": 0, "built": []})

    class PipelineCommunicator(Communicator):
        '''Wraps a group that the engine made for itself, whose ranks are not the graph's.'''

        def __init__(self, world_size, comm_id, rank, actor_handles, cuda_stream,
                     use_communication_streams=False):
            assert isinstance(comm_id, uuid.UUID) and not use_communication_streams
            assert cuda_stream == (torch.cuda.current_stream() if HAS_GPUS else None)
            self.group, self.actors, self.closed = state()["group"], actor_handles, False
            own = ray.get_runtime_context().current_actor._actor_id.binary()
            everyone = torch.empty(world_size, len(own), dtype=torch.uint8)
            self.group.allgather(torch.tensor(list(own), dtype=torch.uint8), everyone)
            self.ranks = {bytes(row): rank for rank, row in enumerate(everyone.tolist())}
            state()["built"].append(self)

        def initialize(self, rank): raise AssertionError("not called on a registered class")
        def get_actor_handles(self): return self.actors
        def get_rank(self, actor): return self.ranks[actor._actor_id.binary()]
        def get_self_rank(self): return self.group.get_self_rank()
        def get_transport_name(self): return "nccl"
        def destroy(self): self.closed = True
        def allgather(self, *_): raise NotImplementedError
        allreduce = reducescatter = allgather
        send_stream = recv_stream = property(lambda self: contextlib.nullcontext())
        generate_communicator_id = classmethod(lambda cls: uuid.uuid4())

        def send(self, buf, peer_rank):
            if self.closed:
                raise RayChannelError("destroyed")
            state()["sent"] += 1
            self.group.send(buf, peer_rank)

        def recv(self, shape, dtype, peer_rank, allocator: TorchTensorAllocator):
            return self.group.recv(shape, dtype, peer_rank).to(state()["device"])

    @dataclass
    class Intermediate:
        tensors: dict

    class Shard:
        def __init__(self):
            self.thread = None

        def join(self, comm_id, rank):
            from tensorwire.channels import CPUCommunicator
            state()["group"] = CPUCommunicator(STAGES * SHARDS, comm_id, rank)
            state()["device"] = "cuda" if HAS_GPUS else "cpu"

        def execute_model(self, payload):
            if self.thread is None and HAS_GPUS:
                torch.cuda.set_device(0)
            self.thread = self.thread or threading.get_ident()
            assert self.thread == threading.get_ident()
            request, *before = payload
            if not before:
                hidden = torch.full((2, 3), request, device=state()["device"]) if request else None
                return request, hidden if hidden is None else Intermediate({"hidden": hidden})
            hidden = before[0] and before[0].tensors["hidden"]
            assert hidden is None or hidden.is_cpu != HAS_GPUS
            return request, hidden if hidden is None else hidden.sum().item()

        def facts(self):
            return state()["sent"], [built.closed for built in state()["built"]]

    def build(stages):
        with InputNode() as request:
            outputs = [request] * SHARDS
            for index, shards in enumerate(stages):
                outputs = [s.execute_model.bind(x) for s, x in zip(shards, outputs)]
                if index < STAGES - 1:
                    outputs = [x.with_tensor_transport(transport=TRANSPORT) for x in outputs]
            dag = MultiOutputNode(outputs)
        register_accelerator_context(torch_module_name="cuda",
                                     communicator_cls=PipelineCommunicator)
        return dag.experimental_compile(enable_asyncio=False, _overlap_gpu_communication=False)

    class Executor:
        def __del__(self):
            self.graph.teardown()

    with simulated_gpus():
        shard = ray.remote(num_gpus=int(HAS_GPUS), num_cpus=0)(Shard)
        actors = [shard.remote() for _ in range(STAGES * SHARDS)]
        comm_id = tensorwire.channels.CPUCommunicator.generate_communicator_id()
        ray.get([actor.join.remote(comm_id, rank) for rank, actor in enumerate(actors[::-1])])
        first, second = Executor(), Executor()
        first.graph, second.graph = (build([actors[:SHARDS], actors[SHARDS:]]) for _ in range(2))
        assert isinstance(first.graph, tensorwire.dag.CompiledDAG)

        for request in range(1, 21):
            assert first.graph.execute((request,))[0].get() == (request, 6 * request)
        assert ray.get(first.graph.execute((0,)), timeout=300) == [(0, None)] * SHARDS
        mixed = [first.graph.execute((1,))[0], second.graph.execute((2,))[1]]
        assert ray.get(mixed, timeout=300) == [(1, 6), (2, 12)]

        is_used = HAS_GPUS or TRANSPORT == "nccl"
        assert ray.get(actors[0].facts.remote()) == ((22, [False] * 2) if is_used else (0, []))
        first.graph.teardown()
        del first, second
        assert all(all(closed) for _, closed in ray.get([a.facts.remote() for a in actors]))
        for actor in actors:
            ray.kill(actor)
    print("served")
"""


@pytest.mark.parametrize(
    ("transport", "devices"), [("auto", "gpus"), repeat("auto", "cpus"), ("nccl", "cpus")]
)
def test_the_whole_sequence(ray, tmp_path, transport, devices):
    program = scripts.write(tmp_path, scripts.joining(ray), PROGRAM)
    assert "served" in scripts.run_forked(program, transport, devices)
