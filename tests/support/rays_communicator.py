"""Communicators as one writes them for Ray: on its base class, with its ReduceOp, and knowing
nothing of tensorwire. A send returns only once its receive has taken it."""

import contextlib
import pickle
import time
import uuid
from multiprocessing.connection import Client, Listener

import torch
from ray.exceptions import RayChannelError
from ray.experimental.channel.communicator import Communicator
from ray.experimental.util.types import ReduceOp

#: What the communicators of this process were asked to do.
CALLS = []


def take_calls(_actor=None):
    calls, CALLS[:] = list(CALLS), []
    return calls


class Rendezvous(Communicator):
    """For registering. Its constructor waits for all members."""

    def __init__(self, world_size, comm_id, rank, actor_handles, stream=None, use_streams=False):
        self.actors, self.id, self.rank = actor_handles, comm_id, None
        self.size, self.peers, self.closed = world_size, {}, False
        if rank is not None:
            CALLS.append(("init", world_size, rank, stream, use_streams))
            self.connect(rank)

    def connect(self, rank):
        self.rank = rank
        with Listener(f"\0{self.id}-{rank}", backlog=self.size) as listener:
            for peer in range(rank):
                while peer not in self.peers:
                    with contextlib.suppress(ConnectionRefusedError):
                        self.peers[peer] = Client(f"\0{self.id}-{peer}")
                    time.sleep(0.002)
                self.peers[peer].send(rank)
            for _ in range(rank + 1, self.size):
                connection = listener.accept()
                self.peers[connection.recv()] = connection

    def initialize(self, rank):
        CALLS.append(("initialize", rank))
        self.connect(rank)

    def get_actor_handles(self):
        return self.actors

    def get_rank(self, actor):
        return self.actors.index(actor)

    def get_self_rank(self):
        return self.rank

    def get_world_size(self):
        return self.size

    def _take(self, peer):
        while not self.closed:
            with contextlib.suppress(OSError, EOFError):
                if self.peers[peer].poll(0.02):
                    return self.peers[peer].recv_bytes()
                continue
            break
        raise RayChannelError(f"rank {peer} cannot be reached")

    def _send(self, value, peer):
        assert value.is_contiguous() and not value.requires_grad
        self.peers[peer].send_bytes(pickle.dumps(value.clone()))
        self._take(peer)

    def _recv(self, peer):
        value = pickle.loads(self._take(peer))
        self.peers[peer].send_bytes(b"taken")
        return value

    def send(self, value, peer_rank):
        CALLS.append(("send", tuple(value.shape), peer_rank))
        self._send(value, peer_rank)

    def recv(self, shape, dtype, peer_rank, allocator=None):
        CALLS.append(("recv", tuple(shape), peer_rank))
        value = self._recv(peer_rank)
        assert (value.shape, value.dtype) == (shape, dtype)
        return allocator(shape, dtype).copy_(value)

    def _gather(self, own):
        parts = [own] * self.size
        for peer in sorted(self.peers):
            if self.rank < peer:
                self._send(own, peer)
            parts[peer] = self._recv(peer)
            if self.rank > peer:
                self._send(own, peer)
        return torch.stack(parts)

    def _reduced(self, own, op):
        reducers = {ReduceOp.SUM: torch.sum, ReduceOp.MAX: torch.amax, ReduceOp.MIN: torch.amin}
        return reducers[op](self._gather(own), 0)

    def allgather(self, send_buf, recv_buf):
        recv_buf.copy_(self._gather(send_buf).view_as(recv_buf))

    def allreduce(self, send_buf, recv_buf, op):
        CALLS.append(("allreduce", tuple(send_buf.shape), op.name))
        recv_buf.copy_(self._reduced(send_buf, op))

    def reducescatter(self, send_buf, recv_buf, op):
        recv_buf.copy_(self._reduced(send_buf, op).chunk(self.size)[self.rank])

    @property
    def recv_stream(self):
        return contextlib.nullcontext()

    send_stream = recv_stream

    def destroy(self):
        CALLS.append(("destroy",))
        self.closed = True

    def get_transport_name(self):
        return "accelerator"

    @classmethod
    def generate_communicator_id(cls):
        return uuid.uuid4()


def instance(actors, kind=Rendezvous):
    return kind(len(actors), uuid.uuid4(), None, list(actors))
