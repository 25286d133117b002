"""An execution fails as a whole, with its cause and its step, and the graph goes on."""

import sys
import threading

import pytest

from tensorwire.dag import InputNode, MultiOutputNode
from tests.support.actors import MAX_WAIT, chain
from tests.support.faults import Unloadable


class Refusal(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"refused with {code}: {reason}")
        self.code = code


def fail_deep_down():
    raise Refusal(403, reason="no")


def test_an_exception_arrives_as_its_own_type_and_as_ray_task_error(ray, workers):
    with chain(workers[0].obey, workers[1].record) as graph:
        before, failed, after = (graph.execute(order) for order in (1, fail_deep_down, 2))
        for _ in range(2):
            with pytest.raises(Refusal, match="refused with 403: no") as caught:
                ray.get(failed)
        assert isinstance(caught.value, ray.exceptions.RayTaskError) and caught.value.code == 403
        text = str(caught.value)
        assert "Worker.obey" in text and "in fail_deep_down" in text and "program.py" not in text
        assert ray.get([before, after]) == [1, 2]
    assert ray.get(workers[1].history.remote()) == [1, 2]


def test_the_first_error_is_raised_at_once_by_every_output(workers, gate):
    a, b, c, _ = workers
    with InputNode() as inp:
        slow = a.obey.bind(inp[0])
        output = MultiOutputNode([slow, c.collect.bind(slow, b.obey.bind(inp[1]))])
    with output.compile() as graph:
        refs = graph.execute(gate, KeyError("early"))
        for ref in refs:
            with pytest.raises(KeyError, match="early"):
                ref.get(MAX_WAIT)
        gate.open()
        assert graph.execute(1, 2)[1].get(MAX_WAIT) == ((1, 2), {})
        with pytest.raises(KeyError):
            refs[0].get()


def test_a_side_effect_steps_error_fails_the_execution(workers):
    with InputNode() as x:
        output, effect = workers[0].echo.bind(x), workers[1].obey.bind(x)
    with output.compile(also=[effect]) as graph, pytest.raises(KeyError):
        graph.execute(KeyError()).get(MAX_WAIT)


@pytest.mark.parametrize("fault", ["raises", "unsendable", "unloadable", "elsewhere"])
def test_an_actor_skips_its_later_steps_of_a_failed_execution(ray, workers, fault):
    a, b, c, d = workers
    with InputNode() as inp:
        steps = [a.record.bind("before"), a.obey.bind(inp[0]), a.echo.bind(b.obey.bind(inp[1]))]
        steps += [c.record.bind(a.record.bind(value="after")), a.record.bind("last")]
        steps.append(d.record.bind("apart"))
    orders, kind = {
        "raises": ((KeyError(), 0), KeyError),
        "unsendable": ((lambda: threading.Lock(), 0), TypeError),
        "unloadable": ((Unloadable(), 0), ValueError),
        "elsewhere": ((0, KeyError()), KeyError),
    }[fault]
    with MultiOutputNode(steps).compile() as graph:
        with pytest.raises(kind):
            graph.execute(*orders)[-1].get(MAX_WAIT)
        assert ray.get(graph.execute(1, 2)) == ["before", 1, 2, "after", "last", "apart"]
    logs = ray.get([actor.history.remote() for actor in (a, c, d)])
    assert logs == [["before", "before", "after", "last"], ["after"], ["apart", "apart"]]


def raise_unpicklable():
    raise RuntimeError("held", threading.Lock())


def raise_local_class():
    class Local(Exception):
        def __reduce__(self):
            raise TypeError("never")

    raise Local("made on the spot")


@pytest.mark.parametrize("hops", [1, 2])
@pytest.mark.parametrize(
    ("order", "kind", "cause"),
    [
        (lambda: threading.Lock(), TypeError, r"cannot pickle.*lock(.|\n)*sending its result"),
        (lambda: Unloadable(), ValueError, r"not a number(.|\n)*loading its"),
        (raise_unpicklable, RuntimeError, "held"),
        (raise_local_class, Exception, "made on the spot"),
        (lambda: sys.exit(3), Exception, "SystemExit: 3"),
        (KeyboardInterrupt(), Exception, "KeyboardInterrupt"),
    ],
    ids=["unpicklable", "unloadable", "bad error", "bad class", "exit", "interrupt"],
)
def test_awkward_failures_name_the_cause_and_the_step(ray, workers, hops, order, kind, cause):
    with chain(*[workers[0].obey, workers[1].echo][:hops]) as graph:
        with pytest.raises(kind, match=cause) as caught:
            graph.execute(order).get(MAX_WAIT)
        assert isinstance(caught.value, ray.exceptions.RayTaskError)
        assert "Worker.obey" in str(caught.value)
        assert graph.execute("next").get(MAX_WAIT) == "next"


def test_an_input_that_cannot_be_loaded_names_its_reader(workers):
    with chain(workers[0].echo) as graph:
        with pytest.raises(ValueError, match="loading its value in Worker"):
            graph.execute(Unloadable()).get(MAX_WAIT)
        assert graph.execute(1).get(MAX_WAIT) == 1


@pytest.mark.parametrize(("returned", "found"), [((1, 2, 3), "3 values"), (5, "one int")])
def test_a_wrong_num_returns(workers, returned, found):
    with InputNode() as x:
        output = MultiOutputNode(workers[0].echo.options(num_returns=2).bind(x))
    with output.compile() as graph:
        with pytest.raises(
            ValueError, match=rf"Worker\.echo has num_returns=2, but returned {found}"
        ):
            graph.execute(returned)[0].get(MAX_WAIT)
        assert graph.execute([1, 2])[1].get(MAX_WAIT) == 2


def test_a_failed_ray_call_inside_a_step_keeps_its_type(ray, workers):
    other = workers[1]
    with chain(workers[0].obey) as graph, pytest.raises(KeyError, match="inner"):
        graph.execute(lambda: ray.get(other.obey.remote(KeyError("inner")))).get(MAX_WAIT)


def test_an_exception_that_is_returned_is_a_value(workers):
    with chain(workers[0].echo, workers[1].echo) as graph:
        assert graph.execute(KeyError("k")).get(MAX_WAIT).args == ("k",)
