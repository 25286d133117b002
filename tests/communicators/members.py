"""Members of a host group, on threads of this process or in processes of their own."""

import os
import pickle
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from tensorwire.channels import CPUCommunicator, GlooCommunicator, ReduceOp
from tensorwire.channels.platform import Host
from tensorwire.channels.platform.store import FileStore
from tests.support import children, leaks

MAX_WAIT = 60
#: Of float64: too many for a Gloo frame, and for one round among three members.
LARGE = 300_000

#: A thread that has a `machine` or an `address` here is on a host of its own.
where = threading.local()
_placement = Host.placement


def use_plain_hosts(monkeypatch):
    """On loopback, whether or not another test has started Ray."""

    def placement(host):
        return replace(_placement(host), machine=getattr(where, "machine", "host 0"))

    if "ray" in sys.modules:
        monkeypatch.setattr("tensorwire.channels.platform.ray_host.RAY_HOST", Host())
    monkeypatch.setattr(Host, "placement", placement)
    monkeypatch.setattr(Host, "address", lambda _: getattr(where, "address", "127.0.0.1"))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


@dataclass(frozen=True)
class Kind:
    """Ranks are dealt out to the hosts in turn."""

    name: str
    cls: type
    hosts: int

    def new_id(self, **settings):
        if self.hosts > 1:
            return self.cls.id_across_hosts(**settings)
        return self.cls.generate_communicator_id()

    def unjoined(self, size, comm_id=None, **options):
        member = self.cls(size, comm_id or self.new_id(), **options)
        if self.hosts > 1:
            member._store = FileStore(member._comm_id)  # not Ray's, which a child would lack
        return member

    def join(self, member, rank):
        where.machine = f"host {rank % self.hosts}"
        if member is not None:
            member.initialize(rank)

    @contextmanager
    def group(self, size, timeouts=None):
        """`timeouts` maps ranks to seconds."""
        members = copies(self.unjoined(size), size)
        with destroyed(members):
            on_each(members, self.join)
            for rank, seconds in (timeouts or {}).items():
                members[rank]._peers._timeout = seconds  # so that joining is not hurried
            yield members

    @contextmanager
    def group_with_process(self, size, rank, act=None):
        """The members here, with None at `rank`, and its process. That calls `act` with its
        member and a function to say things with, says "done", and waits."""
        members = copies(self.unjoined(size), size)
        elsewhere, members[rank] = members[rank], None
        with destroyed(members), self.process(elsewhere, rank, act) as child:
            on_each(members, self.join)
            yield members, child

    @contextmanager
    def process(self, member, rank, act=None):
        ours, theirs = children.CONTEXT.Pipe()
        child = children.CONTEXT.Process(target=_serve, args=(self, member, rank, act, theirs))
        with ours:
            with theirs:
                child.start()
            child.hear = lambda: ours.poll(MAX_WAIT) and ours.recv()
            try:
                yield child
            finally:
                child.kill()
                child.join()
                child.close()


ONE_HOST = Kind("one host", CPUCommunicator, 1)
TWO_HOSTS = Kind("two hosts", CPUCommunicator, 2)
GLOO = Kind("gloo", GlooCommunicator, 2)


def on_kinds(*kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda it: it.name, indirect=True)


def _serve(kind, member, rank, act, pipe):
    use_plain_hosts(pytest.MonkeyPatch())
    kind.join(member, rank)
    if act is not None:
        act(member, pipe.send)
    pipe.send("done")
    pipe.poll(None)
    os._exit(0)


@contextmanager
def destroyed(members):
    try:
        yield
    finally:
        for member in filter(None, members):
            member.destroy()


def copies(template, count):
    return [pickle.loads(pickle.dumps(template)) for _ in range(count)]


def begin(function, *arguments):
    """Runs it on a new thread, which cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_each(members, function):
    futures = [begin(function, member, rank) for rank, member in enumerate(members)]
    return [future.result(MAX_WAIT) for future in futures]


def errors_of(members, function):
    futures = [begin(function, member, rank) for rank, member in enumerate(members)]
    return [future.exception(MAX_WAIT) for future in futures]


def total(member, value=1.0, count=2, dtype="f8", op=ReduceOp.SUM):
    array = np.full(count, value, dtype)
    member.allreduce(array, array, op)
    assert (array == array[0]).all()
    return array[0]


def receive(member, peer):
    return member.recv((1,), "f8", peer)


def blocked(function, *arguments):
    future = begin(function, *arguments)
    assert not wait([future], 0.1).done
    return future


def has_heard(member, peer, messages):
    """Waits until that many of the peer's collective messages have reached the member."""
    (link,) = (link for link in member._group.collective if link.rank == peer)

    def count():
        link.fetch(0)
        return link.reader.received

    return leaks.eventually(lambda: count() >= messages)


def assert_usable(members):
    for member in members:
        member._peers._timeout = None
    assert on_each(members, total) == [sum(range(len(members)))] * len(members)


def assert_raised(error, kind, words):
    assert isinstance(error, kind) and words in str(error), repr(error)


def listening(pid="self"):
    """The addresses of the process's listening sockets, as the kernel prints them."""
    own = set(leaks.descriptors(pid).values())
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
