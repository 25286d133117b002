"""Each message is received once, through Ctrl-C and from several threads."""

import itertools
import signal
import threading
from functools import partial

import numpy as np
import pytest

from tensorwire.channels._native import _core
from tensorwire.channels.communicators.host import communicator, messenger
from tests.support import leaks

from .interrupts import interrupted
from .members import MAX_WAIT, ONE_HOST, begin, on_kinds, receive, total


@pytest.mark.parametrize("allocator", [None, np.empty])
def test_an_interrupted_recv_loses_no_message(kind, allocator):
    with kind.group(2) as (first, second):
        for at in itertools.count():
            for value in (at, -1):
                second.send(np.array([float(value)]), 0)
            leaks.eventually(lambda: _core.wait((first._group.direct[1].reader,), 0) is not None)
            if not interrupted(partial(first.recv, (1,), "f8", 1, allocator), at):
                break
            assert receive(first, 1) == at
            assert receive(first, 1) == -1
        assert at > 5


@on_kinds(ONE_HOST)
def test_a_message_that_another_thread_takes_meanwhile_is_not_received_twice(kind, monkeypatch):
    def let_another_thread_receive(*arguments):
        monkeypatch.setattr(communicator, "wrap", wrap)
        assert begin(receive, first, 1).result(MAX_WAIT) == 1
        return wrap(*arguments)

    wrap = communicator.wrap
    with kind.group(2) as (first, second):
        for value in (1.0, 2.0):
            second.send(np.array([value]), 0)
        monkeypatch.setattr(communicator, "wrap", let_another_thread_receive)
        assert receive(first, 1) == 2


@on_kinds(ONE_HOST)
def test_a_waiting_recv_leaves_collectives_to_a_thread_that_takes_them_over(kind, monkeypatch):
    def wait(sources, seconds):
        if first._group.direct[1].reader in sources:
            waits.append(sources)
        return _core.wait(sources, seconds)

    waits = []
    with kind.group(2) as (first, second):
        monkeypatch.setattr(messenger, "wait", wait)
        theirs = begin(total, second)
        waiter = begin(lambda: (total(first), receive(first, 1)[0]))
        assert theirs.result(MAX_WAIT) == 2
        leaks.eventually(lambda: waits)
        for member in (first, second):
            member._peers.begin(b"a call that is slow to take its piece")
        theirs = begin(second._peers.swap, [b"piece", b""], "u1")
        leaks.eventually(lambda: len(waits) > 1 or waiter.done())
        second.send(np.array([5.0]), 0)
        assert waiter.result(MAX_WAIT) == (2, 5)
        assert first._peers.swap([b"", b""], "u1")[1].tobytes() == b"piece"
        theirs.result(MAX_WAIT)


@on_kinds(ONE_HOST)
def test_pieces_stay_in_order_if_one_is_fetched_while_a_round_waits_for_it(kind):
    def fetch(*_):
        theirs.append(begin(second.allreduce, given, np.empty_like(given)))
        first._group.collective[0].fetch(MAX_WAIT)

    def once_waiting():
        leaks.eventually(lambda: first._peers.calls)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    given, ours, theirs = np.arange(65536.0), np.zeros(65536), []  # two pieces each
    previous = signal.signal(signal.SIGUSR1, fetch)
    try:
        with kind.group(2) as (first, second):
            first._peers._brief = MAX_WAIT
            begin(once_waiting)
            first.allreduce(ours, ours)
            theirs[0].result(MAX_WAIT)
            np.testing.assert_array_equal(ours, given)
    finally:
        signal.signal(signal.SIGUSR1, previous)
