"""Prints findings, for people or for scripts."""

import io
import json
import os
import shutil
import sys
import textwrap
from collections import Counter
from dataclasses import asdict

from .findings import CLUSTER, FAILED, HERE, LINKS, OK, SKIPPED, WARNING, Finding, counted

_COLOURS = {OK: 32, WARNING: 33, FAILED: 31, SKIPPED: 2}
_STATUS_WIDTH, _CHECK_WIDTH = 7, 13


class JsonReport:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)

    def finish(self) -> None:
        statuses = {finding.status for finding in self.findings}
        worst = next((status for status in (FAILED, WARNING) if status in statuses), OK)
        findings = [{"place": f.place, "check": f.check, **asdict(f)} for f in self.findings]
        print(json.dumps({"status": worst, "findings": findings}, indent=2))


class TextReport:
    """Prints each finding as it comes. Its own text is ASCII."""

    def __init__(self, is_verbose: bool) -> None:
        self.findings: list[Finding] = []
        self._is_verbose = is_verbose
        is_terminal = os.isatty(1)
        self._has_colour = (
            is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        self._columns = max(shutil.get_terminal_size().columns, 60) if is_terminal else sys.maxsize
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)

    def add(self, finding: Finding) -> None:
        if not self.findings or self.findings[-1].place != finding.place:
            print(("\n" if self.findings else "") + self._painted(_printable(finding.place), 1))
        self.findings.append(finding)
        is_routine = finding.place not in (HERE, CLUSTER, LINKS) and finding.check != "self-test"
        if finding.status == OK and is_routine and not self._is_verbose:
            return
        status = self._painted(finding.status.ljust(_STATUS_WIDTH), _COLOURS[finding.status])
        indent = " " * (2 + _STATUS_WIDTH + 2 + _CHECK_WIDTH + 2)
        head = f"{'':{2 + _STATUS_WIDTH}}  {_printable(finding.check):{_CHECK_WIDTH}}  "
        print(f"  {status}{self._wrapped(finding.summary, head, indent)[2 + _STATUS_WIDTH :]}")
        if finding.status in (WARNING, FAILED):  # what was skipped names its obstacle already
            print(self._wrapped(finding.advice, f"{indent}-> ", f"{indent}   "))

    def finish(self) -> None:
        counts = Counter(finding.status for finding in self.findings)
        summary = (
            f"{counts[OK]:,} ok, {counted(counts[WARNING], 'warning')}, {counts[FAILED]:,} failed"
        )
        print(f"\n{summary}" + (f", {counts[SKIPPED]:,} skipped" if counts[SKIPPED] else ""))

    def _wrapped(self, text: str, first: str, rest: str) -> str:
        return textwrap.fill(
            _printable(text),
            self._columns,
            initial_indent=first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )

    def _painted(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._has_colour else text


def _printable(text: str) -> str:
    """What a variable holds, or a library says, must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
