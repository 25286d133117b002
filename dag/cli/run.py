"""`tensorwire run`."""

import os
import runpy
import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from importlib.util import find_spec

from .import_hook import after_import

SUMMARY = "run an unchanged ray.dag program on tensorwire"
#: Ours import Ray while they load, and must be whole before `install` can be reached.
_IMPORTS_OF_RAY = ("ray", "tensorwire.channels", "tensorwire.dag")


def declare(parser: ArgumentParser) -> None:
    parser.description = SUMMARY
    parser.usage = "%(prog)s (script.py | -m module) [args]"
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m"
    )
    parser.add_argument("target", help="the script or module")


def count_own_words(words: list[str]) -> int:
    """All that follows the target is the program's, even --help and --."""
    return next((i + 1 for i in range(1, len(words)) if not words[i].startswith("-")), len(words))


def main(parser: ArgumentParser, arguments: Namespace, programs_words: list[str]) -> None:
    sys.argv = [arguments.target, *programs_words]
    after_import(_IMPORTS_OF_RAY, lambda _: import_module("tensorwire.dag").install())
    if arguments.is_module:
        sys.path[0] = os.getcwd()
        if not _module_exists(arguments.target):
            parser.error(f"there is no module {arguments.target!r}")
        runpy.run_module(arguments.target, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(arguments.target):
            parser.error(f"there is no file {arguments.target!r}")
        sys.path[0] = os.path.dirname(os.path.realpath(arguments.target))
        runpy.run_path(arguments.target, run_name="__main__")


def _module_exists(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # its package exists, and failed to import something else
        return False
