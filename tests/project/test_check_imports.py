"""The check of imports that `make lint` runs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / ".ci" / "check_imports.py"


def check(root, files):
    """The exit status and the output, for a source of these files."""
    for name, text in {".ci/run": "", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, shutil.copy(CHECK, root / ".ci")]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_an_import_of_a_higher_layer_or_of_ray_fails(tmp_path):
    files = {"channels/codec/bad.py": "from ...dag import nodes\nimport ray\n"}
    status, output = check(tmp_path, files)
    assert status == 1
    assert "bad.py:1: channels must not import dag" in output and "bad.py:2: Ray" in output


@pytest.mark.parametrize(
    "back",
    [
        "\nfrom .a import name",
        "\nimport tensorwire.dag.a",
        "def later():\n    from . import a",
        "if TYPE_CHECKING:\n    from .a import Name",
    ],
)
def test_a_circle_fails_wherever_its_import_stands(tmp_path, back):
    files = {"dag/a.py": "from . import b", "dag/b.py": "from .c import name", "dag/c.py": back}
    assert check(tmp_path, files) == (
        1,
        "import circle: dag/a.py:1 -> dag/b.py:1 -> dag/c.py:2 -> dag/a.py\n",
    )


def test_a_circle_through_a_package_that_is_only_passed_fails(tmp_path):
    files = {
        "dag/a.py": "from .inner.b import name",
        "dag/inner/__init__.py": "from ..a import name",
        "dag/inner/b.py": "",
    }
    status, output = check(tmp_path, files)
    assert status == 1 and "dag/inner/__init__.py:1" in output


def test_a_package_may_export_modules_that_import_each_other_one_way(tmp_path):
    files = {
        "dag/__init__.py": "from . import _compiled, a, b",
        "dag/a.py": "from . import b\nfrom .b import name",
        "dag/b.py": "",
    }
    assert check(tmp_path, files)[0] == 0


def test_a_marked_import_for_a_return_type_is_allowed_only_under_type_checking(tmp_path):
    back = "from .a import Name  # public return type"
    for guard, status in (("TYPE_CHECKING", 0), ("True", 1)):
        files = {"dag/a.py": "from . import b", "dag/b.py": f"if {guard}:\n    {back}"}
        assert check(tmp_path, files)[0] == status
