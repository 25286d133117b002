"""The tests' own tools, where a fault would make other tests check less."""

import os
import sys

import pytest

from tests.support import scripts
from tests.support.actors import Worker
from tests.support.plain_cluster import PlainActor


def _surroundings(_instance):
    return os.environ.get("A_TESTS_OWN"), os.getcwd(), "torch" in sys.modules


def test_a_child_has_the_surroundings_of_its_start_and_not_the_fork_servers(monkeypatch, tmp_path):
    PlainActor(Worker).end()
    monkeypatch.setenv("A_TESTS_OWN", "value")
    monkeypatch.chdir(tmp_path)
    actor = PlainActor(Worker)
    try:
        assert actor.run(_surroundings) == ("value", str(tmp_path), True)
    finally:
        actor.end()


def test_a_forked_script_prints_and_fails_as_a_program_does():
    greet = "import atexit, sys\natexit.register(print, 'bye')\nprint(__name__, *sys.argv[1:])"
    assert scripts.run_forked(greet, 1, "two") == "__main__ 1 two\nbye\n"
    with pytest.raises(AssertionError, match=r"(?s)exit status 1.*ZeroDivisionError"):
        scripts.run_forked("1 / 0")
    with pytest.raises(AssertionError, match="exit status 3"):
        scripts.run_forked("raise SystemExit(3)")
