"""Runs checks in a child process, so that one that crashes or hangs is only a finding.

The child announces each step, and then reports what it found (see probe.py). If it is lost during
a step, that step has failed, and a new child goes on from the findings so reflector.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from .findings import FAILED, HERE, Finding, describe

#: The child imports what this process would, and not what happens to be in the current folder.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__} import probe; probe.serve()"
#: However short the time-out, Python needs a moment to start.
_START_SECONDS = 30.0
_START_ADVICE = "Check this Python, and the limits on processes, files and memory (ulimit -a)."


class _Lost(Exception):
    """Says how the child ended."""


def isolated(job: str, timeout: float, **options: Any) -> Iterator[Finding]:
    """`job` names a module of this package and its function, which takes a Probe and `options`."""
    findings: list[Finding] = []
    lost_steps: set[tuple[str, str]] = set()
    while True:
        step: dict[str, Any] = {"place": HERE, "check": "doctor", "advice": _START_ADVICE}
        earlier = [asdict(finding) for finding in findings]
        request = {"job": job, "timeout": timeout, "options": options, "earlier": earlier}
        try:
            for message in _run_child(request, max(timeout, _START_SECONDS)):
                step = message.get("step", step)
                if "finding" in message:
                    findings.append(Finding(**message["finding"]))
                    yield findings[-1]
            return
        except (_Lost, OSError) as error:
            summary = str(error) if isinstance(error, _Lost) else describe(error)
        key = step["place"], step["check"]
        if key in lost_steps:  # nothing was gained by going on
            return
        lost_steps.add(key)
        findings.append(Finding(FAILED, summary, step["advice"], {}, *key))
        yield findings[-1]


def _run_child(request: dict[str, Any], seconds: float) -> Iterator[dict[str, Any]]:
    pipe, command = subprocess.PIPE, [sys.executable, "-c", _START, *sys.path]
    # In a session of its own it is spared Ctrl-C, and can be ended with all that it started.
    with subprocess.Popen(
        command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    ) as child:
        try:
            assert child.stdin is not None
            with suppress(BrokenPipeError), open(child.stdin.fileno(), "w", closefd=False) as file:
                json.dump(request, file)
            child.stdin.close()
            yield from _messages(child, seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _messages(child: "subprocess.Popen[bytes]", seconds: float) -> Iterator[dict[str, Any]]:
    assert child.stdout is not None and child.stderr is not None
    deadline, unread, stderr_tail = time.monotonic() + seconds, b"", b""
    with selectors.PollSelector() as selector:
        selector.register(child.stderr, selectors.EVENT_READ)
        selector.register(child.stdout, selectors.EVENT_READ)
        while True:
            ready = [key.fileobj for key, _ in selector.select(deadline - time.monotonic())]
            if child.stdout not in ready and time.monotonic() >= deadline:
                raise _Lost(f"no answer within {seconds:g} s")
            if child.stderr in ready:
                stderr_tail = (stderr_tail + (data := child.stderr.read(1 << 16)))[-2000:]
                if not data:
                    selector.unregister(child.stderr)
            if child.stdout in ready:
                if not (data := child.stdout.read(1 << 16)):
                    raise _Lost(_describe_exit(child, stderr_tail))
                *lines, unread = (unread + data).split(b"\n")
                # Site customisations may print before the child can set its output aside.
                for message in (json.loads(line[1:]) for line in lines if line.startswith(b"\0")):
                    if "end" in message:
                        return
                    if "step" in message:
                        seconds = message["step"]["seconds"]
                    yield message
                    deadline = time.monotonic() + seconds


def _describe_exit(child: "subprocess.Popen[bytes]", stderr_tail: bytes) -> str:
    try:
        status = child.wait(_START_SECONDS)
    except subprocess.TimeoutExpired:
        return "the check stopped reporting"
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    said = stderr_tail.decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return f"the check {how}" + (f", after printing: {said}" if said else "")
