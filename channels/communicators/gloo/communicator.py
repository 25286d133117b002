"""A communicator for processes on any hosts, whose bytes travel over torch's Gloo."""

import os
import zlib
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

from ...control import tls
from ...control.group import Rendezvous
from ...errors import ChannelBrokenError, ChannelError
from ...platform import current_host
from ...platform.store import Store
from ..host.buffers import Output
from ..host.communicator import HostCommunicator
from ..host.group import HostGroup
from .bridge import GlooBridge

__all__ = ["GlooCommunicator"]

#: For each attempt to connect, once every address is known. Gloo waits five times as long to be
#: called, and cannot be interrupted.
_CONNECT_SECONDS = 10.0


class GlooCommunicator(HostCommunicator):
    """As CPUCommunicator, with the same results. The traffic is neither encrypted nor
    authenticated.

    A collective that fails leaves its buffers alone, so all members can repeat it. Rather than
    pair a repeat with another member's next call, it raises ValueError.

    Outside a graph, pickle one `GlooCommunicator(world_size)` to each process and `initialize` it.
    The members meet in `store`: by default Ray's, or without Ray one that serves this machine.
    """

    _completed_calls = 0
    _is_writing_result = False
    #: The fingerprint of the last collective, if it timed out or was interrupted.
    _unfinished: int | None = None

    def __init__(self, *args: Any, store: Store | None = None, **kwargs: Any) -> None:
        if store is not None and not all(hasattr(store, it) for it in Store.__abstractmethods__):
            raise TypeError(f"store must have set, get, delete and keys, and is {store!r}")
        self._store = store
        super().__init__(*args, **kwargs)

    @classmethod
    def generate_communicator_id(cls) -> str:
        return cls.id_across_hosts()

    @classmethod
    def check_usable(cls) -> None:
        _distributed()

    def _connect(self, group: HostGroup, rendezvous: Rendezvous) -> None:
        own = [current_host().placement().machine, tls.is_required()]
        machines, require_tls = zip(*rendezvous.gather(own), strict=True)
        if len(set(machines)) > 1 and any(require_tls):
            raise RuntimeError(tls.refusal("Gloo"))
        self._bridge = bridge = GlooBridge(group, _create_gloo_group(rendezvous))
        group.add(bridge)
        bridge.connect(rendezvous, machines, self._network())
        rendezvous.gather()
        rendezvous.close()

    def _run(
        self,
        call: bytes,
        algorithm: Callable[..., None],
        source: Any,
        output: Output | None,
        *options: Any,
    ) -> None:
        peers, result = self._messenger(), None
        if output is not None:
            elements = output.elements
            result = Output(self.allocate(elements, elements.shape), "recv_buf")
        made = peers.calls
        try:
            super()._run(call + self._history(call, source), algorithm, source, result, *options)
        except BaseException as error:
            if peers.calls != made:
                is_disagreement = isinstance(error, ValueError)
                self._unfinished = None if is_disagreement else _fingerprint(call, source)
            raise
        if output is not None and result is not None:
            self._is_writing_result = True
            output.elements[...] = result.elements
            output.finish()
        self._unfinished, self._is_writing_result = None, False
        self._completed_calls += 1

    def _history(self, call: bytes, source: Any) -> bytes:
        """Added to a call's description, so that members that are out of step disagree."""
        peers = self._messenger()
        if self._is_writing_result:  # the rank makes it differ even from a peer in the same state
            return b", after one that was cut short as it wrote a result on rank %d" % peers.rank
        if not (failures := peers.calls - self._completed_calls):
            return b""
        is_repeat = self._unfinished is not None and self._unfinished == _fingerprint(call, source)
        return b", after %d that failed" % failures + b", as a repeat" * is_repeat


def _fingerprint(call: bytes, source: Any) -> int:
    return zlib.crc32(b"" if source is None else source.view("u1"), zlib.crc32(call))


def _distributed() -> Any:
    """`torch.distributed`, if it has Gloo."""
    try:
        module = import_module("torch.distributed")
    except ImportError as error:
        raise ImportError(f"GlooCommunicator needs torch; install it ({error})") from error
    if not (module.is_available() and module.is_gloo_available()):
        raise RuntimeError("GlooCommunicator needs Gloo, and this torch was built without it")
    return module


def _create_gloo_group(rendezvous: Rendezvous) -> Any:
    gloo, rank = _distributed().ProcessGroupGloo, rendezvous.rank
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    host = current_host().address()
    place = f"interface {interface}" if interface else host
    others = ", ".join(
        dict.fromkeys(p for r, p in enumerate(rendezvous.gather(place)) if r != rank)
    )
    where = {"interface": interface} if interface else {"hostname": host}
    options = gloo._Options()
    options._timeout = timedelta(seconds=_CONNECT_SECONDS)
    options._threads = 1  # for Gloo's own collectives, which are not used
    try:
        try:
            options._devices = [gloo.create_device(**where, lazy_init=False)]
        except TypeError:  # a torch that always connects at once
            options._devices = [gloo.create_device(**where)]
    except RuntimeError as error:
        raise ChannelError(
            f"rank {rank} cannot listen on {place}; GLOO_SOCKET_IFNAME chooses the network "
            f"interface ({error})"
        ) from None
    store = _store_for(rendezvous)  # Gloo does not keep it alive
    try:
        return gloo(store, rank, rendezvous.size, options)
    except RuntimeError as error:
        raise ChannelBrokenError(
            f"rank {rank}, on {place}, cannot connect to its peers on {others}: {error}"
        ) from None
    finally:
        del options  # a traceback would keep its device listening


def _store_for(rendezvous: Rendezvous) -> Any:
    class Addresses(_distributed().Store):  # type: ignore[misc]
        """Gloo sets one key, and then gets one for each peer. Each ends in a rank."""

        def set(self, key: str, value: bytes) -> None:
            self.by_rank = rendezvous.gather(bytes(value))

        def get(self, key: str) -> bytes:
            return bytes(self.by_rank[int(key.rpartition("/")[2])])

        def wait(self, keys: list[str], timeout: object = None) -> None:
            """`set` has waited for all."""

    return Addresses()
