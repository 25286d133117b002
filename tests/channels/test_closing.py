"""The reason that a channel, a group or a graph gives for having closed."""

import msgpack
import pytest

from tensorwire.channels import (
    ChannelBrokenError,
    ChannelClosedError,
    ChannelError,
    ChannelTimeoutError,
)
from tensorwire.channels.closing import CloseReason
from tensorwire.channels.errors import MismatchError


class OwnClosedError(ChannelClosedError):
    pass


def test_each_waiter_gets_an_error_of_its_own():
    reason = CloseReason.broken("rank 1 died", peer=1)
    first, second = reason.error(), reason.error()
    assert first is not second
    assert type(first) is ChannelBrokenError and "rank 1 died" in str(first)


def test_only_a_deliberate_close_is_clean():
    assert CloseReason("done").is_clean and CloseReason("done", OwnClosedError).is_clean
    assert not CloseReason.broken("lost").is_clean
    assert not CloseReason("made by a function", lambda text: ChannelClosedError(text)).is_clean


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (ChannelClosedError, ChannelClosedError),
        (ChannelBrokenError, ChannelBrokenError),
        (ChannelTimeoutError, ChannelTimeoutError),
        (MismatchError, MismatchError),
        (OwnClosedError, ChannelClosedError),
        (lambda text: NotImplementedError(text), RuntimeError),
        (KeyError, ChannelError),
    ],
)
def test_a_peer_gets_the_nearest_common_type(sent, arrives):
    fields = msgpack.unpackb(msgpack.packb(CloseReason("why", sent, 3).to_wire()))
    assert CloseReason.from_wire(fields) == CloseReason("why", arrives, 3)
