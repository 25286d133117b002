"""A vendor's own Communicator, registered for a torch device module.

This one copies tensors to the host and sends them over Unix sockets. A real one would call the
vendor's library, and be registered for the module that the vendor adds to torch, such as "npu".
Here that module is "cuda" where there are GPUs, and else "cpu".
"""

import argparse
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import common  # before ray
import numpy
import ray
import torch

from tensorwire.channels import (
    AcceleratorContext,
    ChannelError,
    Communicator,
    ReduceOp,
    TorchTensorAllocator,
    register_accelerator_context,
    unregister_accelerator_context,
)
from tensorwire.channels.testing import check_communicator
from tensorwire.dag import InputNode, MultiOutputNode, allreduce

CONNECT_SECONDS = 120
REDUCTIONS = {
    ReduceOp.SUM: numpy.sum,
    ReduceOp.PRODUCT: numpy.prod,
    ReduceOp.MAX: numpy.max,
    ReduceOp.MIN: numpy.min,
    ReduceOp.AVG: numpy.mean,
}


class SocketCommunicator(Communicator):
    """A socket between every two members. broadcast, reduce and alltoall are inherited."""

    @classmethod
    def generate_communicator_id(cls) -> tuple[str, bytes]:
        """An address that needs no file, and the key that members prove to each other."""
        return f"\0socket-communicator-{secrets.token_hex(8)}", secrets.token_bytes(32)

    def __init__(
        self,
        world_size: int,
        comm_id: tuple[str, bytes],
        rank: int,
        actor_handles: list[Any],
        stream: Any = None,
        use_communication_streams: bool = False,
    ) -> None:
        """A graph calls this in every member at once."""
        self.size, self.comm_id, self.actors = world_size, comm_id, actor_handles
        self.peers: dict[int, Connection] = {}
        self.initialize(rank)

    def initialize(self, rank: int) -> None:
        self.rank = rank
        address, key = self.comm_id
        with Listener(f"{address}-{rank}", "AF_UNIX", self.size, key) as listener:
            for lower in range(rank):
                self.peers[lower] = connect(f"{address}-{lower}", key)
                self.peers[lower].send(rank)
            for _ in range(rank + 1, self.size):
                connection = listener.accept()
                self.peers[connection.recv()] = connection

    def get_actor_handles(self) -> list[Any]:
        return self.actors

    def get_rank(self, actor: Any) -> int:
        return self.actors.index(actor)

    def get_self_rank(self) -> int:
        return self.rank

    def get_transport_name(self) -> str:
        return "sockets"

    @property
    def send_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()  # copies block, so they gain nothing from a stream of their own

    recv_stream = send_stream

    @contextmanager
    def _connection(self, peer: int) -> Iterator[Connection]:
        try:
            yield self.peers[peer]
        except (KeyError, EOFError, OSError) as error:
            raise ChannelError(f"rank {self.rank} has no connection to rank {peer}") from error

    def send(self, value: torch.Tensor, peer_rank: int) -> None:
        host = torch.empty(value.numel(), dtype=value.dtype)
        host.view(value.shape).copy_(value.detach())
        with self._connection(peer_rank) as connection:
            connection.send_bytes(host.view(torch.uint8).numpy())

    def recv(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        peer_rank: int,
        allocator: TorchTensorAllocator | None = None,
    ) -> torch.Tensor:
        host = torch.empty(math.prod(shape), dtype=dtype)
        with self._connection(peer_rank) as connection:
            connection.recv_bytes_into(host.view(torch.uint8).numpy())
        if allocator is None:
            return host.view(shape).to(AcceleratorContext.get().default_device())
        return allocator(tuple(shape), dtype).copy_(host.view(shape))

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every member's tensor, stacked on the host."""
        parts = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype)
        own = parts[self.rank].copy_(tensor.detach())
        # A send may block, so all members take the pairs in one order, lower rank first.
        for peer in range(self.size):
            if self.rank < peer:
                self.send(own, peer)
            if self.rank != peer:
                self.recv(own.shape, own.dtype, peer, lambda *_, peer=peer: parts[peer])
            if self.rank > peer:
                self.send(own, peer)
        return parts

    def _reduce(self, tensor: torch.Tensor, op: ReduceOp) -> torch.Tensor:
        parts = self._gather(tensor)
        parts = parts.double() if parts.is_floating_point() else parts  # NumPy has no bfloat16
        return torch.from_numpy(numpy.asarray(REDUCTIONS[op](parts.numpy(), axis=0)))

    def allgather(self, send_buf: torch.Tensor, recv_buf: torch.Tensor) -> None:
        recv_buf.copy_(self._gather(send_buf).view(recv_buf.shape))

    def allreduce(self, send_buf: torch.Tensor, recv_buf: torch.Tensor, op: ReduceOp) -> None:
        recv_buf.copy_(self._reduce(send_buf, op))

    def reducescatter(self, send_buf: torch.Tensor, recv_buf: torch.Tensor, op: ReduceOp) -> None:
        recv_buf.copy_(self._reduce(send_buf, op).view(self.size, *recv_buf.shape)[self.rank])

    def destroy(self) -> None:
        """From another thread. `shutdown` wakes a call in progress, which `close` would not."""
        peers, self.peers = self.peers, {}
        for connection in peers.values():  # each closes when no call is using it any more
            with socket.socket(fileno=os.dup(connection.fileno())) as same:
                same.shutdown(socket.SHUT_RDWR)


def connect(address: str, key: bytes) -> Connection:
    deadline = time.monotonic() + CONNECT_SECONDS
    while time.monotonic() < deadline:
        try:
            return Client(address, "AF_UNIX", key)
        except ConnectionRefusedError:  # it is not listening yet
            time.sleep(0.01)
    raise ChannelError(f"a member did not join within {CONNECT_SECONDS} s")


class Worker:
    def __init__(self, factor: float, device: str) -> None:
        self.factor, self.device = factor, device

    def scale(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.factor * tensor.to(self.device)


def compute(inputs: torch.Tensor, gpus: int) -> list[torch.Tensor]:
    """What each of two workers gets from an edge and then an allreduce."""
    actor_class, device = common.place(Worker, 2, gpus)
    first, second = actor_class.remote(2.0, device), actor_class.remote(3.0, device)
    register_accelerator_context(device, SocketCommunicator)  # reaches the actors at compile time
    try:
        with InputNode() as inp:
            doubled = first.scale.bind(inp).with_tensor_transport("accelerator")
            totals = allreduce.bind([doubled, second.scale.bind(doubled)])
        graph = MultiOutputNode(totals).experimental_compile()
    finally:
        unregister_accelerator_context()  # a compiled graph keeps its communicators
    with graph:
        common.report_transport(graph)
        return [total.cpu() for total in ray.get(graph.execute(inputs))]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--elements", type=common.positive, default=100_000, help="to send (default: %(default)s)")
    add("--conformance", action="store_true", help="also run the conformance suite, on 3 members")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    gpus = common.start_ray()
    inputs = torch.randn(args.elements, generator=torch.Generator().manual_seed(0))
    totals = compute(inputs, gpus)
    doubled = Worker(2.0, "cpu").scale(inputs)
    expected = doubled + Worker(3.0, "cpu").scale(doubled)
    if not all(torch.equal(total, expected) for total in totals):
        sys.exit("error: the results differ from a single process's")
    print("Both results equal a single process's.")
    if args.conformance:
        passed = check_communicator(SocketCommunicator, "cuda" if gpus else "cpu", world_size=3)
        print(f"SocketCommunicator passed {len(passed)} conformance checks.")


if __name__ == "__main__":
    main()
