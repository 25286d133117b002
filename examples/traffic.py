"""The requests of the demo and of its benchmark, and a client that sends and times them."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable
from itertools import starmap
from typing import NamedTuple

PROMPTS = [
    "The history of the city begins",
    "Once upon a time, a young engineer",
    "The village is located in",
    "After three days at sea, with little water and no wind, the captain decided to",
    "The telescope was used to",
    "Chess is a game",
    "The railway line was opened in 1865, and for the next hundred years it",
    "In the morning",
    "The garden was designed by",
    "When the train finally reached the station, the passengers",
    "The university offers",
    "In the winter of 1812,",
    "He was born in a small town, and after the war he moved to Paris, where he",
    "Music is",
    "The film tells the story of",
    "The castle was built in 1240 by",
]
#: For each request, at most.
NEW_TOKENS = 64
#: The mean number of seconds between two arrivals.
GAP = 0.03


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    #: In seconds from the start.
    arrival: float = 0.0

    @property
    def length(self) -> int:
        return len(self.prompt) + self.new_tokens


class Outcome(NamedTuple):
    #: The new tokens of each request.
    tokens: list[list[int]]
    #: From the first arrival to the last token.
    tokens_per_second: float
    #: The median number of seconds from a request's arrival to its first token.
    first_token: float


def at_random(prompts: list[list[int]], most_tokens: int, seed: int = 0) -> list[Request]:
    """They arrive as a Poisson process, and each asks for half to all of `most_tokens`."""
    generator, arrival, requests = random.Random(seed), 0.0, []
    for prompt in prompts:
        new_tokens = generator.randint((most_tokens + 1) // 2, most_tokens)
        requests.append(Request(prompt, new_tokens, arrival))
        arrival += generator.expovariate(1 / GAP)
    return requests


def replay(
    requests: list[Request],
    generate: Callable[[Request], AsyncIterator[int]],
    show: Callable[[int, int | None], None] = lambda *_: None,
) -> Outcome:
    """Calls `show(request number, token)` as tokens arrive, and with None at the end of a text."""
    waits = []

    async def send(number: int, request: Request) -> list[int]:
        await asyncio.sleep(request.arrival)
        tokens: list[int] = []
        async for token in generate(request):
            if not tokens:
                waits.append(time.perf_counter() - start - request.arrival)
            tokens.append(token)
            show(number, token)
        show(number, None)
        return tokens

    async def send_all() -> list[list[int]]:
        return await asyncio.gather(*starmap(send, enumerate(requests)))

    start = time.perf_counter()
    texts = asyncio.run(send_all())
    rate = sum(map(len, texts)) / (time.perf_counter() - start)
    return Outcome(texts, rate, statistics.median(waits))
