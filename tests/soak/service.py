"""A serving graph whose every token can be predicted.

front.split -> models.embed (each piece, batched) -> front.prefill
    -> loop of models.decode (batched, with the newest weights) -> back.render
"""

import asyncio
import os
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tensorwire.dag import InputNode, Loop, Replicas, batched
from tests.chaos.trial import ask, new_actor
from tests.support.random_graphs import StepFailed

WEIGHTS = 1 << 17
STEPS = ("split", "embed", "prefill", "decode", "render")


class Request(NamedTuple):
    number: int
    pieces: int
    piece_size: int
    tokens: int
    #: The step that raises an error for it, if any.
    fails_in: str | None

    def prompt(self):
        return np.arange(self.pieces * self.piece_size) + self.number

    def visit(self, step):
        if self.fails_in == step:
            raise StepFailed(step, self.number)


class Token(NamedTuple):
    turn: int
    value: int
    version: int
    batch_size: int
    #: Some are large enough to stay in shared memory while the client reads them.
    logits: np.ndarray


def weight(index, version):
    return index * 3 + version * 1_000_003


def first_state(sums):
    return hash(tuple(sums)) % (1 << 40)


def next_state(state):
    return (state * 48_271 + 11) % (1 << 40)


class Actor:
    def pid(self):
        return os.getpid()


class Trainer(Actor):
    def __init__(self, channel):
        self.channel = channel

    def publish(self, version):
        self.channel.publish({"w": weight(np.arange(WEIGHTS), version)}, version=version)


class Front(Actor):
    def split(self, request, prompt):
        yield from prompt.reshape(request.pieces, -1)
        request.visit("split")

    def prefill(self, request, sums):
        request.visit("prefill")
        return {"turn": 0, "state": first_state(sums), "pages": np.ones(request.piece_size)}


def _each(function, *columns):
    """An error fails only its own call of the batch."""
    results = []
    for arguments in zip(*columns, strict=True):
        try:
            results.append(function(*arguments))
        except StepFailed as error:
            results.append(error.with_traceback(None))
    return results


class Model(Actor):
    def __init__(self, channel):
        self.channel, self.state = channel, {"w": np.zeros(WEIGHTS, np.int64)}
        self.version = channel.load(self.state)

    @batched(max_size=8)
    def embed(self, requests, pieces):
        return _each(
            lambda request, piece: request.visit("embed") or int(piece.sum()), requests, pieces
        )

    @batched(max_size=8)
    def decode(self, requests, caches):
        def turn(request, cache):
            cache.update(turn=cache["turn"] + 1, state=next_state(cache["state"]))
            if is_last := cache["turn"] == request.tokens:
                request.visit("decode")
            value = cache["state"] + int(self.state["w"][cache["state"] % WEIGHTS])
            logits = np.full(request.piece_size, value)
            return Token(cache["turn"], value, self.version, len(caches), logits), cache, is_last

        newer = self.channel.load(self.state, newer_than=self.version, timeout=0)
        self.version = newer or self.version
        return _each(turn, requests, caches)


class Back(Actor):
    #: A test raises it, to see that the run notices.
    delay = 0

    async def render(self, request, token):
        if token.turn == request.tokens:
            await asyncio.sleep(self.delay)
            request.visit("render")
        return token


class Spells:
    """Times of trouble. One thread makes them, and another asks whether it met one."""

    def __init__(self):
        self.mark = 0  # odd during one

    @contextmanager
    def one(self):
        self.mark += 1
        yield
        self.mark += 1

    def any_since(self, mark):
        return mark % 2 == 1 or mark != self.mark


class Service:
    """One replica, the veteran, is never killed, since a death would hide what it has leaked."""

    def __init__(self, name, channel):
        self.name, self.channel, self.deaths = name, channel, Spells()
        self.actors = {
            "front": new_actor(Front),
            "back": new_actor(Back),
            "veteran": self.new_model(),
            "recruit": self.new_model(),
        }
        front, back, *models = self.actors.values()
        self.models = Replicas(models)
        with InputNode() as inp:
            sums = self.models.embed.bind(inp.request, front.split.bind(inp.request, inp.prompt))
            with Loop(front.prefill.bind(inp.request, sums.collect()), max_active=16) as loop:
                decode = self.models.decode.options(num_returns=3)
                token, cache, is_last = decode.bind(inp.request, *loop.state)
                loop.repeat(cache, until=is_last)
            output = back.render.bind(inp.request, token)
        self.graph = output.compile(stream_buffer_items=4)

    def new_model(self):
        return new_actor(Model, self.channel)

    def pid(self, role):
        return ask(self.actors[role], "pid")

    def serving_pids(self):
        members = [*self.graph._session.roster.members.values()]
        return {one.placement.pid for one in members if one.has_served and not one.is_leaving}
