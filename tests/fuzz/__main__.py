"""Fuzzes one decoder with atheris. An input that breaks it is saved in found/, as a test."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorwire", "tests.fuzz.targets"]):
    import tensorwire.channels.codec.tensors  # noqa: F401

    from .targets import TARGETS

FOUND = Path(__file__).with_name("found")


def main():
    by_name = {target.__name__: target for target in TARGETS}
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=by_name)
    parser.add_argument("--seconds", type=int, default=60)
    arguments = parser.parse_args()
    target = by_name[arguments.target]
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(TARGETS[target]):
            Path(corpus, str(index)).write_bytes(seed)
        options = [f"-artifact_prefix={FOUND}/{arguments.target}-", "-max_len=512"]
        # Seeds that differ only in the C that they reach would otherwise be dropped.
        options += ["-keep_seed=1", f"-max_total_time={arguments.seconds}"]
        atheris.Setup([sys.argv[0], corpus, *options], target)
        atheris.Fuzz()


main()
