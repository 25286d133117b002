"""A communicator on shared memory within a host, and on TCP between hosts."""

from contextlib import closing
from typing import Any

from ...control.group import Rendezvous, is_group_id, new_group_id
from ...errors import ChannelError
from ...platform import current_host
from ...platform.reduce_op import ReduceOp
from ..host.communicator import HostCommunicator, spans_hosts
from ..host.group import HostGroup
from .shared_memory import SharedMemory
from .tcp import TcpBridge

__all__ = ["CPUCommunicator"]


class CPUCommunicator(HostCommunicator):
    """Carries torch, NumPy and CuPy arrays; those on a device pass through the host.

    `send` takes a snapshot, and waits only when the peer is far behind. Every collective waits
    for all members, and reduces in rank order. A collective that fails still counts as made, and
    leaves `recv_buf` undefined; the members can go on to their next one together.

    Outside a graph, pickle one `CPUCommunicator(world_size)` to each process and `initialize` it.
    For members on several hosts, give it an id from `id_across_hosts()`.
    """

    #: With no allocator, `recv` gives the shared memory itself, which saves a copy.
    _hands_over_memory = True

    @classmethod
    def generate_communicator_id(cls) -> str:
        """For members on one host. It holds the secret that lets a process into the group."""
        return new_group_id()

    @classmethod
    def _most_members(cls, comm_id: Any) -> int:
        is_local = not (spans_hosts(comm_id) or isinstance(comm_id, Rendezvous))
        return 256 if is_local else super()._most_members(comm_id)

    def _is_id(self, comm_id: str) -> bool:
        return is_group_id(comm_id) or spans_hosts(comm_id)

    def _connect(self, group: HostGroup, rendezvous: Rendezvous) -> None:
        self._add_transports(group, rendezvous)
        rendezvous.close()

    def _add_transports(self, group: HostGroup, rendezvous: Rendezvous) -> None:
        own = current_host().placement().machine
        machines, ids = zip(*rendezvous.gather([own, new_group_id()]), strict=True)
        local = [rank for rank, machine in enumerate(machines) if machine == own]
        if len(local) == group.size:
            group.add(SharedMemory(group, local, rendezvous))
        else:
            if len(local) > 1:
                group.add(_share_host(group, local, ids[local[0]], rendezvous))
            self._bridge = bridge = TcpBridge(group, machines)
            group.add(bridge)
            bridge.connect(rendezvous, machines, self._network())
        rendezvous.gather()

    def allreduce(self, send_buf: Any, recv_buf: Any, op: ReduceOp = ReduceOp.SUM) -> None:
        if (peers := self._peers) is not None:
            made = peers.calls
            try:
                if peers.allreduce(send_buf, recv_buf, op):
                    return
            except BaseException as error:
                if peers.calls != made:
                    peers.give_up(error)
                raise
        super().allreduce(send_buf, recv_buf, op)


def _share_host(
    group: HostGroup, ranks: list[int], group_id: str, rendezvous: Rendezvous
) -> SharedMemory:
    """Descriptors cannot cross hosts, so this host's members meet once more by themselves."""
    local = Rendezvous(
        group_id,
        ranks.index(group.rank),
        len(ranks),
        timeout=rendezvous.timeout,
        is_cancelled=rendezvous.is_cancelled,
    )
    rendezvous.watch(lambda _, reason: local.close(reason))
    try:
        with closing(local):
            local.gather()
            return SharedMemory(group, ranks, local)
    except ChannelError:
        rendezvous.gather()  # it fails too, and names the member by its rank in the whole group
        raise
