"""Members of a CPU group, on threads of this process or in processes of their own."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from tensorwire.channels.communicators.cpu.communicator import CPUCommunicator

MAX_WAIT = 60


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


def copies(template, count):
    return [pickle.loads(pickle.dumps(template)) for _ in range(count)]


@contextmanager
def group(size, timeouts=None):
    """`timeouts` maps ranks to seconds."""
    comm_id, timeouts = CPUCommunicator.generate_communicator_id(), timeouts or {}
    members = [CPUCommunicator(size, comm_id) for _ in range(size)]
    try:
        on_each(members, CPUCommunicator.initialize)
        for rank, seconds in timeouts.items():
            members[rank]._peers._timeout = seconds  # so that joining is not hurried
        yield members
    finally:
        for member in members:
            member.destroy()


_PROGRAM = """
import os, sys, time
import numpy as np
from tensorwire.channels.communicators.cpu.communicator import CPUCommunicator
member = CPUCommunicator(int(sys.argv[1]), sys.stdin.readline().strip(), int(sys.argv[2]))
exec(sys.argv[3])
print("done", flush=True)
sys.stdin.read()
"""


@contextmanager
def group_with_process(size, rank, code=""):
    """The members here, with None at `rank`, and its process, which runs `code` and waits."""
    comm_id = CPUCommunicator.generate_communicator_id()
    command = [sys.executable, "-c", _PROGRAM, str(size), str(rank), code]
    members = [None if r == rank else CPUCommunicator(size, comm_id) for r in range(size)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            print(comm_id, file=child.stdin, flush=True)
            on_each(members, lambda member, r: member and member.initialize(r))
            yield members, child
        finally:
            child.kill()
            for member in filter(None, members):
                member.destroy()
