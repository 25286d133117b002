"""The ring, pool, waiting and copying under sanitizers, and proof that the check can fail."""

import os
import re
from pathlib import Path

import pytest

from .tools import CORE, DEADLINE, OPTIONS, REPORTED, altered_core, launcher, run, sanitizer_flags

HERE = Path(__file__).parent
MESSAGES = 20_000

# The file, its ordering, and a weaker one.
WEAKENINGS = {
    "publish": (
        "shm/ring.c",
        "atomic_store(&tw_slot_at(end, end->position)->sequence, end->position + 1)",
        "atomic_store_explicit(&tw_slot_at(end, end->position)->sequence, end->position + 1,"
        " memory_order_relaxed)",
    ),
    "consume": (
        "shm/ring.c",
        "atomic_store(&end->cursors[end->reader].consumed, count)",
        "atomic_store_explicit(&end->cursors[end->reader].consumed, count, memory_order_relaxed)",
    ),
    "release": ("shm/pool.c", "1, memory_order_acq_rel", "1, memory_order_relaxed"),
    "harvest": ("shm/pool.c", "top, 0, memory_order_acquire", "top, 0, memory_order_relaxed"),
    "exclusive": ("shm/pool.c", "holders, memory_order_acquire", "holders, memory_order_relaxed"),
}

# The sanitizers, a line of copy.c, a faulty one, and the report.
COPYING_FAULTS = {
    "no wait": ("thread", "while (shared.unfinished) p", "while (0) p", "race|after-free|memcmp"),
    "overrun": ("address,undefined", "bytes - at;", "bytes - at + 1;", "heap-buffer-overflow"),
    "no help": ("thread", "copy_chunks(false);", "false;", "helped"),
}


def build(folder, sanitizers, core=CORE):
    flags, program = sanitizer_flags(folder, sanitizers), folder / "stress"
    sources = sorted(core.glob("shm/*.c"))
    run("gcc", *flags, f"-I{core}/shm", HERE / "stress.c", *sources, "-o", program, check=True)
    return lambda seed: run(*launcher(), program, MESSAGES, seed, env=os.environ | OPTIONS)


@pytest.mark.parametrize(
    "sanitizers", ["thread", pytest.param("address,undefined", marks=pytest.mark.long)]
)
def test_the_core_is_clean_under_stress(tmp_path, sanitizers):
    done = build(tmp_path, sanitizers)(seed=1)
    assert (done.returncode, done.stderr) == (0, "")
    counts = dict(map(str.split, done.stdout.splitlines()))
    assert counts and "0" not in counts.values(), f"a path was never taken: {counts}"


@pytest.mark.long
@pytest.mark.parametrize("weakening", WEAKENINGS)
def test_a_weakened_ordering_is_reported(tmp_path, weakening):
    stress = build(tmp_path, "thread", altered_core(tmp_path, *WEAKENINGS[weakening]))
    # A race is seen only in a schedule that has it. The first nearly always does.
    done = next((done for done in map(stress, range(20)) if done.returncode), None)
    assert done is not None, "no race was reported"
    assert done.returncode == REPORTED and "ThreadSanitizer: data race" in done.stderr, done.stderr


def run_copies(folder, sanitizers, core=CORE):
    flags, program = sanitizer_flags(folder, sanitizers), folder / "copying"
    wrapped = "pthread_create", "sched_getaffinity", "memcpy"
    flags += ["-DCHUNK_BYTES=256u", "-DLINGER_NS=500000u", "-fno-builtin-memcpy"]
    flags += [f"-Wl,--wrap={name}" for name in wrapped]
    sources = HERE / "copying.c", core / "shm/copy.c"
    run("gcc", *flags, f"-I{core}/shm", *sources, "-o", program, check=True)
    return run(*launcher(), program, env=os.environ | OPTIONS)


@pytest.mark.parametrize(
    "sanitizers", ["thread", pytest.param("address,undefined", marks=pytest.mark.long)]
)
def test_shared_copies_are_clean_whichever_threads_start(tmp_path, sanitizers):
    done = run_copies(tmp_path, sanitizers)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(map(int, done.stdout.split()[1::2])), f"a path was never taken: {done.stdout}"


@pytest.mark.long
@pytest.mark.parametrize("fault", COPYING_FAULTS)
def test_a_fault_in_copying_is_reported(tmp_path, fault):
    sanitizers, right, wrong, report = COPYING_FAULTS[fault]
    done = run_copies(tmp_path, sanitizers, altered_core(tmp_path, "shm/copy.c", right, wrong))
    assert done.returncode and re.search(report, done.stderr), done.stderr


@pytest.mark.parametrize("change", ["lent", "moved", "confined"])
def test_any_helper_that_is_woken_has_the_callers_other_cores(tmp_path, change):
    flags, program = sanitizer_flags(tmp_path, "undefined"), tmp_path / "placing"
    wrapped = ["pthread_create", "pthread_setaffinity_np", "pthread_cond_signal"]
    wrapped += ["sched_getaffinity", "sched_getcpu", "memcpy"]
    flags += ["-DCHUNK_BYTES=256u", f"-DLINGER_NS={DEADLINE * 10**9}", "-fno-builtin-memcpy"]
    flags += [f"-Wl,--wrap={name}" for name in wrapped]
    sources = HERE / "placing.c", CORE / "shm/copy.c"
    run("gcc", *flags, f"-I{CORE}/shm", *sources, "-o", program, check=True)
    run(program, change, check=True)
