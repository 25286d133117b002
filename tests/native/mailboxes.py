"""A driver's and an actor's mailbox in one process, for tests that drive them directly."""

import os
import pickle
import struct
from contextlib import ExitStack

from tensorwire.channels._native import _core

from .rig import MB, Ring, new_notifier

VALUE, BESIDE, END, ERROR, HELLO, CREDIT, CANCEL, DONE, NOTICE = range(9)
#: The channels.
INPUT, OUTPUT = range(2)
_ITEMS, _SINGLE = range(2)


def envelope(kind, execution=0, channel=0, index=0, weight=0, data=b""):
    return struct.pack("QQQII", execution, index, weight, channel | kind << 24, len(data)) + data


def load(_edge, message):
    return pickle.loads(b"".join(message) if isinstance(message, list) else message)


class When(_core.Condition):
    def __init__(self, _, is_met):
        self.is_met = is_met


def _raise(_slots, error, _unsent=None):
    raise error


def _edge(channel, block, taps, is_stream, ring):
    peers = () if ring is None else (0,)
    return channel, block, peers, taps, is_stream, False, True, True, ring, None


class Pair(ExitStack):
    """An execution's input is a list. One block of the actor passes its items to another, which
    sends them to the driver's port 0. The actor runs only when it is told to.

    `link` gets the writer of the actor's envelopes, and returns what stands in its place."""

    def __init__(
        self, max_items=4, max_bytes=MB, capacity=4, link=lambda writer: writer, is_awaited=True
    ):
        super().__init__()
        home, away, self.alarm = new_notifier(), new_notifier(), new_notifier()
        self.callback(self.alarm.close)
        self.down, self.inputs, self.up, self.outputs = (
            self.enter_context(Ring(capacity, notifiers=notifiers))
            for notifiers in [(home, away), (home, away), (away, home), (away, home)]
        )
        self.driver = _core.Mailbox(
            ((self.down.writer, self.up.reader, True, is_awaited),),
            (
                _edge(INPUT, -1, (), False, self.inputs.writer),
                _edge(OUTPUT, -1, ((0, 0),), True, self.outputs.reader),
            ),
            ((_ITEMS, -1),),
            (),
            *(max_items, max_bytes, self.alarm),
        )
        self.driver.max_running = 1024
        self.actor = actor = _core.Mailbox(
            ((link(self.up.writer), self.down.reader, False, False),),
            (
                _edge(INPUT, -1, ((0, 0),), False, self.inputs.reader),
                _edge(-1, 0, ((1, 0),), True, None),
                _edge(OUTPUT, 1, (), True, self.outputs.writer),
            ),
            ((_SINGLE, -1), (_ITEMS, -1)),
            ((0, 3, 0, 1, _core.BLOCK_EXPANDS, (), [None] * 2), (3, 5, 1, 2, 0, (), [None])),
            *(max_items, max_bytes, None),
        )
        actions = (
            _core.taking(actor, 0, load, 0, _raise),
            self._advance,
            _core.putting(actor, 1, None, 1, _raise),
            _core.taking(actor, 1, load, 0, _raise),
            _core.putting(actor, 2, pickle.dumps, 0, _raise),
        )
        self.callback(os.close, counters := _core.memfd_create("counters"))
        executor = _core.Executor(counters, 1, [None] * len(actions))
        actor.attach(executor, actions)
        for part in (executor, actor, self.driver):
            self.callback(part.close)
        self.callback(actor.events.clear)

    def _advance(self, slots):
        if self.actor.item < len(slots[0]):
            slots[1] = slots[0][self.actor.item]
        else:
            self.actor.verdict = _core.VERDICT_EXHAUSTED

    def submit(self, items):
        activation = self.driver.begin()
        assert self.driver.commit(activation, self.driver.stage((pickle.dumps(items),)), False)
        return activation

    def step(self):
        """The actor runs for a short while."""
        if self.actor.dispatch():
            self.actor.garbage.clear()
            while self.actor.events:
                if len(event := self.actor.events.pop()) > 1:
                    event[0].unpin()

    def settle(self):
        """Both go on until neither has anything left to do."""
        while True:
            self.step()
            self.driver.exchange()
            is_busy = _core.wait((self.actor,), 0) is not None
            rings = self.down, self.inputs, self.up, self.outputs
            is_on_its_way = any(ring.reader.has_message for ring in rings)
            if not (is_busy or is_on_its_way or self.actor.is_dirty or self.driver.is_dirty):
                return


def take(activation, most=None):
    """The items that have come."""
    items = []
    while len(items) != most and (token := activation.peek(0)) is not None:
        items.append(load(*token[1:]))
        del activation[0, token[0], 1]
    return items
