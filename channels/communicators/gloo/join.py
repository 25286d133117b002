"""How the members of a Gloo group find each other.

Each puts its address in the store, and reads the others' once all are there. A member that has
joined removes its key. One that fails removes every key, since another may have been killed, and
those who are still waiting put theirs back.
"""

import os
import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from ...errors import ChannelBrokenError, ChannelClosedError, ChannelError
from ...platform import current_host
from ...platform.store import Store, current_job, open_store, pauses
from ..cpu.group import Vigil, name_ranks
from .group import Group

__all__ = ["distributed", "join", "new_id"]

#: For each attempt to connect, once every address is known. Gloo waits five times as long to be
#: called, and cannot be interrupted, so this also bounds how long it can delay an exit.
_CONNECT_SECONDS = 10.0
#: A short time-out should not split a group that is about to form.
_LEAST_CONNECT_SECONDS = 5.0
_POLL_SECONDS = 0.05
#: Time for the others to see a disagreement too.
_NOTICE_SECONDS = 0.5


def new_id() -> str:
    """It names the job in whose store the members meet, as actors may belong to several."""
    return f"tensorwire-gloo-{uuid.uuid4().hex}-{current_job() or ''}"


def distributed() -> Any:
    """`torch.distributed`, if it has Gloo."""
    try:
        module = import_module("torch.distributed")
    except ImportError as error:
        raise ImportError(f"GlooCommunicator needs torch; install it ({error})") from error
    if not (module.is_available() and module.is_gloo_available()):
        raise RuntimeError("GlooCommunicator needs Gloo, and this torch was built without it")
    return module


def join(
    group: Group,
    comm_id: object,
    store: Store | None,
    timeout: float | None,
    stops: Callable[[], bool],
) -> None:
    """After a failure, the caller leaves."""
    if not isinstance(comm_id, str) or not comm_id:
        raise ValueError("comm_id must come from GlooCommunicator.generate_communicator_id()")
    if store is None:
        named = re.fullmatch("tensorwire-gloo-[0-9a-f]{32}-([0-9a-f]+)", comm_id)
        store = open_store(comm_id, named[1] if named else None)
    _Meeting(group, store, f"gloo/{comm_id}/", stops).attend(timeout)


class _Meeting:
    """Gloo's constructor blocks, so the group's keeper runs it while the caller uses the store."""

    def __init__(self, group: Group, store: Store, prefix: str, stops: Callable[[], bool]) -> None:
        self._group, self._store, self._prefix, self._stops = group, store, prefix, stops
        self._keys = [f"{prefix}{rank}/{group.size}" for rank in range(group.size)]
        self._own_key = self._keys[group.rank]
        self._interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
        self._host = current_host().address()
        self._place = f"interface {self._interface}" if self._interface else self._host
        self._address: Future[bytes] = Future()
        self._addresses: Future[list[bytes]] = Future()
        self._outcome: Future[Exception | None] = Future()
        #: Gloo does not keep it alive.
        self._adapter = _adapter_class()(self._address, self._addresses)
        self._is_seated = True

    def attend(self, timeout: float | None) -> None:
        self._check_wanted()
        if self._group.size == 1:
            self._group.start(lambda: None, lambda _: None)
            return
        try:
            self._group.start(self._connect, self._outcome.set_result)
            self._meet(timeout)
        except BaseException:
            if self._is_seated:
                for key in self._store.keys(self._prefix):
                    self._store.delete(key)
            raise
        finally:
            self._addresses.cancel()  # releases the keeper, if it still waits for them
            del self._stops  # the keeper holds this object, and must not hold the communicator
        self._store.delete(self._own_key)  # every peer has greeted, and so has read it

    def _meet(self, timeout: float | None) -> None:
        rank, vigil = self._group.rank, Vigil(self._group.rank, timeout)
        awaited: list[Future[Any]] = [self._address, self._outcome]
        while not wait(awaited, _POLL_SECONDS, "FIRST_COMPLETED").done:
            self._check_wanted()
        if not self._address.done():
            raise ChannelError(
                f"rank {rank} cannot listen on {self._place}; GLOO_SOCKET_IFNAME chooses the "
                f"network interface ({self._outcome.result()})"
            )
        entries = self._gather(f"{self._place}\0".encode() + self._address.result(), vigil)
        places, addresses = zip(*(entry.split(b"\0", 1) for entry in entries), strict=True)
        self._addresses.set_result(list(addresses))
        others = ", ".join(dict.fromkeys(p.decode() for r, p in enumerate(places) if r != rank))
        vigil = Vigil(rank, None if timeout is None else max(timeout, _LEAST_CONNECT_SECONDS))
        while not wait([self._outcome], _POLL_SECONDS).done:
            self._check_wanted()
            vigil.seconds_left(f"connections between {self._place} and its peers on {others}")
        if error := self._outcome.result():
            raise ChannelBrokenError(
                f"rank {rank}, on {self._place}, cannot connect to its peers on {others}: {error}"
            )
        while silent := self._group.await_greetings(_POLL_SECONDS):
            self._check_wanted()
            vigil.seconds_left(f"{name_ranks(silent)} to finish joining")

    def _gather(self, entry: bytes, vigil: Vigil) -> list[bytes]:
        pause = pauses()
        self._claim(entry)
        while True:
            present = set(self._store.keys(self._prefix))
            if strangers := present.difference(self._keys):
                time.sleep(_NOTICE_SECONDS)
                rank, size = min(strangers).split("/")[-2:]
                raise ValueError(
                    f"rank {self._group.rank} has a world size of {self._group.size}, and rank "
                    f"{rank} of {size}"
                )
            if self._own_key not in present:
                self._claim(entry)
                continue
            missing = [rank for rank, key in enumerate(self._keys) if key not in present]
            if not missing:  # read only now: a member may have timed out, and come again
                entries = [self._store.get(key) for key in self._keys]
                missing = [rank for rank, found in enumerate(entries) if found is None]
                if not missing:
                    return list(filter(None, entries))
            self._check_wanted()
            time.sleep(min(next(pause), vigil.seconds_left(f"{name_ranks(missing)} to join")))

    def _claim(self, entry: bytes) -> None:
        if not self._store.set(self._own_key, entry, overwrite=False):
            self._is_seated = False
            raise ValueError(f"another member has joined this group as rank {self._group.rank}")

    def _check_wanted(self) -> None:
        if self._stops() or self._group.departure:  # the latter when the process is exiting
            raise ChannelClosedError(
                f"rank {self._group.rank} was stopped before its group had formed"
            )

    def _connect(self) -> Any:
        gloo = distributed().ProcessGroupGloo
        where = {"interface": self._interface} if self._interface else {"hostname": self._host}
        options = gloo._Options()
        options._timeout = timedelta(seconds=_CONNECT_SECONDS)
        options._threads = 1  # for Gloo's own collectives, which are not used
        try:
            options._devices = [gloo.create_device(**where, lazy_init=False)]
        except TypeError:  # a torch that always connects at once
            options._devices = [gloo.create_device(**where)]
        return gloo(self._adapter, self._group.rank, self._group.size, options)


@cache
def _adapter_class() -> Any:
    base: Any = distributed().Store

    class Adapter(base):  # type: ignore[misc]
        """Gloo sets one key, and gets one for each peer. Each ends in a rank."""

        def __init__(self, address: Future[bytes], addresses: Future[list[bytes]]) -> None:
            super().__init__()
            self._address, self._addresses = address, addresses

        def set(self, key: str, value: bytes) -> None:
            self._address.set_result(bytes(value))

        def get(self, key: str) -> bytes:
            return self._addresses.result()[int(key.rpartition("/")[2])]

        def wait(self, keys: list[str], timeout: object = None) -> None:
            self._addresses.result()

    return Adapter
