"""A wheel, an sdist and a git URL each install, and run a graph away from the checkout."""

import os
import re
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]

PROGRAM = """
    import os, sys
    import tensorwire.dag
    from tensorwire.dag import InputNode

    @ray.remote
    class Stage:
        def locate(self, n):
            import tensorwire.channels
            return n + 1, tensorwire.channels.__file__

    with InputNode() as n, Stage.remote().locate.bind(n).experimental_compile() as graph:
        result, in_actor = ray.get(graph.execute(41))
    assert in_actor.startswith(sys.prefix) and tensorwire.dag.__file__.startswith(sys.prefix)
    print(result)
"""


def test_every_folder_of_modules_is_a_declared_package():
    folders = {
        f"tensorwire/{path.parent.relative_to(ROOT)}".replace("dag/cli", "cli").replace("/", ".")
        for folder in ("channels", "dag", "arrays")
        for path in (ROOT / folder).rglob("*.py")
    }
    declared = re.search(
        r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    assert set(re.findall(r'"(.+?)"', declared[1])) == folders


def test_each_cuda_has_an_extra_that_leaves_nccl_to_torch():
    extras = dict(re.findall(r"^(\w+) = \[(.*?)\]$", (ROOT / "pyproject.toml").read_text(), re.M))
    assert "cupy-cuda12x" in extras["cuda12"] and "cupy-cuda13x" in extras["cuda13"]
    assert not [name for name, needs in extras.items() if "nccl" in needs]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree's files, with a wheel built from its sdist."""
    clone = tmp_path_factory.mktemp("clone")
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    for name in ("channels", "dag", "arrays"):
        shutil.copytree(ROOT / name, clone / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=clone, check=True)
    scripts.run("-m", "build", clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{clone}"}


@pytest.mark.long
def test_the_wheel_has_every_module_and_its_types(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        shipped = set(wheel.namelist())
    expected = {
        f"tensorwire/{path.relative_to(ROOT)}".replace("dag/cli/", "cli/")
        for folder in ("channels", "dag", "arrays")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".pyi", ".typed")
    }
    assert expected <= shipped
    assert {"tensorwire/channels/py.typed", "tensorwire/dag/py.typed"} <= shipped


@pytest.mark.long
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_runs_a_graph(sources, tmp_path, kind):
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    elsewhere = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    away = {"cwd": tmp_path, "env": elsewhere}
    scripts.run("-m", "pip", "--python", python, "install", "--no-deps", sources[kind], **away)
    # Ray comes from our own environment. A plain path does not load its editable tensorwire.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    shutil.copy(ROOT / "examples" / "local_ray.py", tmp_path)
    program = scripts.write(tmp_path, "import local_ray, ray\nlocal_ray.start()\n", PROGRAM)
    command = python.with_name("tensorwire")
    assert scripts.run("run", program, python=command, **away).endswith("42\n")
