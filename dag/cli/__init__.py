"""The `tensorwire` command.

It is installed as `tensorwire.cli`, outside `tensorwire.dag`, so that starting it does not import
Ray: a program may set Ray's variables before it imports Ray itself.
"""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from .on_import import install_when_ray_is_imported

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("tensorwire", description="Compiled graphs for Ray actors.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tensorwire')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    summary = "run an unchanged ray.dag program on tensorwire"
    run = commands.add_parser(
        "run", help=summary, description=summary, usage="%(prog)s (script.py | -m module) [args]"
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m")
    run.add_argument("target", help="the script or module")
    # All that follows the target is the program's, even --help and --.
    end = next((i + 1 for i in range(1, len(words)) if not words[i].startswith("-")), len(words))
    arguments = parser.parse_args(words[:end])

    sys.argv = [arguments.target, *words[end:]]
    install_when_ray_is_imported()
    if arguments.is_module:
        sys.path[0] = os.getcwd()
        if not _module_exists(arguments.target):
            run.error(f"there is no module {arguments.target!r}")
        runpy.run_module(arguments.target, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(arguments.target):
            run.error(f"there is no file {arguments.target!r}")
        sys.path[0] = os.path.dirname(os.path.realpath(arguments.target))
        runpy.run_path(arguments.target, run_name="__main__")


def _module_exists(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # its package exists, and failed to import something else
        return False
