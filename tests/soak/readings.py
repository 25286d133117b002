"""What a process holds, and how slow the host is."""

import os
import re
import threading
import time
from pathlib import Path

from tests.support import leaks

MB = 1 << 20


def held_by(pid):
    """Everything counts, whether tensorwire, Ray or Python holds it."""
    status = Path(f"/proc/{pid}/status").read_text()
    fields = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+)", status, re.M)}
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {
        "private MB": (fields["RssAnon"] + fields["VmSwap"]) / 1024,
        # Memory with no descriptor shows only in the second, and unmapped memory only in the first.
        "shared MB": max(leaks.shared_bytes([pid]) / MB, fields["RssShmem"] / 1024),
        "shared files": len({line.split()[4] for line in maps if leaks.ARENA in line}),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": fields["Threads"],
    }


def p99(values):
    return sorted(values)[len(values) * 99 // 100]


class Probe:
    """An actor that times a chain of wake-ups and sums. Like a request, that is slower on a busy
    host. It uses no tensorwire."""

    def __init__(self):
        self._seconds = []
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            time.sleep(0.05)
            self._seconds.append(self._time())

    def _time(self):
        start = time.monotonic()
        for _ in range(10):
            time.sleep(1e-4)
            sum(range(5000))
        return time.monotonic() - start

    def take(self):
        seconds, self._seconds = self._seconds, []
        return seconds or [self._time()]
