"""Ctrl-C, at each place in our code where Python could raise it."""

import dis
import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import tensorwire.dag
from tensorwire.dag import InputNode, MultiOutputNode
from tests.support import leaks
from tests.support.actors import MAX_WAIT, chain

from .helpers import repeat

ROOT = Path(tensorwire.dag.__file__).parent.parent
OURS = (str(ROOT / "dag"), str(ROOT / "channels"))
PURE = (str(ROOT / "dag" / "compiler"), str(ROOT / "dag" / "nodes"), str(ROOT / "dag" / "settings"))


def interrupted(action, at, anywhere=True):
    """Run `action`, and raise KeyboardInterrupt before the `at`th of our instructions.

    Returns whether it came to that. Unless `anywhere`, it counts only the instructions before
    which CPython runs signal handlers: after a call or a backward jump, and on entry.

    The finalizers of what the last round left behind count too. It collects that itself, so that
    one which swallows the interrupt is found every time, and not when the collector happens to run.
    """
    if at == 0:
        gc.collect()  # what other tests left
    counter = itertools.count()
    fired = []

    def on_call(frame, _event, _arg):
        name = frame.f_code.co_filename
        if not name.startswith(OURS) or name.startswith(PURE):
            return None
        frame.f_trace_opcodes = True
        previous = "CALL"

        def on_opcode(frame, event, _arg):
            nonlocal previous
            if event == "opcode":
                counts = anywhere or previous.startswith(("CALL", "JUMP_BACKWARD"))
                previous = dis.opname[frame.f_code.co_code[frame.f_lasti]]
                if counts and next(counter) == at:
                    fired.append(True)
                    raise KeyboardInterrupt
            return on_opcode

        return on_opcode

    sys.settrace(on_call)
    try:
        gc.collect(1)
        # A cut into a handler leaves its exception "being handled". A generator takes that with it.
        next(action() for _ in range(1))
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert not fired, f"the interrupt at instruction {at} was swallowed"
    return False


def test_an_execution_runs_wholly_or_not_at_all(ray, workers):
    a, b, *_ = workers
    with InputNode() as inp:
        firsts = [actor.apply.bind(lambda v: int(v[0]), inp[i]) for i, actor in enumerate((a, b))]
        output = MultiOutputNode([a.record.bind(firsts[0]), b.record.bind(firsts[1])])
    with output.compile() as graph:
        for at in itertools.count():
            if not interrupted(lambda n=at: graph.execute([n], np.full(20_000, n)), at):
                break
            assert ray.get(graph.execute([-1], [-1]), timeout=MAX_WAIT) == [-1, -1]
    ran = ray.get(a.history.remote())
    assert ran == ray.get(b.history.remote())
    assert 1 < len(set(ran) - {-1}) < at


def test_an_interrupted_get_loses_nothing(workers):
    with InputNode() as x:
        output = MultiOutputNode([workers[0].echo.bind(x), workers[1].echo.bind(x)])
    with output.compile() as graph:
        for at in itertools.count():
            refs = graph.execute({"array": np.full(20_000, at)})
            was_interrupted = interrupted(refs[0].get, at)
            assert [int(ref.get(MAX_WAIT)["array"].sum()) for ref in refs] == [20_000 * at] * 2
            if not was_interrupted:
                break
    assert at > 50


@pytest.mark.parametrize("stride", [10, repeat(1)])
def test_an_interrupted_compile_leaves_nothing(workers, stride):
    before = leaks.snapshot()
    graphs = []
    for at in itertools.count(0, stride):
        if not interrupted(lambda: graphs.append(chain(workers[0].echo)), at, anywhere=False):
            break
        if at % 50 == 0:
            assert not leaks.wait_for_release(before), f"at or before instruction {at}"
    with graphs.pop() as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1 and at > 100


@pytest.mark.parametrize("stride", [7, repeat(1)])
def test_an_interrupted_teardown_can_be_finished(workers, stride):
    for at in itertools.count(0, stride):
        graph = chain(workers[0].echo)
        ref = graph.execute(at)
        ref.get(MAX_WAIT)
        was_interrupted = interrupted(graph.teardown, at)
        graph.teardown()
        assert graph.is_teardown and ref.get() == at
        if not was_interrupted:
            break
    gc.collect()
    assert at > 50


@pytest.mark.parametrize("state", ["running", "torn down"])
@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_dropping_a_graph_runs_no_code_that_could_swallow_it(
    workers, tmp_path, state, is_in_a_cycle
):
    graph = chain(workers[0].echo)
    with graph.profile(tmp_path / "trace.json") as profile:
        held = [graph, profile, graph.execute(np.ones(20_000)), graph.execute(1)]
        graph.drain(MAX_WAIT)
    if state == "torn down":
        graph.teardown()
    graph.itself = graph if is_in_a_cycle else None
    alive = weakref.ref(graph)
    del graph, profile
    assert not interrupted(lambda: (held.clear(), gc.collect()), 0)
    assert alive() is None
    leaks.eventually(lambda: leaks.shared_bytes() == 0)


@pytest.mark.parametrize("waiting_in", ["get", "execute", "drain", "compile", "teardown"])
def test_a_real_signal_ends_each_wait(workers, spawn, gate, waiting_in):
    graph = chain(workers[0].obey, teardown_timeout=-1)
    ref = graph.execute(gate)
    pending = spawn(resources={"widget": 3})  # now, so that the signal does not land in Ray's code
    waits = {
        "get": ref.get,
        "execute": lambda: [graph.execute(0) for _ in itertools.count()],
        "drain": graph.drain,
        "compile": lambda: chain(pending.echo),
        "teardown": graph.teardown,
    }
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            waits[waiting_in]()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, handler)
    gate.open()
    if waiting_in != "teardown":
        assert ref.get(MAX_WAIT) == "passed" and graph.execute(1).get(MAX_WAIT) == 1
    graph.teardown()
