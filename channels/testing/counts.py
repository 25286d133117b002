"""What this process has asked of its simulated GPUs."""

from dataclasses import astuple, dataclass


@dataclass
class Counts:
    """Subtract an earlier one from a later one to see what happened in between."""

    #: Operations on a device, copies within or between GPUs included. Not views or allocations.
    kernels: int = 0
    #: Sends, receives and collectives.
    nccl_calls: int = 0
    #: One for each group, and one for each call outside a group.
    nccl_launches: int = 0
    nccl_groups: int = 0
    #: Launches that blocked the host to connect to a peer.
    nccl_connections: int = 0
    #: Launches that an abort ended before they had finished.
    nccl_aborted: int = 0
    #: Each recording of an event. `wait_stream` makes one.
    events: int = 0
    copies_to_host: int = 0
    copies_to_device: int = 0
    #: Those of the two kinds above whose host memory is not pinned, or not in one piece.
    pageable_copies: int = 0
    #: Those of the two kinds above for which the host waited.
    blocking_copies: int = 0
    pinned_allocations: int = 0
    #: Waits for a stream, an event or a device, with those of blocking copies and `item()`.
    host_synchronizations: int = 0

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


#: Changed under `streams.lock`.
total = Counts()
