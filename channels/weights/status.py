"""What `WeightChannel.status` returns."""

from dataclasses import dataclass
from typing import Any

from .registry import Registry


@dataclass(frozen=True)
class WriterStatus:
    rank: int
    pid: int
    address: str
    #: The last that it has published, or is publishing.
    version: int
    is_alive: bool


@dataclass(frozen=True)
class ReaderStatus:
    pid: int
    address: str
    #: The version that it last loaded or read.
    loaded: int | None
    #: The newest that it could load without waiting.
    arrived: int | None


@dataclass(frozen=True)
class WeightStatus:
    #: Those that are held, oldest first.
    versions: tuple[int, ...]
    #: The versions that some writers have published, with the ranks that have yet to.
    pending: dict[int, tuple[int, ...]]
    writers: tuple[WriterStatus, ...]
    readers: tuple[ReaderStatus, ...]
    #: The shared memory on all hosts, but for versions that only the result of a `read` holds.
    nbytes: int

    @classmethod
    def from_wire(cls, fields: list[Any]) -> "WeightStatus":
        versions, pending, writers, readers, nbytes = fields
        return cls(
            tuple(versions),
            {number: tuple(ranks) for number, ranks in pending},
            tuple(WriterStatus(*one) for one in writers),
            tuple(ReaderStatus(*one) for one in readers),
            nbytes,
        )

    def __str__(self) -> str:
        lines = [f"versions held: {_listed(self.versions)}, in {self.nbytes / 1e6:,.1f} MB"]
        lines += [f"version {n} waits for rank {_listed(r)}" for n, r in self.pending.items()]
        for writer in self.writers:
            who = f"writer {writer.rank} (pid {writer.pid} on {writer.address})"
            lines.append(
                f"{who} published {writer.version}{', and exited' * (not writer.is_alive)}"
            )
        for reader in self.readers:
            loaded = "nothing" if reader.loaded is None else reader.loaded
            lines.append(f"reader (pid {reader.pid} on {reader.address}) loaded {loaded}")
        return "\n".join(lines)


def _listed(numbers: tuple[int, ...]) -> str:
    return ", ".join(map(str, numbers)) or "none"


def report(registry: Registry) -> list[Any]:
    """For `WeightStatus.from_wire`."""
    pending = []
    for number, version in sorted(registry.pending.items()):
        done = {rank for rank, part in version.parts.items() if part.is_filled}
        pending.append((number, [rank for rank in range(registry.num_writers) if rank not in done]))
    writers = [
        (rank, one.process.pid, one.process.address, one.last, one.process.is_alive)
        for rank, one in sorted(registry.writers.items())
    ]
    readers = [one for one in registry.processes if one.is_reader]
    readers.sort(key=lambda one: (one.address, one.pid))
    return [
        list(registry.kept),
        pending,
        writers,
        [(one.pid, one.address, one.loaded, one.arrived) for one in readers],
        sum(segment.layout.nbytes for segment in registry.segments()),
    ]
