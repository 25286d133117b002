"""What a member logs, where no call can tell it."""

import logging
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from tensorwire.channels import ChannelBrokenError, CPUCommunicator, waiting
from tensorwire.channels import collective as col
from tensorwire.channels.collective import backends, groups
from tests.collective.members import SECONDS, add, join, on
from tests.communicators.members import begin
from tests.support.leaks import eventually


@contextmanager
def records():
    handler, found = logging.Handler(), []
    handler.emit = found.append
    logging.getLogger("tensorwire").addHandler(handler)
    try:
        yield found
    finally:
        logging.getLogger("tensorwire").removeHandler(handler)


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_failure_to_form_is_logged_unless_a_call_raises_it(workers, name, is_awaited):
    def fail_to_form(_index):
        may_fail = threading.Event()

        class Faulty(CPUCommunicator):
            def initialize(self, rank):
                may_fail.wait(SECONDS)
                raise OSError("no such fabric")

        with records() as logged, mock.patch.dict(backends._registered, FAULTY=Faulty):
            join(0, 1, name, "faulty")
            member = groups._memberships[name]
            call = begin(add, 0, name) if is_awaited else None
            eventually(lambda: len(member._waiters) == is_awaited)
            may_fail.set()
            assert call is None or isinstance(call.exception(SECONDS), OSError)
            member._thread.join(SECONDS)
        return [logging.Formatter().format(record) for record in logged]

    (logged,) = on(workers[:1], fail_to_form)
    assert len(logged) == (not is_awaited)
    assert all(
        name in text and "in initialize" in text and "no such fab" in text for text in logged
    )


def test_an_error_of_the_device_between_calls_is_logged(workers, name):
    def fail_between_calls(_index):
        join(0, 1, name)
        add(0, name)
        with records() as logged:
            groups._memberships[name]._on_device_failure(ChannelBrokenError("a link is down"))
        return [str(record.exc_info[1]) for record in logged]

    assert on(workers[:1], fail_between_calls) == [["a link is down"]]


def test_a_wait_for_a_member_that_never_joins_is_logged(workers, name):
    def wait_alone(_index):
        with records() as logged, mock.patch.object(waiting, "FIRST_WARNING_SECONDS", 0.05):
            join(0, 2, name, gloo_timeout=-1)
            call = begin(add, 0, name)
            text = eventually(lambda: logged)[0].getMessage()
            col.destroy_collective_group(name)
            call.exception(SECONDS)
        return text

    assert "for the other members to join" in on(workers[:1], wait_alone)[0]
