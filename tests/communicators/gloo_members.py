"""Members of a Gloo group, on threads of this process or in processes of their own."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from tensorwire.channels import GlooCommunicator
from tensorwire.channels.platform.store import FileStore

from .calls import total
from .cpu_members import on_each

#: Of float64: too many for a frame, and for one step among three members.
LARGE = 300_000


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def unjoined(size, comm_id, **options):
    """On files, whether or not another test has started Ray."""
    return GlooCommunicator(size, comm_id, store=FileStore(comm_id), **options)


@contextmanager
def group(size, timeouts=None):
    """`timeouts` maps ranks to seconds."""
    comm_id = GlooCommunicator.generate_communicator_id()
    members = [unjoined(size, comm_id) for _ in range(size)]
    try:
        on_each(members, GlooCommunicator.initialize)
        for rank, seconds in (timeouts or {}).items():
            members[rank]._peers.timeout = seconds  # so that joining is not hurried
        yield members
    finally:
        for member in members:
            member.destroy()


_PROGRAM = """
import os, sys, time
import numpy as np
from tensorwire.channels import GlooCommunicator
member = GlooCommunicator(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
exec(sys.argv[4])
print("done", flush=True)
sys.stdin.read()
"""


@contextmanager
def process(size, comm_id, rank, code=""):
    """It joins, runs `code`, says "done", and exits when its input is closed."""
    command = [sys.executable, "-c", _PROGRAM, str(size), comm_id, str(rank), code]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def group_with_process(size, rank, code=""):
    """The members here, with None at `rank`, and its process."""
    comm_id = GlooCommunicator.generate_communicator_id()
    members = [None if r == rank else unjoined(size, comm_id) for r in range(size)]
    try:
        with process(size, comm_id, rank, code) as child:
            on_each(members, lambda member, r: member and member.initialize(r))
            yield members, child
    finally:
        for member in filter(None, members):
            member.destroy()
        FileStore(comm_id).delete(f"gloo/{comm_id}/{rank}/{size}")  # if it was killed at once


def assert_usable(members):
    for member in members:
        member._peers.timeout = None
    assert on_each(members, total) == [sum(range(len(members)))] * len(members)


def assert_raised(error, kind, words):
    assert isinstance(error, kind) and words in str(error), repr(error)
