"""However a step ends, its arguments are freed without the garbage collector.

An idle actor may never collect, and an argument can hold shared memory.
"""

import asyncio
import gc
import weakref

import pytest
from ray.exceptions import RayTaskError

from tensorwire.dag import InputNode, batched
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually


class Argument:
    def __init__(self, fails):
        self.fails = fails


class Holder:
    def __init__(self):
        gc.disable()
        self.arguments, self.begun = weakref.WeakSet(), 0

    def counts(self):
        return self.begun, len(self.arguments)

    def _begin(self, argument):
        self.arguments.add(argument)
        self.begun += 1
        if argument.fails:
            raise ValueError("as asked")

    def call(self, argument):
        self._begin(argument)

    @batched(max_size=2)
    def call_batched(self, arguments):
        return [self._begin(argument) for argument in arguments]

    @batched(max_size=2)
    def return_errors(self, arguments):
        results = []
        for argument in arguments:
            try:
                results.append(self._begin(argument))
            except ValueError as error:
                results.append(error)
        return results

    def generate(self, argument):
        self._begin(argument)
        while True:
            yield


class AsyncHolder(Holder):
    async def wait(self, argument):
        self._begin(argument)
        await asyncio.Event().wait()

    async def generate_async(self, argument):
        self._begin(argument)
        while True:
            yield

    async def wait_in_a_generator(self, argument):
        yield await self.wait(argument)

    async def relay(self, argument):
        async for item in self.wait_in_a_generator(argument):
            yield item

    async def raise_when_cancelled(self, argument):
        try:
            yield await self.wait(argument)
        except asyncio.CancelledError:
            raise KeyError("in the clean-up") from None


SYNC = ("call", "call_batched", "return_errors", "generate")
ASYNC = ("wait", "generate_async", "wait_in_a_generator", "relay", "raise_when_cancelled")


@pytest.fixture(scope="module")
def holders(local_cluster):
    actors = {kind: local_cluster.remote(kind).remote() for kind in (Holder, AsyncHolder)}
    yield actors
    for actor in actors.values():
        local_cluster.kill(actor)


@pytest.mark.parametrize("ending", ["error", "cancel", "teardown"])
@pytest.mark.parametrize(
    ("kind", "method"), [(Holder, name) for name in SYNC] + [(AsyncHolder, n) for n in SYNC + ASYNC]
)
def test_a_steps_arguments_are_freed(ray, holders, kind, method, ending):
    def counts():
        return ray.get(actor.counts.remote())

    actor = holders[kind]
    begun, held = counts()
    with InputNode() as argument:
        output = getattr(actor, method).bind(argument)
    with output.compile(ordered=False, teardown_timeout=0.2) as graph:
        ref = graph.execute(Argument(fails=ending == "error"))
        eventually(lambda: counts()[0] > begun)
        if ending == "error":
            with pytest.raises(RayTaskError, match=r"(?s)in _begin.*as asked"):
                ref.get(MAX_WAIT)
        elif ending == "cancel":
            ref.cancel()
        else:
            graph.teardown()
        eventually(lambda: counts()[1] == held)
