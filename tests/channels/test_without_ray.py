"""tensorwire.channels in an environment that has neither Ray nor torch."""

import venv
from pathlib import Path

import pytest

import tensorwire.channels
from tests.support import scripts

HERE = Path(__file__).parent
LEFT_OUT = ("ray", "torch", "tensorwire", "__editable__")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a virtual environment's Python, whose packages are links to most of ours."""
    root = tmp_path_factory.mktemp("without_ray")
    venv.create(root, symlinks=True)
    packages = next(root.glob("lib/*/site-packages"))
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if not entry.name.startswith(LEFT_OUT):
            (packages / entry.name).symlink_to(entry)
    (packages / "tensorwire").mkdir()
    (packages / "tensorwire" / "channels").symlink_to(Path(tensorwire.channels.__file__).parent)

    def run(*arguments):
        return scripts.run(*arguments, python=root / "bin" / "python", cwd=HERE.parent.parent)

    return run


def test_the_errors_have_look_alikes(python):
    output = python(
        "-c",
        "from importlib.util import find_spec\n"
        "from tensorwire.channels import ChannelError, ChannelTimeoutError as Timeout\n"
        "print(find_spec('ray'), *(issubclass(Timeout, k) for k in (ChannelError, TimeoutError)))",
    )
    assert output == "None True True\n"


ECHO = """
import multiprocessing, sys
import numpy as np
import tensorwire.channels

def double(requests, replies):
    replies.write(2 * requests.read(120), 120)
    requests.read(120)

if __name__ == "__main__":
    kind = getattr(tensorwire.channels, sys.argv[1])
    with kind() as requests, kind() as replies:
        context = multiprocessing.get_context("spawn")
        child = context.Process(target=double, args=(requests, replies))
        child.start()
        requests.write(np.ones(100_000), 120)
        print(replies.read(120).sum())
        requests.write(None, 120)
        child.join()
    print(child.exitcode)
"""


@pytest.mark.parametrize("name", ["Channel", "TcpChannel"])
def test_an_array_goes_to_another_process_and_back(python, name, on_loopback, tmp_path):
    assert python(scripts.write(tmp_path, ECHO), name) == "200000.0\n0\n"


@pytest.mark.long
def test_the_channel_tests_pass(python):
    names = ["channel", "channel_async", "channel_processes", "codec_failures", "types"]
    files = [HERE / f"test_{name}.py" for name in names]
    # Ray has no part in giving back idle memory, which takes seconds to see.
    chosen = "not memory_falls_back and not stays_ready"
    # So that a test that hangs shows where, before this one's own time is up.
    options = ["-q", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=100"]
    output = python("-m", "pytest", *options, "-k", chosen, *files)
    assert " passed" in output
    assert "skipped" not in output
