"""Parses the command line, and runs the command."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from . import doctor, run
from .software import installed_version


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("tensorwire", description="Compiled graphs for Ray actors.")
    version = f"%(prog)s {installed_version('tensorwire')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", title="commands", metavar="command")
    doctor_parser = commands.add_parser("doctor", help=doctor.SUMMARY)
    doctor.declare(doctor_parser)
    run_parser = commands.add_parser("run", help=run.SUMMARY)
    run.declare(run_parser)

    ours = run.count_own_words(words) if words[:1] == ["run"] else len(words)
    with _exiting_quietly():
        arguments = parser.parse_args(words[:ours])
        if arguments.command is None:
            parser.exit(2, parser.format_help())
        if arguments.command == "doctor":
            sys.exit(doctor.main(doctor_parser, arguments))
    run.main(run_parser, arguments, words[ours:])


@contextmanager
def _exiting_quietly() -> Iterator[None]:
    """Ctrl-C and a closed pipe end the process by their signals, which is what a shell expects."""
    try:
        try:
            yield
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except (KeyboardInterrupt, BrokenPipeError) as error:
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGPIPE
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is immune to its own signals


if __name__ == "__main__":
    main()
