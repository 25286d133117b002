"""The public WeightChannel, which needs neither a graph nor Ray."""

import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..arguments import check_count, check_timeout
from ..control import sockets
from ..control.descriptors import naming_limits
from ..control.rendezvous import NetworkConfig
from ..errors import ChannelBrokenError, ChannelClosedError
from ..exiting import at_exit
from ..waiting import SlowWait
from . import loading, publishing
from . import origin as words
from .coordinator import Coordinator, note_shared
from .dtypes import check_float
from .loading import Choice
from .member import Member, members
from .origin import Origin
from .states import flatten
from .status import WeightStatus

__all__ = ["WeightChannel"]

MAX_WRITERS = 1024
MAX_KEEP = 64
MAX_VERSION = 2**62


class WeightChannel:
    """Holds the last `keep` versions of a model's weights, for any number of readers on any hosts.

    Create it in a process that outlives the others, such as the driver, and pass it to them as an
    argument. Each of the `num_writers` trainers publishes the tensors or shards that it has. Each
    reader takes the regions that it needs, however it is sharded. No writer waits for a reader.

        weights = WeightChannel()
        weights.publish(trained.state_dict())    # in one process
        weights.load(serving.state_dict())       # in another

    An entry is a tensor, a NumPy array, a DTensor, a `Shard`, or a list of Shards. Threads may
    share the channel. Close it when done: once it has been passed on, dropping it leaves it open.
    `address`, `port_range` and `peer_timeout` are as for `TcpChannel`.
    """

    _member: Member | None = None

    def __init__(
        self,
        num_writers: int = 1,
        keep: int = 2,
        *,
        address: str | None = None,
        port_range: Any = None,
        peer_timeout: float = sockets.DEFAULT_PEER_TIMEOUT,
    ) -> None:
        counts = (
            check_count(num_writers, "num_writers", MAX_WRITERS),
            check_count(keep, "keep", MAX_KEEP),
        )
        network = NetworkConfig(
            None if address is None else sockets.check_address(address),
            None if port_range is None else sockets.check_port_range(port_range),
            sockets.check_peer_timeout(peer_timeout),
        )
        with naming_limits():
            self._origin = Coordinator(self, *counts, network).origin

    def __reduce__(self) -> tuple[Any, ...]:
        note_shared(self._origin)
        return _arrive, (self._origin,)

    def __repr__(self) -> str:
        return f"WeightChannel(num_writers={self._origin.num_writers}, keep={self._origin.keep})"

    def _joined(self) -> Member:
        member = self._member
        has_failed = member is not None and member.reason is not None and not member.has_board
        if member is None or member.pid != os.getpid() or has_failed:
            member = self._member = Member.of(self._origin, self)
        member.rejoin()
        return member

    def publish(
        self,
        state: Mapping[Any, Any],
        *,
        rank: int | None = None,
        version: int | None = None,
        dtype: Any = None,
    ) -> int:
        """Take a snapshot of this writer's entries, and return its version.

        The version exists once every rank has published that number. Without `version` each writer
        counts from 1. `dtype` is what the floating-point entries are cast to.
        """
        writers = self._origin.num_writers
        if rank is None and writers > 1:
            raise TypeError(f"this channel has {writers} writers, so each must give its rank=")
        own = _check_number(rank, "rank", writers - 1) or 0
        number = _check_number(version, "version", MAX_VERSION)
        cast = None if dtype is None else check_float(dtype)
        return publishing.publish(self._joined(), flatten(state, False), own, number, cast)

    def load(
        self,
        state: Mapping[Any, Any],
        *,
        version: int | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
        strict: bool = True,
    ) -> int | None:
        """Copy the newest version, or exactly `version`, into `state`, and return its number.

        It waits until there is one that is `newer_than` that number. If the time runs out, a call
        with `newer_than` or `timeout=0` returns None, and any other raises ChannelTimeoutError.
        With `strict=False`, entries that the version lacks are left as they are. If it raises,
        `state` is unchanged.
        """
        choice, member = _choice(version, newer_than, timeout), self._joined()
        if (commit := member.run(loading.prepare_load(member, state, choice, strict))) is None:
            return None
        # Unpacking is not a call, so Python raises no Ctrl-C between the copy and the return.
        try:
            *_, number = commit
        except BaseException as error:
            *_, number = commit.finish_despite(error)
        return number  # type: ignore[no-any-return]

    async def load_async(
        self,
        state: Mapping[Any, Any],
        *,
        version: int | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
        strict: bool = True,
    ) -> int | None:
        """`load` for asyncio. The copy itself blocks the loop, so no task sees it half done."""
        choice, member = _choice(version, newer_than, timeout), self._joined()
        commit = await member.run_async(loading.prepare_load(member, state, choice, strict))
        if commit is None:
            return None
        try:
            *_, number = commit
        except BaseException as error:
            *_, number = commit.finish_despite(error)
        return number  # type: ignore[no-any-return]

    def read(
        self,
        *,
        version: int | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
    ) -> tuple[int, dict[Any, Any]] | None:
        """A version's number and its whole tensors, on the CPU. It waits as `load` does.

        Entries that were not sharded are mapped, so a host's readers share one copy. They can still
        be changed, which no other reader sees.
        """
        choice, member = _choice(version, newer_than, timeout), self._joined()
        return member.run(loading.read(member, choice))

    async def read_async(
        self,
        *,
        version: int | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
    ) -> tuple[int, dict[Any, Any]] | None:
        choice, member = _choice(version, newer_than, timeout), self._joined()
        return await member.run_async(loading.read(member, choice))

    def status(self) -> WeightStatus:
        """The versions that are held, and how far each writer and reader has come."""
        member = self._joined()
        return WeightStatus.from_wire(member.run(member.ask(SlowWait("status()"), words.STATUS)))

    def close(self) -> None:
        """Close it for every process, and free its memory. Results of `read` stay valid."""
        member = self._joined()
        with suppress(ChannelClosedError, ChannelBrokenError):
            member.run(member.ask(SlowWait("closing a WeightChannel"), words.CLOSE))
        member.run(member.leave())

    def __enter__(self) -> "WeightChannel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _arrive(origin: Origin) -> WeightChannel:
    channel = WeightChannel.__new__(WeightChannel)
    channel._origin = origin
    return channel


def _check_number(value: Any, name: str, most: int) -> int | None:
    if value is None:
        return None
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    least = -1 if name == "newer_than" else 0
    if not (least <= float(number) <= most and float(number).is_integer()):
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}")
    return int(number)  # type: ignore[call-overload,no-any-return]


def _choice(version: Any, newer_than: Any, timeout: Any) -> Choice:
    if version is not None and newer_than is not None:
        raise TypeError("give either version or newer_than, not both")
    return Choice(
        _check_number(version, "version", MAX_VERSION),
        _check_number(newer_than, "newer_than", MAX_VERSION),
        check_timeout(timeout),
    )


def _finish_before_exit() -> None:
    for member in members.copy().values():
        member.run(publishing.wait_for_readers(member))
        member.published = None


at_exit(_finish_before_exit)
