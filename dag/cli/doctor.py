"""`tensorwire doctor`: its options, and what it runs."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from . import checklist
from .findings import FAILED, Finding
from .isolation import isolated
from .report import JsonReport, TextReport

SUMMARY = "check this machine, or a Ray cluster, and say what to fix"
_LONGEST_TIMEOUT = 86_400


def declare(parser: ArgumentParser) -> None:
    parser.description = (
        "Check versions, the C core, limits, GPUs and settings, and time a small graph. "
        "It never starts Ray, and connects to one only with --address."
    )
    parser.epilog = "The exit status is 0 if nothing failed, 1 if a check did, and 2 for bad usage."
    parser.add_argument(
        "--address",
        help="check every node of this running Ray cluster, and the links between them: "
        "HOST:PORT or 'auto'. Run it on one of the nodes",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long connecting, one check or one link may take (default: 60)",
    )
    parser.add_argument(
        "--max-links",
        type=_count,
        default=64,
        metavar="N",
        help="test at most this many pairs of nodes (default: 64)",
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also list the checks that each node passes"
    )
    parser.add_argument("--json", action="store_true", help="print every finding as JSON")


def main(parser: ArgumentParser, arguments: Namespace) -> int:
    try:
        address = None if arguments.address is None else _existing_cluster(arguments.address)
    except ValueError as error:
        parser.error(str(error))
    report = JsonReport() if arguments.json else TextReport(arguments.verbose)
    for finding in _examine(address, arguments.timeout, arguments.max_links):
        report.add(finding)
    report.finish()
    return int(any(finding.status == FAILED for finding in report.findings))


def _examine(address: str | None, timeout: float, max_links: int) -> Iterator[Finding]:
    if address is None:
        return checklist.examine_machine(timeout)
    return isolated("cluster.examine", timeout, address=address, max_links=max_links)


def _existing_cluster(address: str) -> str:
    """Ray takes some addresses, such as "local", as a request to start a cluster."""
    source, address = "--address", address.strip()
    if address == "auto" and (chosen := os.environ.get("RAY_ADDRESS", "").strip()):
        source, address = "RAY_ADDRESS", chosen
    if "://" in address:
        raise ValueError(
            f"{source} is {address!r}, but graphs do not run through Ray Client or the dashboard; "
            "run this on a node, with the head's HOST:PORT"
        )
    port = re.fullmatch(r"(?:[^\s:]+|\[\S+\]):([0-9]{1,5})", address)
    if address != "auto" and not (port and 0 < int(port[1]) < 65536):
        raise ValueError(
            f"{source} must be the HOST:PORT of a running cluster, or 'auto', not {address!r}"
        )
    return address


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return min(float(text), _LONGEST_TIMEOUT)
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)
