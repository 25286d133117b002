"""An error that nobody reads is logged once, and one that is read is not."""

import json
import os
from functools import partial

import pytest

from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import scripts
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually

from .helpers import plain_chain

pytestmark = pytest.mark.usefixtures("long_stop_timeout")


def unread(caplog):
    return [line for line in caplog.messages if line.startswith("Nobody read")]


def test_an_error_whose_ref_was_dropped_is_logged_with_its_traceback(workers, caplog):
    with chain(workers[0].obey, workers[1].echo) as graph:
        for order in (0, OSError("no space for 100%d"), 2):
            graph.execute(order)
        eventually(lambda: unread(caplog))
    (line,) = unread(caplog)
    assert "execution 1 " in line and ".obey" in line
    assert "raise order" in line and line.endswith("OSError: no space for 100%d")


def test_an_error_is_logged_only_when_its_last_ref_goes_even_after_teardown(workers, caplog):
    with InputNode() as x:
        output = MultiOutputNode([workers[0].obey.bind(x), workers[1].echo.bind(x)])
    with output.compile() as graph:
        refs = graph.execute(KeyError("kept"))
    refs.pop()
    assert not unread(caplog)
    refs.pop()
    assert len(unread(caplog)) == 1


def test_errors_that_were_read_are_not_logged(workers, caplog):
    """The reply and the actor's report race, so both orders occur."""
    with InputNode() as x:
        output = MultiOutputNode([worker.obey.bind(x) for worker in workers[:2]])
    with output.compile() as graph:
        for n in range(100):
            with pytest.raises(KeyError):
                graph.execute(KeyError(n))[n % 2].get(MAX_WAIT)
        late = graph.execute(KeyError("read after teardown"))[0]
    with pytest.raises(KeyError):
        late.get()
    del late
    assert not caplog.messages


def test_a_second_error_of_one_execution_is_logged_as_no_ref_raises_it(workers, caplog):
    with InputNode() as inp:
        output = MultiOutputNode([workers[n].obey.bind(inp[n]) for n in range(2)])
    with output.compile() as graph, pytest.raises((KeyError, OSError)) as caught:
        graph.execute(KeyError(), OSError())[0].get(MAX_WAIT)
    (line,) = unread(caplog)
    assert line.endswith("OSError" if isinstance(caught.value, KeyError) else "KeyError")


def test_errors_from_one_line_differ_by_their_message(workers, caplog):
    with InputNode() as inp:
        output = MultiOutputNode([workers[n].obey.bind(inp[n]) for n in range(2)])
    with output.compile() as graph, pytest.raises(OSError) as caught:
        graph.execute(OSError("full\nsee the log"), OSError("denied\nsee the log"))[0].get(MAX_WAIT)
    (line,) = unread(caplog)
    assert ("denied" if "full" in str(caught.value.cause) else "full") in line


def test_each_step_that_fails_in_the_same_library_call_is_logged(workers, caplog):
    with InputNode() as text:
        steps = [
            worker.apply.options(name=name).bind(json.loads, text)
            for worker, name in zip(workers, "ab", strict=False)
        ]
    with MultiOutputNode(steps).compile() as graph:
        graph.execute("")
    assert sorted(line.partition(" from ")[2][0] for line in unread(caplog)) == ["a", "b"]


def test_why_a_graph_crashed_is_logged_if_no_caller_asks(workers, patch_in, caplog):
    patch_in(workers[0], "tensorwire.dag.runtime.worker.program.Program._fail", _break_down)
    graph = chain(workers[0].obey)
    graph.execute(KeyError())
    eventually(lambda: "execution 0 unfinished" in caplog.text)
    graph.teardown()
    assert "in _break_down" in caplog.text and "OSError: broke down" in caplog.text


def _break_down(*_):
    raise OSError("broke down")


def test_an_error_is_logged_even_if_the_next_step_crashes_its_actor(plain, gate, caplog):
    graph = plain_chain((plain(), "obey"))
    for order in (gate, OSError("the cause"), partial(os._exit, 1)):
        graph.execute(order)
    gate.open()
    eventually(lambda: graph.is_teardown)
    graph.teardown()
    (line,) = unread(caplog)
    assert line.endswith("OSError: the cause")


def test_repeats_are_counted_and_other_errors_still_shown(workers, caplog):
    with chain(workers[0].obey) as graph:
        for n in range(124):
            graph.execute(ValueError(f"bad row {n}"))
        graph.execute(ValueError("another problem"))
        for letter in "abcdefghijklmnopqrstuvwxyz":
            graph.execute(KeyError(letter))
    shown = [line.rpartition("\n")[2] for line in unread(caplog)]
    assert shown[:2] == ["ValueError: bad row 0", "ValueError: another problem"]
    assert shown[2:] == [f"KeyError: '{letter}'" for letter in "abcdefghij"]
    counts = [line.rpartition(" ")[2] for line in caplog.messages if line.startswith("Unread")]
    assert counts == ["10.", "100.", "10.", "123.", "16."]


def test_rays_variable_turns_the_log_off(workers, caplog, monkeypatch):
    monkeypatch.setenv("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    with chain(workers[0].obey) as graph:
        graph.execute(KeyError())
    assert not caplog.messages


def test_an_error_whose_ref_is_still_held_is_logged_at_exit(ray, workers, tmp_path):
    program = """
        import builtins, logging, sys
        from tests.support.actors import chain
        logging.getLogger("tensorwire").addHandler(logging.StreamHandler(sys.stdout))
        builtins.kept = chain(ray.get_actor("worker-0").obey).execute(OSError("never read"))
    """
    printed = scripts.run_forked(scripts.write(tmp_path, scripts.joining(ray), program))
    assert printed.count("OSError: never read") == 1
