"""The ring, pool and waiting under sanitizers, and proof that the check can fail."""

import os
import shutil
from pathlib import Path

import pytest

from .tools import lacking, require, run

HERE = Path(__file__).parent
CORE = HERE.parents[1] / "channels" / "shm" / "core"
MESSAGES = 20_000
REPORTED = 66
OPTIONS = {
    # Otherwise ringing a bell counts as ordering, and hides what the atomics lack.
    "TSAN_OPTIONS": f"io_sync=0 halt_on_error=1 exitcode={REPORTED} atexit_sleep_ms=0",
    # The program allocates nothing, and the leak check fails where ptrace is forbidden.
    "ASAN_OPTIONS": "detect_leaks=0",
}

# The file, its ordering, and a weaker one.
WEAKENINGS = {
    "publish": (
        "ring.c",
        "atomic_store(&tw_slot_at(end, end->position)->sequence, end->position + 1)",
        "atomic_store_explicit(&tw_slot_at(end, end->position)->sequence, end->position + 1,"
        " memory_order_relaxed)",
    ),
    "consume": (
        "ring.c",
        "atomic_store(&end->cursors[end->reader].consumed, ++end->position)",
        "atomic_store_explicit(&end->cursors[end->reader].consumed, ++end->position,"
        " memory_order_relaxed)",
    ),
    "release": ("pool.c", "1, memory_order_acq_rel", "1, memory_order_relaxed"),
    "harvest": ("pool.c", "top, 0, memory_order_acquire", "top, 0, memory_order_relaxed"),
    "exclusive": ("pool.c", "holders, memory_order_acquire", "holders, memory_order_relaxed"),
}


def launcher():
    """Older sanitizers cannot start when a kernel randomises many bits of each address."""
    command = ("setarch", os.uname().machine, "-R")
    return command if shutil.which("setarch") and not run(*command, "true").returncode else ()


def build(folder, sanitizers, core=CORE):
    require("gcc")
    flags = ["-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    program = folder / "stress"
    empty = run("gcc", *flags, "-xc", "-", "-o", program, input="int main(void) { return 0; }")
    if empty.returncode or run(*launcher(), program, env=os.environ | OPTIONS).returncode:
        lacking(f"a gcc whose -fsanitize={sanitizers} works here")
    sources = [path for path in core.glob("*.c") if not path.name.startswith("py_")]
    run("gcc", *flags, f"-I{core}", HERE / "stress.c", *sources, "-o", program, check=True)
    return lambda seed: run(*launcher(), program, MESSAGES, seed, env=os.environ | OPTIONS)


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_core_is_clean_under_stress(tmp_path, sanitizers):
    done = build(tmp_path, sanitizers)(seed=1)
    assert (done.returncode, done.stderr) == (0, "")
    counts = dict(map(str.split, done.stdout.splitlines()))
    assert counts and "0" not in counts.values(), f"a path was never taken: {counts}"


@pytest.mark.parametrize("weakening", WEAKENINGS)
def test_a_weakened_ordering_is_reported(tmp_path, weakening):
    name, strong, weak = WEAKENINGS[weakening]
    core = shutil.copytree(CORE, tmp_path / "core")
    source = (core / name).read_text()
    assert source.count(strong) == 1, "the core has changed: update WEAKENINGS"
    (core / name).write_text(source.replace(strong, weak))
    stress = build(tmp_path, "thread", core)
    # A race is seen only in a schedule that has it. The first nearly always does.
    done = next((done for done in map(stress, range(20)) if done.returncode), None)
    assert done is not None, "no race was reported"
    assert done.returncode == REPORTED and "ThreadSanitizer: data race" in done.stderr, done.stderr
