"""Times calls of one Monarch actor in another process: `python monarch_echo.py SECONDS FILE`.

It imports nothing of ours, so that it can run in an environment of its own. Messages go over Unix
sockets. The times that it writes are those of the faster of `call_one().get()` and `await`.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from monarch.actor import Actor, enable_transport, endpoint, shutdown_context, this_host


class Echo(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


def blocking(call: Any, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 12:
        result = call(1).get()
        times.append(time.perf_counter() - start)
        if result != 1:
            raise AssertionError(f"expected 1, got {result!r}")
    return times


async def awaiting(call: Any, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 12:
        result = await call(1)
        times.append(time.perf_counter() - start)
        if result != 1:
            raise AssertionError(f"expected 1, got {result!r}")
    return times


def main() -> None:
    seconds, file = float(sys.argv[1]), Path(sys.argv[2])
    enable_transport("ipc")
    call = this_host().spawn_procs(per_host={"cpus": 1}).spawn("echo", Echo).echo.call_one
    blocking(call, seconds / 5)
    forms = blocking(call, seconds), asyncio.run(awaiting(call, seconds))
    file.write_text(json.dumps(min(forms, key=statistics.median)))
    shutdown_context().get()


if __name__ == "__main__":
    main()
