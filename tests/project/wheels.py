"""Each wheel in dist installs and runs where there is no compiler. `make test-wheels` builds the
wheels and their Pythons, and then runs this file, which pytest does not collect by itself."""

import os
import re
import shutil
import zipfile
from functools import partial

import pytest

from tests.support import scripts

from .test_docs import ROOT, check_output, examples_of

PYTHONS = ROOT / "build" / "conda"
INSTALL = "install", "--only-binary", ":all:"

ACROSS_PROCESSES = """
    import multiprocessing, platform
    import numpy as np
    from tensorwire.channels import Channel

    def send(channel):
        with channel:
            channel.write(np.arange(100_000))

    if __name__ == "__main__":
        with Channel() as channel:
            child = multiprocessing.get_context("spawn").Process(target=send, args=(channel,))
            child.start()
            print(platform.machine(), channel.read().sum())
            child.join()
"""

pytestmark = pytest.mark.parametrize("version", os.environ["WHEEL_PYTHONS"].split())


def wheel_for(version, machine):
    (wheel,) = ROOT.glob(f"dist/*-cp{version.replace('.', '')}-manylinux*_{machine}.whl")
    return wheel


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_its_one_core_needs_only_an_old_glibc(version, machine, tmp_path):
    path = wheel_for(version, machine)
    assert int(re.search(r"manylinux_2_(\d+)", path.name)[1]) <= 28  # as auditwheel found
    with zipfile.ZipFile(path) as wheel:
        (core,) = [wheel.extract(name, tmp_path) for name in wheel.namelist() if ".so" in name]
    dynamic = scripts.run("--dynamic", core, python="readelf")
    assert "libc.so.6" in dynamic and "PATH)" not in dynamic


def test_the_readmes_first_example_runs_without_a_compiler(version, tmp_path):
    scripts.run("-m", "venv", "env", python=PYTHONS / f"{version}-x86_64/bin/python", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    (programs / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers with it
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    bare["PATH"] = str(programs)
    run = partial(scripts.run, python=programs / "python", cwd=tmp_path, env=bare)
    run("-m", "pip", *INSTALL, "--no-compile", wheel_for(version, "x86_64"))

    block, text = examples_of(ROOT / "README.md", "python")[0]
    assert block.code.count("ray.init()") == 1
    shutil.copy(ROOT / "examples" / "local_ray.py", tmp_path)
    example = block.code.replace("ray.init()", "local_ray.start(num_cpus=1)")
    check_output(run(scripts.write(tmp_path, "import local_ray\n", example)), block, text)


def test_a_channel_works_on_an_emulated_arm_processor(version, tmp_path):
    """Without Ray, which starts programs of its own that would not be emulated."""
    for_arm = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 29)]
    packages = "--no-deps", wheel_for(version, "aarch64"), "msgpack", "numpy"
    pip = PYTHONS / f"{version}-x86_64/bin/pip"
    scripts.run(*INSTALL, *for_arm, "--target", tmp_path, *packages, python=pip)
    python = PYTHONS / f"{version}-aarch64/bin/emulated-python"
    program = scripts.write(tmp_path, ACROSS_PROCESSES)
    assert scripts.run(program, python=python) == f"aarch64 {sum(range(100_000))}\n"
