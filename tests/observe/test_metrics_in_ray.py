"""The metrics as `ray.util.metrics` gets them, and as Ray's Prometheus endpoint shows them."""

import re
from pathlib import Path

import pytest

from tensorwire.dag.compat import metrics
from tensorwire.dag.observe import series
from tests.support import scripts
from tests.support.actors import MAX_WAIT, chain


def test_ray_accepts_every_record_whatever_the_name(workers, monkeypatch, caplog):
    from ray.util.metrics import Metric

    recorded, record = {}, Metric._record

    def spy(self, value, tags):
        record(self, value, tags)
        key = self.info["name"], tags["graph"]
        recorded[key] = recorded.get(key, 0) + value

    monkeypatch.setattr(Metric, "_record", spy)
    with chain(workers[0].echo, name='né "\\{') as graph:
        graph.execute(1).get(MAX_WAIT)
    assert recorded["tensorwire_executions_total", r'n\xe9 "\\{'] == 1
    assert recorded["tensorwire_errors_total", r'n\xe9 "\\{'] == 0
    assert "metrics" not in caplog.text and 0 < metrics.RAY_METRICS.interval <= 5


def test_nothing_is_recorded_once_ray_has_stopped(monkeypatch):
    monkeypatch.setattr(metrics, "is_ray_running", lambda: False)
    sink = metrics.RayMetrics()
    sink.add(series.ERRORS, ("g",), 1)
    sink.set(series.GRAPHS, ("g",), 1)
    assert not sink._made


def test_the_docs_list_every_metric():
    page = Path(__file__).parents[2].joinpath("docs", "observing.md").read_text()
    known = {
        one.name if isinstance(one, series.Metric) else one.sum.name.replace("sum_total", "*")
        for one in vars(series).values()
        if isinstance(one, (series.Metric, series.Histogram))
    }
    assert set(re.findall(r"^\| `([a-z_*]+)` \| [A-Z][a-z]+ \|", page, re.MULTILINE)) == known


_SCRAPING = """
from examples import local_ray
import pathlib, time, urllib.request
import psutil, ray
from prometheus_client.parser import text_string_to_metric_families
from tensorwire.dag import InputNode, batched
from tests.support import scripts
from tests.support.leaks import eventually

local_ray.start(_system_config={"metrics_report_interval_ms": 1000})
NAME, LABEL = 'né "chat",\\\\{x}', r'n\\xe9 "chat",\\\\{x}'
port = eventually(lambda: ray.nodes()[0]["MetricsExportPort"])
listening = eventually(lambda: [
    one.laddr.ip for one in psutil.net_connections("tcp")
    if one.status == "LISTEN" and one.laddr.port == port
])
assert listening == ["127.0.0.1"], listening
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A recent Ray makes itself a token, in the temporary home that local_ray has given it.
if (token := pathlib.Path("~/.ray/auth_token").expanduser()).exists():
    direct.addheaders = [("Authorization", f"Bearer {token.read_text().strip()}")]


def scrape(name, kind, graph=LABEL, **labels):
    text = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    return [
        sample.value
        for family in text_string_to_metric_families(text) if family.type == kind
        for sample in family.samples if sample.name == f"ray_tensorwire_{name}"
        if (labels | {"graph": graph}).items() <= sample.labels.items()
    ]


def expect(values, name, kind="counter", **labels):
    deadline = time.monotonic() + 60
    while sorted(found := scrape(name, kind, **labels)) != values:
        assert time.monotonic() < deadline, (name, labels, found)
        time.sleep(0.2)


@ray.remote
class Model:
    @batched(max_size=4)
    def count(self, counts):
        return counts

    def spell(self, count):
        yield from range(count)


model = Model.remote()
with InputNode() as given:
    graph = model.spell.bind(model.count.bind(given)).compile(name=NAME)
expect([0], "errors_total")
for _ in range(3):
    assert list(graph.execute(2)) == [0, 1]
try:
    list(graph.execute("two"))
except TypeError:
    pass
expect([4], "executions_total")
expect([1], "errors_total")
expect([3], "latency_seconds_bucket_total", le="+Inf")
expect([0], "latency_seconds_bucket_total", le="1e-05")
expect([3], "first_item_seconds_count_total", stream="Model.spell")
expect([4], "batch_size_bucket_total", step="Model.count", actor="Model#1", le="1.0")
expect([0], "edge_queue_depth", "gauge", edge="input")
expect([0], "step_busy_ratio", "gauge", step="Model.spell")
moved = sum(edge.bytes for edge in graph.stats(reset=True).edges)
expect([moved], "transport_bytes_total", transport="shared memory")
time.sleep(3)  # Ray drops a gauge that is not set again
expect([1], "running_graphs", "gauge")

graph.execute(10**9).cancel()
graph.teardown()
expect([5], "executions_total")
expect([1], "cancels_total")
eventually(lambda: sum(scrape("running_graphs", "gauge")) == 0)

# Another driver, which ends before its first reading, and without a teardown.
scripts.run("-c", scripts.joining(ray) + f'''
from tensorwire.dag import InputNode
with InputNode() as given:
    graph = ray.remote(lambda value: value).bind(given).compile(name={NAME!r})
list(graph.map(range(7)))
''')
expect([5, 7], "executions_total")
"""


@pytest.mark.long
def test_a_scrape_of_ray_has_the_metrics_of_two_drivers(tmp_path):
    scripts.run(scripts.write(tmp_path, _SCRAPING))


_WITHOUT_AN_AGENT = """
import logging, sys, time
from ray._private.utils import get_dashboard_dependency_error
from tests.support.actors import Worker, chain

assert get_dashboard_dependency_error() is not None
logging.getLogger("tensorwire").addHandler(logging.StreamHandler(sys.stdout))
with chain(ray.remote(Worker).remote().echo) as graph:
    time.sleep(1.5)  # for a reading
    print(graph.execute("served").get())
"""


@pytest.mark.long
def test_a_ray_without_its_default_extra_runs_graphs_in_silence(tmp_path, monkeypatch):
    tmp_path.joinpath("opencensus.py").write_text("raise ModuleNotFoundError('opencensus')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert scripts.run(scripts.write(tmp_path, scripts.OWN_RAY, _WITHOUT_AN_AGENT)) == "served\n"
