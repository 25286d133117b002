"""Actors and graphs for the tests that observe unordered graphs."""

import asyncio
import itertools
import time

from tensorwire.dag import InputNode, Loop
from tests.support.actors import Gate, Worker
from tests.support.plain_cluster import compile_plain


class Stage(Worker):
    def items(self, orders):
        """Stops at any gate among them. None is endless."""
        for order in itertools.count() if orders is None else orders:
            yield self.obey(order)

    def closing(self, order):
        try:
            yield from itertools.count()
        finally:
            self.obey(order)

    def nothing(self, seconds):
        time.sleep(seconds)
        yield from ()

    def is_odd(self, number):
        return number % 2

    def turn(self, orders):
        """Obeys the first order, and returns the others. None is endless."""
        if orders is None:
            return None, False
        self.obey(orders[0])
        return orders[1:], not orders[1:]


class AsyncStage:
    async def obey(self, order):
        if isinstance(order, Gate):
            await asyncio.to_thread(order.pass_through)
        elif isinstance(order, float):
            await asyncio.sleep(order)
        return 0

    async def items(self, orders):
        for order in orders:
            yield await self.obey(order)

    async def total(self, items):
        return len([item async for item in items])


def stream(actor, orders, method="items"):
    return actor.bind(method, orders, num_returns="streaming")


def looping(first, second, **options):
    with InputNode() as orders, Loop(orders, **options) as loop:
        rest, done = first.bind("turn", *loop.state, num_returns=2)
        rest = second.bind("echo", rest)
        loop.repeat(rest, until=done)
    return compile_plain(rest)
