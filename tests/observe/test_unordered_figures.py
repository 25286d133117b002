"""`stats` and `profile` of streams, loops and branches."""

import json
import time
from collections import Counter
from functools import partial

import pytest

from tensorwire.dag import InputNode, MultiOutputNode, cond, draw_timeline
from tests.observe.flows import AsyncStage, Stage, looping, stream
from tests.observe.test_profile import Trace, _every_actor_starts_in_time, path  # noqa: F401
from tests.observe.test_status import long_answer_timeout  # noqa: F401
from tests.support.actors import MAX_WAIT
from tests.support.plain_cluster import compile_plain

pytestmark = pytest.mark.usefixtures("long_answer_timeout", "long_stop_timeout")
SLEEP = partial(time.sleep, 0.05)


def test_stats_count_items_branches_and_the_time_to_the_first_item(plain):
    first, second = plain(Stage), plain(Stage)
    with InputNode() as inp:
        slow = first.bind("obey", inp[0])
        items = stream(first, inp[1]).after(slow)
        chosen = cond(first.bind("is_odd", items), lambda: second.bind("echo", items), lambda: 0)
        output = MultiOutputNode([chosen, stream(second, inp[2], "nothing").collect()])
    with compile_plain(output) as graph:
        graph.execute(0, [1], 0)[0].get(MAX_WAIT)
        graph.drain(MAX_WAIT)
        graph.stats(reset=True)
        for _ in range(2):
            assert graph.execute(SLEEP, [1, 2, 3], 0.05)[0].get(MAX_WAIT) == [1, 0, 3]
        graph.drain(MAX_WAIT)
    stats = graph.stats()
    steps = {(step.label, step.actor): step for step in stats.steps}
    items, odd = steps["Stage.items", "Stage#1"], steps["Stage.echo", "Stage#2"]
    assert (items.count, items.runs) == (6, "as a stream")
    assert (odd.count, odd.runs) == (4, "for each item of Stage.items, if Stage.is_odd")
    nothing = steps["Stage.nothing", "Stage#2"]
    assert nothing.count == 0 and nothing.seconds >= 0.1
    (own,) = stats.streams
    assert (own.label, own.count, own.items) == ("cond", 2, 6)
    assert 0.05 <= own.first_item_seconds <= own.peak_first_item_seconds
    assert Counter(edge.count for edge in stats.edges if edge.reader == "driver") == {4: 1, 2: 2}
    assert "first item" in str(stats) and "first item" in str(graph.status())


def test_a_loop_in_stats_and_in_a_trace(plain, path):  # noqa: F811
    with looping(plain(Stage), plain(Stage)) as graph:
        with graph.profile(path):
            assert len(list(graph.execute([SLEEP, 0, 0]))) == 3
            assert len(graph.execute([0, 0]).get(MAX_WAIT)) == 2
        (loop,) = graph.stats().loops
    assert (loop.label, loop.count, loop.turns) == ("Loop", 2, 5)
    trace = Trace(path)
    turns = [span["args"] for span in trace.spans if span["name"] == "Stage.turn"]
    assert [(one["execution"], one["turn"]) for one in turns] == [
        *((0, turn) for turn in range(3)),
        *((1, turn) for turn in range(2)),
    ]
    expected = {("driver", "Stage#1"): 2, ("Stage#1", "Stage#2"): 5, ("Stage#2", "Stage#1"): 3}
    assert trace.arrows == {**expected, ("Stage#2", "driver"): 5}
    firsts = [
        e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "first item"
    ]
    assert [(e["ph"], e["args"]["execution"]) for e in firsts] == list(
        zip("bebe", (0, 0, 1, 1), strict=True)
    )
    assert firsts[1]["ts"] - firsts[0]["ts"] >= 50_000


def test_async_steps_that_overlap_get_tracks_of_their_own(spawn, workers, new_gate, path):  # noqa: F811
    actor, gate, unfinished = spawn(AsyncStage), new_gate(), new_gate()
    with InputNode() as inp:
        counted = actor.total.bind(actor.items.bind(inp).iterator())
        output = workers[0].echo.bind(counted)
    with output.compile() as graph:
        with graph.profile(path):
            refs = [graph.execute([gate, 0.05])] + [graph.execute([0.05]) for _ in range(40)]
            assert [ref.get(MAX_WAIT) for ref in refs[1:]] == [1] * 40
            gate.open()
            assert refs[0].get(MAX_WAIT) == 2
            graph.execute([unfinished])
            unfinished.wait_until_reached()
        stats = graph.stats()
        unfinished.open()
    generator, total, _ = stats.steps
    # The step with the iterator lasts as long, but its waits for items are not work.
    assert stats.bottleneck == generator and total.seconds < generator.seconds
    trace = Trace(path)
    spans = [s for s in trace.spans if s["name"] == "AsyncStage.items" and "item" in s["args"]]
    assert {span["args"]["execution"] for span in spans} == set(range(42))
    assert len({span["tid"] for span in spans}) > 1
    draw_timeline(path, picture := path.with_suffix(".svg"))
    assert "Worker#2" in picture.read_text()
