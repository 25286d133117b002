"""`draw_timeline`. Pictures are checked by parsing their SVG."""

import gzip
import json
import re
import time
from xml.etree import ElementTree

import pytest

from tensorwire.dag import InputNode, draw_timeline

SVG = "{http://www.w3.org/2000/svg}"


def lane(pid, name, tid=1, thread="steps"):
    about = {"ph": "M", "pid": pid, "tid": tid}
    return [
        {**about, "name": "process_name", "args": {"name": f"{name} (pid 7{pid} on host)"}},
        {**about, "name": "thread_name", "args": {"name": thread}},
    ]


def span(pid, start_ms, ms, kind="computing", name="Stage.forward", execution=0):
    where = {"ph": "X", "pid": pid, "tid": 1, "ts": start_ms * 1000, "dur": ms * 1000}
    return {**where, "cat": kind, "name": name, "args": {"execution": execution}}


def arrow(number, writer, written_ms, reader, read_ms):
    return [
        {"ph": "s", "id": number, "pid": writer, "tid": 1, "ts": written_ms * 1000},
        {"ph": "f", "id": number, "pid": reader, "tid": 1, "ts": read_ms * 1000},
    ]


PIPELINE = [
    *lane(2, "Stage#2"),
    *lane(1, "Stage#1"),
    span(1, 0, 20),
    span(1, 20, 5, "writing"),
    span(2, 0, 25, "waiting"),
    span(2, 25, 15, "reading"),
    span(2, 40, 60, execution=3),
    *arrow(1, 1, 20, 2, 40),
]


@pytest.fixture
def draw(tmp_path):
    def draw(events, **window):
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
        draw_timeline(tmp_path / "trace.json", tmp_path / "out.svg", **window)
        return ElementTree.parse(tmp_path / "out.svg").getroot()

    return draw


def having(element, kind):
    return element.findall(f".//*[@class='{kind}']")


def words(element):
    return [one.text for one in element.iter(f"{SVG}text")]


def clock(picture):
    """Turns x into milliseconds, as a reader of the axis would."""
    (axis,) = having(picture, "axis")
    (x0, t0), *_, (x1, t1) = [
        (float(tick.get("x")), float(tick.text.removesuffix(" ms")))
        for tick in axis.iter(f"{SVG}text")
    ]
    return lambda x: round(t0 + (float(x) - x0) * (t1 - t0) / (x1 - x0), 1)


def bars(picture):
    at = clock(picture)
    return [
        [
            (bar.get("class"), at(bar.get("x")), at(float(bar.get("x")) + float(bar.get("width"))))
            for bar in one.iter(f"{SVG}rect")
        ]
        for one in having(picture, "lane")
    ]


def test_spans_and_arrows_lie_at_their_times_on_the_axis(draw):
    picture = draw(PIPELINE)
    assert bars(picture) == [
        [("computing", 0, 20), ("writing", 20, 25)],
        [("waiting", 0, 25), ("reading", 25, 40), ("computing", 40, 100)],
    ]
    first, second = having(picture, "lane")
    assert words(first)[:3] == ["Stage#1", "pid 71 on host", "Stage.forward 0"]
    assert words(second)[-1] == "Stage.forward 3"
    (drawn,) = having(picture, "arrow")
    x0, y0, _, _, x1, y1 = map(float, re.findall(r"[\d.]+", drawn.get("d")))
    assert (clock(picture)(x0), clock(picture)(x1)) == (20, 40)
    upper, lower = first.find(f"{SVG}rect"), second.find(f"{SVG}rect")
    assert (y0, y1) == (float(upper.get("y")) + float(upper.get("height")), float(lower.get("y")))


def test_the_legend_gives_each_kind_its_own_colour(draw):
    picture = draw(PIPELINE)
    (legend,) = having(picture, "legend")
    swatches = [swatch.get("fill") for swatch in legend.iter(f"{SVG}rect")]
    assert len(set(swatches)) == 4
    for kind, colour in zip(words(legend), swatches, strict=False):
        assert {bar.get("fill") for bar in having(picture, kind)} == {colour}


def test_a_window_cuts_spans_and_leaves_out_arrows_that_cross_its_edge(draw):
    picture = draw(PIPELINE, start=0.03, seconds=0.02)
    assert bars(picture) == [[], [("reading", 30, 40), ("computing", 40, 50)]]
    assert not having(picture, "arrow")
    assert bars(draw(PIPELINE, start=0.05, seconds=1e308)) == [[], [("computing", 50, 100)]]


def test_a_label_shrinks_to_fit_its_span(draw):
    spans = [span(1, 0, 80), span(1, 80, 12, execution=1), span(1, 92, 7, execution=2)]
    (drawn,) = having(draw([*lane(1, "A"), *spans, span(1, 99, 1, execution=3)]), "lane")
    assert words(drawn)[2:] == ["Stage.forward 0", "forward 1", "2"]


def test_each_of_the_drivers_threads_has_a_lane(draw):
    events = [*lane(1, "driver", 1, "MainThread"), *lane(1, "driver", 2, "feeder"), span(1, 0, 9)]
    assert [words(one)[1] for one in having(draw(events), "lane")] == ["MainThread", "feeder"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<b a=\"'>&amp;", "<b a=\"'>&amp;"),
        ("段階 ]]>", "段階 ]]>"),
        ("a\n\0\ud800", r"a\n\x00\ud800"),
    ],
)
def test_names_stay_text(draw, name, shown):
    (drawn,) = having(draw([*lane(1, name), span(1, 0, 9, name=name)]), "lane")
    assert words(drawn) == [shown, "pid 71 on host", f"{shown} 0"]
    assert drawn.find(f".//{SVG}title").text == f"{shown}, 9 ms"


def test_a_long_name_keeps_its_number(draw):
    (drawn,) = having(draw([*lane(1, "Long" * 500 + "#12"), span(1, 0, 9)]), "lane")
    assert re.fullmatch(r"Long.{,8}…ong#12", words(drawn)[0])


def test_narrow_spans_keep_their_shares_in_a_picture_of_bounded_size(draw, tmp_path):
    events = [*lane(1, "A"), *lane(2, "B")]
    for n in range(10_000):
        events += [span(1, 4 * n, 3), span(1, 4 * n + 3, 1, "waiting"), *arrow(n, 1, n, 2, n)]
    picture = draw(events)
    assert (tmp_path / "out.svg").stat().st_size < 50_000

    def area(kind):
        (path,) = having(picture, kind)
        return sum(int(low) - int(high) for low, high in re.findall(r"(\d+)V(\d+)", path.get("d")))

    assert area("computing") / area("waiting") == pytest.approx(3, rel=0.05)
    assert not having(picture, "arrow")
    assert having(picture, "note")[0].text.startswith("10,000 arrows are left out")
    assert len(having(draw(events, start=1, seconds=0.0095), "arrow")) == 10


def test_lanes_beyond_the_limit_are_counted(draw):
    events = [event for pid in range(100) for event in (*lane(pid, "A"), span(pid, 0, 9))]
    picture = draw([*events, *arrow(1, 0, 1, 99, 2)])
    assert len(having(picture, "lane")) == 32 and not having(picture, "arrow")
    assert [note.text for note in having(picture, "note")] == ["lanes left out: 68"]


@pytest.mark.parametrize(
    ("window", "error", "message"),
    [
        ({"start": 5}, ValueError, "start is 5 s, but the trace ends at 0.1 s"),
        ({"start": -1}, ValueError, "start must be"),
        ({"start": "1"}, TypeError, "start must be a number"),
        ({"seconds": 0}, ValueError, "seconds must be"),
        ({"seconds": float("nan")}, ValueError, "seconds must be"),
    ],
)
def test_a_bad_window(draw, window, error, message):
    with pytest.raises(error, match=message):
        draw(PIPELINE, **window)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "writes it when its block ends"),
        (b'{"traceEvents": []}', "has no spans"),
        (b'{"traceEvents": [', "is not a trace"),
        (b'{"traceEvents": [1]}', "is not a trace"),
        (b"[]", "is not a trace"),
        (b"\x89PNG", "is not a trace"),
        (gzip.compress(b"{}", mtime=0)[:-4], "is not a trace"),
        (json.dumps({"traceEvents": [*lane(1, "A"), span(1, 0, 1e999)]}).encode(), "time inf"),
    ],
    ids=range(8),
)
def test_a_bad_trace_leaves_the_old_picture(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    (tmp_path / "out.svg").write_text("old")
    with pytest.raises(ValueError, match=message):
        draw_timeline(tmp_path / "trace", tmp_path / "out.svg")
    assert (tmp_path / "out.svg").read_text() == "old"


def test_arguments_of_the_wrong_kind(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        draw_timeline(tmp_path / "out.svg", tmp_path / "trace.json")
    with pytest.raises(TypeError, match="must be the path"):
        draw_timeline({"traceEvents": []}, tmp_path / "out.svg")


def test_it_draws_what_profile_wrote(local_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorwire.dag.runtime.driver.profiling.ANSWER_SECONDS", 120)

    @local_cluster.remote
    class Stage:
        def nap(self, seconds):
            time.sleep(seconds)

    with InputNode() as seconds:
        output = Stage.bind().nap.bind(seconds)
    with output.compile() as graph, graph.profile(tmp_path / "trace.json.gz"):
        for _ in range(3):
            graph.execute(0.1).get()
    draw_timeline(str(tmp_path / "trace.json.gz"), tmp_path / "new" / "out.SVG")
    picture = ElementTree.parse(tmp_path / "new" / "out.SVG").getroot()
    driver, actor = having(picture, "lane")
    assert (words(driver)[0], words(actor)[0]) == ("driver", "Stage#1")
    titles = [bar.findtext(f"{SVG}title", "") for bar in having(actor, "computing")]
    assert sum(title.startswith("Stage.nap, ") for title in titles) == 3
    assert len(having(picture, "arrow")) == 6
