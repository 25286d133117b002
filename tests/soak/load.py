"""Open-loop clients, which check every token, and the weight updates."""

import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict

from ray.exceptions import ActorDiedError, RayActorError, TaskCancelledError

from tensorwire.dag import DeadlineExceededError
from tests.support.random_graphs import StepFailed

from .service import STEPS, WEIGHTS, Request, Spells, first_state, next_state, weight

#: A request that has not ended by then is lost.
PATIENCE = 60
UPDATE_SECONDS = 0.5
#: Requests arrive together, up to this many, so that batches form.
BURST = 3
_HABITS = {"reads": 80, "dawdles": 4, "cancels": 6, "drops": 5, "has a deadline": 5}


class Load:
    def __init__(self, seed, rate, services, trainer):
        self._rng, self._rate = random.Random(f"{seed}/load"), rate
        self._services, self._trainer = services, trainer
        self.faults, self.counts, self.is_stopping = Spells(), Counter(), False
        #: The last version that was published, and the last that was begun.
        self.published = self._begun = 1
        self._latencies = defaultdict(list)

    def latencies_so_far(self, service):
        return len(self._latencies.get(service.name, ()))

    def take_latencies(self):
        """By service, of the plain requests that met no fault."""
        latencies, self._latencies = self._latencies, defaultdict(list)
        return latencies

    async def run(self):
        """Raises at the first wrong or lost result."""
        tasks, due = {asyncio.create_task(self._update())}, time.monotonic()
        numbers = itertools.count()
        while not self.is_stopping:
            due += self._rng.expovariate(2 * self._rate / (1 + BURST))
            await asyncio.sleep(due - time.monotonic())
            service = self._rng.choice(self._services)
            for number in itertools.islice(numbers, self._rng.randint(1, BURST)):
                self.counts["requests"] += 1
                tasks.add(asyncio.create_task(self._client(service, due, *self._choose(number))))
            for task in [task for task in tasks if task.done()]:
                tasks.remove(task)
                task.result()
        await asyncio.gather(*tasks)
        ended = sum(count for name, count in self.counts.items() if name.startswith("requests "))
        assert ended == self.counts["requests"], self.counts

    async def _update(self):
        while not self.is_stopping:
            self._begun += 1
            try:
                await asyncio.wait_for(self._trainer.publish.remote(self._begun), PATIENCE)
                self.published = self._begun
                self.counts["weight updates"] += 1
            except RayActorError:
                pass  # the fault that killed it waits for its next version
            await asyncio.sleep(UPDATE_SECONDS)

    def _choose(self, number):
        rng = self._rng
        fails_in = rng.choice(STEPS) if rng.random() < 0.05 else None
        size = rng.choice([4, 4, 4, 500, 10_000])
        request = Request(number, rng.randint(1, 3), size, rng.randint(1, 10), fails_in)
        (habit,) = rng.choices(list(_HABITS), list(_HABITS.values()))
        options = {"priority": rng.choice([-1, 0, 0, 1])}
        if habit == "has a deadline":
            options["deadline"] = rng.uniform(0.001, 0.02)
        return request, habit, options, rng.randrange(request.tokens)

    async def _client(self, service, due, request, habit, options, leaves_at):
        faults, deaths = self.faults.mark, service.deaths.mark
        reading = self._read(service, request, habit, options, leaves_at)
        try:
            try:
                outcome = await asyncio.wait_for(reading, PATIENCE)
            except StepFailed as error:
                assert error.cause.args == (request.fails_in, request.number)
                outcome = "failed in a step"
            except DeadlineExceededError:
                assert "deadline" in options
                outcome = "past their deadline"
            except ActorDiedError:
                assert service.deaths.any_since(deaths), "no actor was killed"
                outcome = "struck by a death"
        except Exception as error:
            status = service.graph.status()
            raise AssertionError(f"{request} {habit} on {service.name}\n{status}") from error
        self.counts[f"requests {outcome}"] += 1
        if outcome == "answered" and habit == "reads" and not self.faults.any_since(faults):
            self._latencies[service.name].append(time.monotonic() - due)

    async def _read(self, service, request, habit, options, leaves_at):
        version, execute = self.published, service.graph.options(**options).execute_async
        stream = await execute(request=request, prompt=request.prompt())
        try:
            return await self._check(stream, request, version, habit, leaves_at)
        except (AssertionError, asyncio.CancelledError):
            stream.cancel()  # the traceback keeps it, and a fault may be waiting for its end
            raise

    async def _check(self, stream, request, version, habit, leaves_at):
        """No token may come from weights older than `version`."""
        turn, state = 0, first_state(request.prompt().reshape(request.pieces, -1).sum(1).tolist())
        while True:
            if turn == leaves_at and habit == "drops":
                return "dropped"
            if turn == leaves_at and habit == "cancels":
                stream.cancel()
            if turn == leaves_at and habit == "dawdles":
                await asyncio.sleep(0.05)
            try:
                token = await anext(stream)
            except StopAsyncIteration:
                assert turn == request.tokens and not request.fails_in, f"it ended at turn {turn}"
                return "answered"
            except TaskCancelledError:
                assert habit == "cancels" and turn >= leaves_at
                return "cancelled"
            turn, state = turn + 1, next_state(state)
            assert version <= token.version <= self._begun, f"{token} after version {version}"
            version = token.version
            assert token[:2] == (turn, state + weight(state % WEIGHTS, version)), token
            assert (
                token.logits.shape == (request.piece_size,) and (token.logits == token.value).all()
            )
            self.counts["tokens checked"] += 1
            self.counts["tokens from batches"] += token.batch_size > 1
