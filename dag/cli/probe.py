"""The child process that runs checks for isolation.py."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib import import_module
from typing import IO, Any

from .findings import Finding, describe, failed

_PR_SET_PDEATHSIG = 1


class Probe:
    def __init__(self, output: IO[str], timeout: float, earlier: list[Finding]) -> None:
        self._output = output
        self.timeout = timeout
        #: By place and check. It includes what the children before this one found.
        self.found = {(finding.place, finding.check): finding for finding in earlier}

    def run(self, place: str, check: str, examine: Callable[[], Finding], advice: str) -> Finding:
        """Unless an earlier child has. `advice` is for when it raises, crashes or hangs."""
        if (place, check) not in self.found:
            self.begin(place, check, advice, self.timeout)
            try:
                finding = examine()
            except MemoryError as error:
                finding = failed(
                    describe(error), "Free memory, or raise the limit that is too low."
                )
            except Exception as error:
                finding = failed(describe(error), advice)
            self.report(replace(finding, place=place, check=check))
        return self.found[place, check]

    def begin(self, place: str, check: str, advice: str, seconds: float) -> None:
        self.send(step={"place": place, "check": check, "advice": advice, "seconds": seconds})

    def report(self, finding: Finding) -> None:
        self.found[finding.place, finding.check] = finding
        self.send(finding=asdict(finding))

    def send(self, **message: Any) -> None:
        print(f"\n\0{json.dumps(message)}", file=self._output, flush=True)


def serve() -> None:
    # A check that hangs must not outlive a doctor that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    request = json.load(sys.stdin)
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what libraries print is not a report
        earlier = [Finding(**fields) for fields in request["earlier"]]
        probe = Probe(output, request["timeout"], earlier)
        module, function = request["job"].split(".")
        getattr(import_module(f".{module}", __package__), function)(probe, **request["options"])
        probe.send(end=True)
