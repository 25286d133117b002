"""Each message is received once, through Ctrl-C and from several threads."""

import itertools
from functools import partial

import numpy as np
import pytest

from tensorwire.channels._native import _core
from tensorwire.channels.communicators.host import communicator
from tests.support import leaks

from .interrupts import interrupted
from .members import MAX_WAIT, ONE_HOST, begin, on_kinds, receive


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
