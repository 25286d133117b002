"""The core's own tests again, on a build of the Python module with AddressSanitizer and UBSan,
and proof that the check can fail."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from .tools import CORE, ROOT, altered_core, launcher, run, sanitizer_flags

pytestmark = pytest.mark.long

PLAIN = "tests/channels/test_plain_values.py"
MAILBOX = "tests/channels/test_core_mailbox.py"
ROUNDS = "tests/communicators/test_host_rounds.py"
DEPARTURES = "tests/communicators/test_host_departures.py"
TESTS = [PLAIN, "tests/fuzz/test_decoders.py", *sorted(ROOT.glob("tests/channels/test_core*.py"))]
TESTS.append("tests/hosts/test_fast_path.py")
TESTS += [ROUNDS, *(f"tests/communicators/test_host_{it}.py" for it in ("faults", "receiving"))]
TESTS.append(f"{DEPARTURES}::test_destroy_at_any_moment_gives_only_its_own_error")
LEFT_OUT = [
    # At odds with the sanitizer's own use of signals and of the address space.
    "leaves_a_traceback",
    "cannot_be_mapped",
    # Slow, and with little C that the others do not run.
    "four_gigabytes",
    "limit_on_leases",
    "a_killed_writer",
    "pickle_loads_what_it_writes",
    "a_damaged_pickle",
    "tensors_in_a_tuple",
    "sends_short_inputs_itself",
    "mix_short_and_long",
    "gloo",
    "strided and two",
    "mutations and not (plain or slot or envelopes or receiver)",
]

# The file, a line of it, a faulty one, the test that meets the fault, and the report.
FAULTS = {
    "overflow": (
        "py/plain.c",
        "output->next) <= bytes",
        "output->next) < bytes",
        f"{PLAIN}::test_values_of_every_length_around_a_slots_room",
        "stack-buffer-overflow",
    ),
    "shift": (
        "py/plain.c",
        "(unsigned long long)number >>",
        "(unsigned)number >>",
        f"{PLAIN}::test_it_takes_common_values",
        "runtime error: shift exponent",
    ),
    "token": (
        "exec/ports.c",
        "tokens[i & (room - 1)] =",
        "tokens[i] =",
        f"{MAILBOX}::test_the_items_that_are_kept_for_a_waiter_stay_in_order",
        "heap-buffer-overflow",
    ),
    "tail": (
        "py/reduce.c",
        "at + sizeof((Stored){0}[0]) <= bytes",
        "at <= bytes",
        f"{ROUNDS}::test_the_cores_reductions_are_numpys_at_any_length_and_alignment",
        "heap-buffer-overflow",
    ),
    "freed": (
        "exec/action.c",
        "    Action_clear(self);\n    Py_TYPE(self)->tp_free(self);",
        "    Py_TYPE(self)->tp_free(self);\n    Action_clear(self);",
        f"{PLAIN}::test_an_action_refuses_a_list_without_its_slots",
        "heap-use-after-free",
    ),
}


class Build:
    """A copy of the package, which comes before the installed one on the path."""

    def __init__(self, folder):
        self.folder = folder
        self.flags = [*sanitizer_flags(folder, "address,undefined"), "-O0", "-fPIC"]
        ignore = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / "channels", folder / "tensorwire" / "channels", ignore=ignore)
        self.module = folder / "tensorwire" / "channels" / "_native" / "_core.so"
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sources = list(CORE.glob("*/*.c"))
            objects = pool.map(self.compile, sources, [folder] * len(sources))
            self.objects = {path.stem: path for path in objects}

    def compile(self, source, folder):
        """Two of the core's folders may have a file of one name."""
        made = folder / f"{source.parent.name}_{source.stem}.o"
        include = sysconfig.get_path("include")
        run("gcc", *self.flags, f"-I{include}", "-c", source, "-o", made, check=True)
        return made

    def test(self, *arguments, **replaced):
        objects = (self.objects | replaced).values()
        run("gcc", *self.flags, "-shared", *objects, "-o", self.module, check=True)
        environment = os.environ | {
            "LD_PRELOAD": run("gcc", "-print-file-name=libasan.so").stdout.strip(),
            # Python frees little at exit, and tests ask for more memory than there is.
            "ASAN_OPTIONS": "detect_leaks=0 allocator_may_return_null=1 malloc_context_size=3",
            "PYTHONMALLOC": "malloc",  # so that each object is an allocation of its own
            "PYTHONPATH": f"{self.folder}{os.pathsep}{os.environ['PYTHONPATH']}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        options = ["-q", "-s", "-p", "no:cacheprovider", f"--basetemp={self.folder / 'tmp'}"]
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        return run(*launcher(), *command, env=environment, cwd=ROOT)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("sanitized"))


def test_the_module_is_clean_under_its_tests(build):
    done = build.test(*TESTS, "-k", f"not ({' or '.join(LEFT_OUT)})")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_module_is_reported(build, tmp_path, fault):
    name, right, wrong, test, report = FAULTS[fault]
    source = altered_core(tmp_path, name, right, wrong) / name
    faulty = build.compile(source, tmp_path)
    done = build.test(test, **{faulty.stem: faulty})
    assert done.returncode and report in done.stderr, done.stdout + done.stderr
