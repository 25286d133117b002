"""Echoes beside other libraries. One that is not installed is skipped, with the reason.

Between two processes, 8 bytes go there and back, by each library's fastest ordinary form:

- `Channel`: one in each direction, with blocking `write` and `read`.
- iceoryx2: publish-subscribe of a `c_uint64`, written into a loaned sample. Both sides poll without
  ever sleeping, so each keeps a core busy.
- pyzmq: `PAIR` sockets over `ipc://`, with blocking `send` and `recv` of bytes.
- `multiprocessing.Pipe`: `send_bytes` and `recv_bytes`, so with no pickling.
"""

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorwire.channels import Channel

from .harness import (
    OURS,
    Candidate,
    Effort,
    chain_of,
    interleave,
    latency,
    medians,
    repeat,
    workers,
)
from .rows import Row

#: One side's calls to send and to receive.
Calls = tuple[Callable[[Any], Any], Callable[[], Any]]
End = Callable[[], AbstractContextManager[Calls]]

MONARCH_PYTHON = Path(__file__).resolve().parents[1] / "build" / "monarch" / "bin" / "python"
_MAX_WAIT = 120
#: Polls before a silent peer counts as dead. Counting costs less than reading a clock.
_POLLS = 200_000_000


@contextmanager
def _channel_end(outward: Channel, inward: Channel) -> Iterator[Calls]:
    with outward, inward:
        outward.ensure_registered_as_writer()
        inward.ensure_registered_as_reader()
        yield outward.write, inward.read


@contextmanager
def _pipe_end(connection: Any) -> Iterator[Calls]:
    with connection:
        yield connection.send_bytes, connection.recv_bytes


@contextmanager
def _zmq_end(folder: str, side: int) -> Iterator[Calls]:
    import zmq

    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.linger = socket.rcvtimeo = 1000 * _MAX_WAIT
        (socket.connect if side else socket.bind)(f"ipc://{folder}/echo")
        yield socket.send, socket.recv


@contextmanager
def _iceoryx_end(folder: str, side: int) -> Iterator[Calls]:
    import iceoryx2 as iox

    def service(number: int) -> Any:
        name = iox.ServiceName.new(f"{Path(folder).name}/{number}")
        return node.service_builder(name).publish_subscribe(ctypes.c_uint64).open_or_create()

    iox.set_log_level(iox.LogLevel.Error)
    builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
    node = builder.create(iox.ServiceType.Ipc)
    loan = service(side).publisher_builder().create().loan_uninit
    poll = service(1 - side).subscriber_builder().create().receive

    def send(value: int) -> None:
        loan().write_payload(ctypes.c_uint64(value)).send()

    def receive() -> int:
        for _ in range(_POLLS):
            if (sample := poll()) is not None:
                return int(sample.payload().contents.value)
        raise TimeoutError("the other process sent nothing")

    yield send, receive


def _channel_ends(_: str) -> tuple[End, End]:
    there, back = Channel(), Channel()
    return partial(_channel_end, there, back), partial(_channel_end, back, there)


def _pipe_ends(_: str) -> tuple[End, End]:
    local, remote = multiprocessing.Pipe()
    return partial(_pipe_end, local), partial(_pipe_end, remote)


def _named_ends(end: Callable[[str, int], Any], folder: str) -> tuple[End, End]:
    return partial(end, folder, 0), partial(end, folder, 1)


def _echo(end: End, ready: Any) -> None:
    """Until it gets an empty value."""
    with end() as (send, receive):
        ready.send(True)
        while value := receive():
            send(value)


def _round_trips(ends: Callable[[str], tuple[End, End]], value: Any, seconds: float) -> list[float]:
    with ExitStack() as stack:
        local, remote = ends(stack.enter_context(tempfile.TemporaryDirectory()))
        waiting, ready = map(stack.enter_context, multiprocessing.Pipe(duplex=False))
        process = multiprocessing.get_context("spawn").Process(target=_echo, args=(remote, ready))
        send, receive = stack.enter_context(local())
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        ready.close()
        waiting.recv()  # EOFError if the process failed to start

        def round_trip() -> Any:
            send(value)
            return receive()

        times = repeat(round_trip, value, seconds)
        send(type(value)())
        process.join(_MAX_WAIT)
        return times


def _skip(peer: str, reason: str) -> None:
    print(f"Skipped {peer}: {reason}.", file=sys.stderr, flush=True)


def channels(effort: Effort) -> Iterator[Row]:
    word = b"8 bytes."
    candidates: dict[str, Candidate] = {"tensorwire": partial(_round_trips, _channel_ends, word)}
    optional = (("iceoryx2", "iceoryx2", _iceoryx_end, 1), ("pyzmq", "zmq", _zmq_end, word))
    for peer, module, end, value in optional:
        if find_spec(module):
            candidates[peer] = partial(_round_trips, partial(_named_ends, end), value)
        else:
            _skip(peer, f"it is not installed (pip install {peer})")
    candidates["Pipe"] = partial(_round_trips, _pipe_ends, word)
    yield from medians("bare channel, echo between 2 processes", interleave(candidates, effort))


def _monarch_calls(python: str, seconds: float) -> list[float]:
    environment = {name: value for name, value in os.environ.items() if "OTEL" not in name}
    environment |= {"ENABLE_OTEL_METRICS": "false", "ENABLE_OTEL_TRACING": "false"}
    environment |= {"MONARCH_FILE_LOG": "error", "HYPERACTOR_MESH_DEFAULT_TRANSPORT": "unix"}
    command = [python, str(Path(__file__).with_name("monarch_echo.py")), str(seconds)]
    with tempfile.NamedTemporaryFile("r") as times:
        limit = _MAX_WAIT + 3 * seconds
        subprocess.run([*command, times.name], env=environment, check=True, timeout=limit)
        return list(json.load(times))


def monarch(effort: Effort) -> Iterator[Row]:
    if not MONARCH_PYTHON.exists() and not find_spec("monarch"):
        _skip("Monarch", "it is not installed (make build/monarch)")
        return
    python = str(MONARCH_PYTHON) if MONARCH_PYTHON.exists() else sys.executable
    with workers(1) as actors:
        ours = latency(OURS, chain_of(actors), 1)
        found = interleave({"Monarch": partial(_monarch_calls, python), "tensorwire": ours}, effort)
        yield from medians("echo, 1 actor", found)
