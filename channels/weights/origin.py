"""What travels with a WeightChannel, and the words of its protocol.

to the coordinator   JOIN, and the fields of a Process
                     STATE, the board answered, new descriptors, whether it reads, loaded, arrived
                     ABANDON, stamp
with a reply         PART | COPY | FILLED | SYNC | STATUS | CLOSE, a serial number, arguments
from it              BOARD, a serial number, the board. One comes before each reply, if it is new
                     REPLY | REFUSAL, the request's serial number, the result or the reason
                     CLOSE
to any holder        FETCH, buffer, stamp, pieces. It answers SENDING and the bytes, or GONE
"""

import os
from dataclasses import dataclass

from ..closing import CloseReason
from ..control.rendezvous import LeaderAddress, NetworkConfig
from ..control.sockets import PortRange
from ..platform import Placement
from ..platform.plain import has_exited

JOIN, STATE, ABANDON = "join", "state", "abandon"
PART, COPY, FILLED, SYNC, STATUS, CLOSE = "part", "copy", "filled", "sync", "status", "close"
BOARD, REPLY, REFUSAL = "board", "reply", "refusal"
FETCH, SENDING, GONE = "fetch", "sending", "gone"

CLOSED = CloseReason("the WeightChannel is closed")


def host_of(placement: Placement) -> str:
    """Buffers are opened through /proc, which takes the same user and the same pids."""
    return f"{placement.machine}/{placement.pid_space}/{os.geteuid()}"


@dataclass(frozen=True)
class Origin:
    num_writers: int
    keep: int
    address: LeaderAddress
    port_range: PortRange | None
    creator: Placement
    host: str

    @property
    def name(self) -> str:
        return self.address.credentials.name

    @property
    def description(self) -> str:
        return f"the WeightChannel's creator (pid {self.creator.pid} on {self.creator.address})"

    def network_at(self, placement: Placement) -> NetworkConfig:
        """Where a process listens for other hosts."""
        assert self.address.endpoint is not None
        is_near = placement.machine == self.creator.machine
        own = self.address.endpoint.address if is_near else placement.address
        return NetworkConfig(own, self.port_range, self.address.peer_timeout)

    def why_absent(self, host: str, error: Exception) -> CloseReason:
        if host != self.host:
            how = f"has closed it, has exited, or is out of reach: {error}"
        elif has_exited(self.creator.pid, self.creator.pid_space, 0.1):
            how = "has exited"
        else:
            return CLOSED
        return CloseReason.broken(f"{self.description} {how}")
