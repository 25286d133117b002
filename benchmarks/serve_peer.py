"""The serving workloads on Ray Serve, called through handles, with no HTTP in between."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from ray import serve
from ray.serve._private import replica

#: No request waits for a place, and none is logged.
_OPTIONS = {
    "max_ongoing_requests": 1000,
    "ray_actor_options": {"num_cpus": 0},
    "logging_config": {"log_level": "ERROR", "enable_access_log": False},
}
#: Calls go by gRPC, as they do in Serve's own throughput-optimized mode.
_BY_GRPC = {"_by_reference": False}


def listen_on_loopback() -> None:
    """Once it is built, a replica opens a port on every interface, and no setting changes that."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


@contextmanager
def running(application: Any) -> Iterator[Any]:
    """Gives the application's handle."""
    # A filter, because Serve sets the logger's level itself.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    serve.start(proxy_location="Disabled", logging_config=_OPTIONS["logging_config"])
    try:
        yield serve.run(application, route_prefix=None).options(**_BY_GRPC)
    finally:
        serve.shutdown()


@serve.deployment(**_OPTIONS)
class Echo:
    def __init__(self) -> None:
        listen_on_loopback()

    @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
    async def __call__(self, values: list[Any]) -> list[Any]:
        return values


@serve.deployment(**_OPTIONS)
class First:
    """The loop runs here, so a token costs one call to `Second`, and one item to the client."""

    def __init__(self, model: str, second: Any) -> None:
        from examples import split_model  # only here, as it takes seconds

        listen_on_loopback()
        self._part, self._new_cache = split_model.Part(model, 0, 2), split_model.Cache
        self._second, self._keys = second.options(**_BY_GRPC), count()

    async def __call__(self, tokens: list[int], length: int) -> AsyncIterator[int]:
        key, cache, done = next(self._keys), self._new_cache(length), False
        while not done:
            hidden = await self._forward(tokens, cache)
            # As an array, which Ray serializes far faster than a tensor.
            tokens, done = await self._second.remote(key, hidden.numpy(), length)
            yield tokens[0]

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def _forward(self, inputs: list[Any], caches: list[Any]) -> list[Any]:
        # In a thread, so that the event loop gathers the next batch meanwhile.
        return await asyncio.to_thread(self._part.run, inputs, caches)


@serve.deployment(**_OPTIONS)
class Second:
    def __init__(self, model: str) -> None:
        import torch

        from examples import split_model

        listen_on_loopback()
        self._part, self._new_cache = split_model.Part(model, 1, 2), split_model.Cache
        self._to_tensor = torch.tensor
        self._caches: dict[int, Any] = {}

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def __call__(
        self, keys: list[int], hidden: list[np.ndarray], lengths: list[int]
    ) -> list[tuple[list[int], bool]]:
        caches = [
            self._caches.pop(key, None) or self._new_cache(length)
            for key, length in zip(keys, lengths, strict=True)
        ]
        tokens = await asyncio.to_thread(self._part.run, [*map(self._to_tensor, hidden)], caches)
        results = []
        for key, token, cache in zip(keys, tokens, caches, strict=True):
            if not (done := self._part.is_complete(*token, cache)):
                self._caches[key] = cache
            results.append((token, done))
        return results
