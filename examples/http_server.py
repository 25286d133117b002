"""Serves the demo's model over HTTP on loopback, with Starlette and server-sent events.

POST /generate {"prompt": "...", "max_new_tokens": 32} streams a text, and PUT /model
{"model": "..."} swaps the model. docs/serving.md explains the design.
"""

import argparse
import asyncio
import json
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import common  # before ray
import ray
import uvicorn
from pipeline_generate import MODEL, Stage, bind_loop
from ray.exceptions import RayError
from split_model import Tokenizer
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from tokenizers.decoders import DecodeStream
from traffic import NEW_TOKENS

from tensorwire.dag import CapacityExceededError, CompiledDAG, StreamRef

MAX_BODY_BYTES = 1 << 20


@dataclass(frozen=True)
class Version:
    """A model with actors and a graph of its own, so that no request can use parts of two."""

    name: str
    tokenizer: Tokenizer
    graph: CompiledDAG

    @classmethod
    async def start(cls, name: str, max_requests: int) -> "Version":
        """Raises ValueError if the model cannot be loaded."""
        try:
            tokenizer = await asyncio.to_thread(Tokenizer, name)
            first, second = (ray.remote(Stage).remote(name, rank, 2) for rank in (0, 1))
            tokens = bind_loop(first.forward, second.sample)
            graph = await tokens.compile_async(max_inflight_executions=max_requests)
        except (OSError, ValueError, RayError) as error:
            raise ValueError(f"cannot load {name!r}: {error}") from error
        return cls(name, tokenizer, graph)

    async def retire(self) -> None:
        with suppress(RayError):  # an actor has died, and its requests have been told
            await self.graph.drain_async()  # teardown alone would cancel the streams
        await self.graph.teardown_async(kill_actors=True)


class Events(StreamingResponse):
    """The reply to one request. However it ends, what is left of the execution is cancelled."""

    def __init__(self, version: Version, prompt: list[int], stream: StreamRef) -> None:
        self.version, self.prompt, self.stream = version, prompt, stream
        headers = {"Cache-Control": "no-store"}
        super().__init__(self.events(), headers=headers, media_type="text/event-stream")

    async def __call__(self, *connection: Any) -> None:
        async with self.stream:  # Starlette returns when the client disconnects
            await super().__call__(*connection)

    async def events(self) -> AsyncIterator[str]:
        def event(name: str, **fields: Any) -> str:
            return f"event: {name}\ndata: {json.dumps(fields)}\n\n"

        tokenizer, tokens = self.version.tokenizer, []
        decoder = DecodeStream(self.prompt, skip_special_tokens=True)
        try:
            async for (token,) in self.stream:
                tokens.append(token)
                # It holds back the start of a character that spans several tokens.
                text = decoder.step(tokenizer.inner.backend_tokenizer, token) or ""
                yield event("token", id=token, text=text)
        except RayError as error:
            yield event("error", error=str(error))
        else:
            yield event(
                "done", model=self.version.name, text=tokenizer.decode(self.prompt + tokens)
            )


async def read_fields(request: Request, **defaults: Any) -> list[Any]:
    """The values of a JSON object's fields. Each must have the type of its default."""
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.keys() - defaults:
        raise HTTPException(400, f"the body must be an object with only {' and '.join(defaults)}")
    for name, value in fields.items():
        if type(value) is not (kind := type(defaults[name])):
            raise HTTPException(400, f"{name} must be of type {kind.__name__}")
    return [*(defaults | fields).values()]


class Service:
    def __init__(self, version: Version, max_requests: int) -> None:
        self.version, self.max_requests = version, max_requests
        self.swapping = asyncio.Lock()
        self.retiring: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request) -> Response:
        text, new_tokens = await read_fields(request, prompt="", max_new_tokens=NEW_TOKENS)
        if new_tokens < 1:
            raise HTTPException(400, "max_new_tokens must be at least 1")
        version = self.version  # nothing is awaited from here to `execute_async`
        try:
            prompt = version.tokenizer.encode(text, new_tokens)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        try:
            length = len(prompt) + new_tokens
            stream = await version.graph.execute_async(prompt=prompt, length=length)
        except CapacityExceededError:
            raise HTTPException(503, "too many requests", {"Retry-After": "1"}) from None
        except RayError as error:
            raise HTTPException(500, str(error)) from None
        return Events(version, prompt, stream)

    async def swap(self, request: Request) -> Response:
        (name,) = await read_fields(request, model="")
        async with self.swapping:
            try:
                new = await Version.start(name, self.max_requests)
            except ValueError as error:
                raise HTTPException(400, str(error)) from None
            old, self.version = self.version, new
        self.retiring.add(task := asyncio.create_task(old.retire()))
        task.add_done_callback(self.retiring.discard)
        return JSONResponse({"model": name})

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield  # on SIGTERM, uvicorn stops listening and lets every reply finish before this resumes
        await asyncio.gather(self.version.retire(), *self.retiring)


def refuse(_: Request, error: HTTPException) -> Response:
    # In ASCII, since the message may quote a name that is not valid text.
    body = json.dumps({"error": error.detail})
    return Response(body, error.status_code, error.headers, "application/json")


async def serve(listener: socket.socket, model: str, max_requests: int) -> None:
    service = Service(await Version.start(model, max_requests), max_requests)
    routes = [
        Route("/generate", service.generate, methods=["POST"]),
        Route("/model", service.swap, methods=["PUT"]),
    ]
    app = Starlette(
        routes=routes, exception_handlers={HTTPException: refuse}, lifespan=service.lifespan
    )
    print(f"Serving {model} at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="GPT-2 or Llama; a hub name or a folder")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    limit = "more than so many at once are refused (default: %(default)s)"
    add("--max-requests", type=common.positive, default=64, help=limit)
    args = parser.parse_args(argv)
    try:
        listener = socket.create_server(("127.0.0.1", args.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"error: cannot listen on port {args.port}: {error}")
    common.start_ray()
    # uvicorn repeats the signal once it has shut down, and Ray's handler would exit with an error.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(serve(listener, args.model, args.max_requests))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
