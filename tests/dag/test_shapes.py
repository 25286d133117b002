"""What can be built and compiled."""

import threading
from collections import OrderedDict, defaultdict, namedtuple
from types import SimpleNamespace

import pytest

from tensorwire.dag import CompileError, DAGInputData, InputNode, MultiOutputNode, bind
from tests.support.actors import MAX_WAIT, Worker, chain

Pair = namedtuple("Pair", "left right")


def once(output, *args, options=None, **kwargs):
    with output.experimental_compile(**(options or {})) as graph:
        refs = graph.execute(*args, **kwargs)
        return [ref.get(MAX_WAIT) for ref in refs] if isinstance(refs, list) else refs.get(MAX_WAIT)


def test_a_diamond_that_returns_to_its_first_actor(ray, workers):
    a, b, c, _ = workers
    with InputNode() as x:
        top = a.add.bind(x, 1)
        bottom = a.collect.bind(b.add.bind(top, 10), c.add.bind(top, 100), top)
    with bottom.compile() as graph:
        assert ray.get(graph.execute(5)) == ((16, 106, 6), {})


def test_inputs_by_position_key_and_attribute(workers):
    a, b, *_ = workers
    with InputNode() as inp:
        assert inp.k is inp["k"] and inp[0] is inp[0]
        output = MultiOutputNode([a.collect.bind(inp[1], inp.k), b.collect.bind(inp[0], inp["j"])])
    found = once(output, "p0", "p1", k="k", j="j", extra="ignored")
    assert found == [(("p1", "k"), {}), (("p0", "j"), {})]


def test_position_0_is_the_first_argument_not_its_first_item(workers):
    with InputNode() as inp:
        assert once(workers[0].echo.bind(inp[0]), [1, 2]) == [1, 2]


def test_unused_input_parts_may_be_given_or_not(workers):
    with InputNode() as inp:
        _, used, _, _ = inp[0], inp[1], inp[2], inp.unused
        output = workers[0].echo.bind(used)
    assert once(output, "a", "b", "c", unused=threading.Lock()) == once(output, "a", "b") == "b"


def test_the_whole_input_together_with_its_parts(workers):
    with InputNode() as inp:
        output = workers[0].collect.bind(inp, inp.k)
    assert once(output, {"k": 1}) == (({"k": 1}, 1), {})
    assert once(output, SimpleNamespace(k=2))[0][1] == 2
    (whole, part), _ = once(output, "first", k=3)
    assert isinstance(whole, DAGInputData) and (whole[0], whole.k, part) == ("first", 3, 3)
    with pytest.raises(ValueError, match=r"input\['k'\].*dict has no such part"):
        once(output, {})


def test_one_argument_may_hold_the_parts(workers):
    with InputNode() as inp, workers[0].echo.bind(inp["title"]).compile() as graph:
        for given in ({"title": "hi", "unused": threading.Lock()}, SimpleNamespace(title="hi")):
            assert graph.execute(given).get(MAX_WAIT) == "hi"
        with pytest.raises(ValueError, match=r"input\['title'\].*str has no such part"):
            graph.execute("hi")
    with InputNode() as inp, workers[0].add.bind(inp[0], inp[1]).compile() as graph:
        assert graph.execute((1, 2)).get(MAX_WAIT) == 3
        with pytest.raises(ValueError, match=r"takes 2 positional argument.* not 1"):
            graph.execute("ab")


def test_parts_nest(ray, workers):
    with InputNode() as inp:
        assert inp.job.sizes is inp["job"]["sizes"]
        step = workers[0].collect.bind(inp["job"]["sizes"][-1], inp.job.user.name)
        output = MultiOutputNode([step, workers[1].echo.bind(inp.job.sizes), inp.job.sizes[0]])
    job = {"sizes": [1, 2], "user": SimpleNamespace(name="n"), "unused": threading.Lock()}
    expected = [((2, "n"), {}), [1, 2], 1]
    assert ray.get(output.execute(job=job)[:2]) == expected[:2]
    with output.compile() as graph:
        assert ray.get(graph.execute(job=job)) == ray.get(graph.execute({"job": job})) == expected
        with pytest.raises(
            ValueError, match=r"list .* as input\['job'\]\['sizes'\] has no part -1"
        ):
            graph.execute(job=job | {"sizes": []})
        assert "input['job']['user']['name']" in str(graph.plan)
    with InputNode() as inp:
        assert once(workers[0].echo.bind(inp[0]["k"]), {"k": 1}) == 1
        with pytest.raises(TypeError, match="cannot be unpacked"):
            _first, _second = inp[0]
        with pytest.raises(AttributeError, match=r"stands for a value, which has no \.bind"):
            inp.actor.method.bind()


def test_wrong_arguments_are_refused_and_the_graph_goes_on(workers):
    with InputNode() as inp:
        output = workers[0].add.bind(inp[0], inp[1], inp.k)
    with output.compile() as graph:
        with pytest.raises(ValueError, match=r"takes 2 positional argument.* not 1"):
            graph.execute(1, k=1)
        with pytest.raises(ValueError, match=r"keyword argument\(s\) k"):
            graph.execute(1, 2)
        with pytest.raises(TypeError, match=r"cannot be serialized.*lock"):
            graph.execute(1, threading.Lock(), k=1)
        assert graph.execute(1, 2, k=3).get(MAX_WAIT) == 6
    with chain(workers[0].echo) as graph, pytest.raises(ValueError, match="takes 1 positional"):
        graph.execute(1, 2)


def test_nodes_as_keywords_and_inside_containers(workers):
    a, b, *_ = workers
    with InputNode() as x:
        y = a.add.bind(x, 1)
        parts = [x, y]
        nested = {"deep": [(y, "text")], "pair": Pair(x, 0), "ordered": OrderedDict(z=y)}
        output = b.collect.bind(parts, defaultdict(list, k=y), named=y, nested=nested)
        parts.append("added after the bind")
    (listed, default), named = once(output, 1)
    assert listed == [1, 2] and default == {"k": 2} and default["missing"] == []
    expected = {"deep": [(2, "text")], "pair": Pair(1, 0), "ordered": OrderedDict(z=2)}
    assert repr(named) == repr({"named": 2, "nested": expected})


def test_a_node_hidden_in_an_object_is_refused_with_the_fix(workers):
    with InputNode() as x:
        output = workers[0].collect.bind(x, SimpleNamespace(inside=x))
    with pytest.raises(CompileError, match=r"Worker\.collect.*hides the node input.*lists"):
        output.compile()


def test_a_constant_that_cannot_be_pickled_names_its_step(workers):
    with InputNode() as x:
        output = workers[1].collect.bind(workers[0].add.bind(x, 1), threading.Lock())
    with pytest.raises(TypeError, match=r"lock that is bound to Worker\.collect"):
        output.compile()


def test_inputs_constants_and_repeats_among_the_outputs(workers):
    with InputNode() as x:
        y = workers[0].echo.bind(x)
        output = MultiOutputNode([y, x, ["constant"], y, {"both": (x, y)}])
    with output.compile() as graph:
        sent = [1]
        refs = graph.execute(sent)
        sent.append("changed after execute")
        assert [ref.get(MAX_WAIT) for ref in refs] == [
            [1],
            [1],
            ["constant"],
            [1],
            {"both": ([1], [1])},
        ]
        refs[2].get().clear()
        assert graph.execute(0)[2].get(MAX_WAIT) == ["constant"]


def test_a_graph_of_no_steps(ray):
    with InputNode() as x:
        assert once(MultiOutputNode([x, 2]), 1) == [1, 2]


def test_one_output_in_a_multi_output_node_is_still_a_list(workers):
    with InputNode() as x:
        assert once(MultiOutputNode([workers[0].echo.bind(x)]), 1) == [1]


def test_num_returns_by_option_and_by_decorator(ray, spawn, workers):
    class Divider:
        @ray.method(num_returns=2)
        def split(self, n):
            return divmod(n, 10)

    with InputNode() as n:
        tens, ones = spawn(Divider).split.bind(n)
        first, _, third = workers[0].echo.options(num_returns=3).bind([ones, "unused", tens])
    assert once(MultiOutputNode([workers[1].echo.bind(third), first]), 42) == [4, 2]


def test_a_generator_may_yield_a_fixed_number_of_returns(spawn):
    class Counter:
        def count(self, n):
            yield from range(n)

    with InputNode() as n:
        output = MultiOutputNode(spawn(Counter).count.options(num_returns=2).bind(n))
    assert once(output, 2) == [0, 1]
    with pytest.raises(ValueError, match="num_returns=2, but returned 3"):
        once(output, 10**12)


def test_a_step_with_no_input(ray, workers):
    with InputNode():
        graph = workers[0].record.bind("tick").compile()
    with graph:
        assert [ray.get(graph.execute()) for _ in range(3)] == ["tick"] * 3
    assert ray.get(workers[0].history.remote()) == ["tick"] * 3


def test_get_waits_for_side_effect_steps(ray, workers, gate):
    a, b, *_ = workers
    with InputNode() as inp:
        output = a.echo.bind(inp[0])
        effect = b.record.bind(b.obey.bind(inp[1]))
    with output.compile(also=[effect]) as graph:
        ref = graph.execute("result", gate)
        gate.wait_until_reached()
        with pytest.raises(TimeoutError):
            ref.get(0.2)
        gate.open()
        assert ref.get(MAX_WAIT) == "result"
        assert ray.get(b.history.remote()) == ["passed"]


def test_after_orders_steps_and_moves_no_data(ray, workers, gate):
    a, b, *_ = workers
    with InputNode() as order:
        unsendable = a.apply.bind(lambda _: threading.Lock(), a.obey.bind(order))
        output = b.record.bind("ran").after(unsendable)
    with output.compile() as graph:
        ref = graph.execute(gate)
        gate.wait_until_reached()
        assert ray.get(b.history.remote()) == []
        gate.open()
        assert ref.get(MAX_WAIT) == "ran"
        with pytest.raises(KeyError):
            graph.execute(KeyError()).get(MAX_WAIT)
    assert ray.get(b.history.remote()) == ["ran"]


def test_steps_on_one_actor_pass_the_object_itself(workers):
    a = workers[0]
    with InputNode() as x:
        lock = a.apply.bind(lambda _: threading.Lock(), x)
        assert once(a.apply.bind(lambda one, other: one is other, lock, lock), 0) is True


def test_two_handles_of_one_actor_share_its_bind_order(ray, workers):
    a = workers[0]
    copy = ray.get(ray.put([a]))[0]
    with InputNode():
        steps = [handle.record.bind(i) for i, handle in enumerate([a, copy, copy, a, copy])]
    once(MultiOutputNode(steps[::-1]))
    assert ray.get(a.history.remote()) == [0, 1, 2, 3, 4]


def test_bind_checks_the_signature_at_once(workers):
    with InputNode() as x, pytest.raises(TypeError, match=r"Worker\.echo\(value\).*too many"):
        workers[0].echo.bind(x, 2)


def test_binding_outside_the_block(workers):
    x = InputNode()
    early = workers[0].record.bind("a node of Ray's")
    free = bind(workers[1].echo.options(name="free"), 1)
    output = workers[0].collect.bind({"x": x}, early, free)
    assert once(output, 0) == (({"x": 0}, "a node of Ray's", 1), {})


def test_remote_functions_are_steps_on_actors_with_their_resources(ray, workers):
    @ray.remote(resources={"widget": 2})
    def resources(_):
        return ray.get_runtime_context().get_assigned_resources()

    @ray.remote(num_returns=2)
    def halves(text):
        return text[:2], text[2:]

    bound_earlier = halves.options(num_returns=1).bind("wxyz")
    with InputNode() as text:
        left, right = halves.bind(text)
        output = MultiOutputNode([resources.bind(left), workers[0].echo.bind(right), bound_earlier])
    assigned, *rest = once(output, "abcd")
    assert assigned["widget"] == 2 and rest == ["cd", ("wx", "yz")]
    with InputNode() as text:  # there are only two widgets, so the first graph gave them back
        assert once(resources.bind(text), "")["widget"] == 2


def test_a_task_option_that_a_step_cannot_honour_is_warned_of(ray):
    with InputNode() as x, pytest.warns(UserWarning, match="retry_exceptions of <lambda>"):
        assert once(ray.remote(lambda n: n).options(retry_exceptions=True).bind(x), 1) == 1


@pytest.mark.parametrize("bound_in_block", [True, False])
def test_class_bind_makes_actors_that_end_at_teardown(ray, bound_in_block):
    @ray.remote
    class Total:
        def __init__(self, start, helper):
            self.total, self.helper = start, helper

        def add(self, n):
            self.total += ray.get(self.helper.add.remote(n, 0))
            return self.total, ray.get_runtime_context().current_actor, self.helper

    def make():
        return Total.options(num_cpus=0).bind(100, helper=ray.remote(Worker).bind())

    actor = None if bound_in_block else make()
    with InputNode() as n:
        output = (actor or make()).add.bind(n)
    with output.compile() as graph:
        assert graph.execute(1).get(MAX_WAIT)[0] == 101
        total, *made = graph.execute(2).get(MAX_WAIT)
        assert total == 103
    for handle in made:
        with pytest.raises(ray.exceptions.RayActorError):
            while True:  # ray.kill takes effect a moment later
                ray.get(handle.__ray_ready__.remote())


def test_a_constructor_cannot_take_the_input(ray):
    with InputNode() as x, pytest.raises(CompileError, match="constructor of Worker depends"):
        ray.remote(Worker).bind(x).echo.bind(x).compile()


class Holder:
    def __init__(self, held):
        self.held = held

    def get(self, *_):
        return self.held


def test_a_constructor_may_take_steps_that_need_no_input(ray, workers):
    with InputNode() as x:
        setting = workers[0].record.bind("once")
        output = ray.remote(Holder).bind(setting).get.bind(x)
    with output.compile() as graph:
        assert list(graph.map(range(2))) == ["once", "once"]
    assert ray.get(workers[0].history.remote()) == ["once"]
    with InputNode() as x, pytest.raises(CompileError, match=r"input through Worker\.echo"):
        ray.remote(Holder).bind(workers[0].echo.bind(x)).get.bind().compile()


def test_a_class_node_as_an_argument_is_the_handle_of_the_same_actor(ray, workers):
    def history(actor, _):
        return ray.get(actor.history.remote())

    with InputNode() as x:
        made = ray.remote(Worker).bind()
        assert once(workers[0].apply.bind(history, made, made.record.bind(x)), 7) == [7]


@pytest.mark.parametrize("option", [{"get_if_exists": True}, {"lifetime": "detached"}])
def test_a_graph_does_not_take_on_an_actor_that_should_outlive_it(ray, option):
    with InputNode() as x, pytest.raises(CompileError, match=rf"{next(iter(option))}.*\.remote"):
        ray.remote(Worker).options(name="lasting", **option).bind().echo.bind(x).compile()


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: (s,), lambda s: iter([s]), lambda s: {s}])
def test_also_takes_a_step_or_any_collection_of_them(ray, workers, wrap):
    rays = workers[1].record.bind("effect")
    with InputNode() as x:
        assert once(workers[0].echo.bind(x), 1, options={"also": wrap(rays)}) == 1
    assert ray.get(workers[1].history.remote()) == ["effect"]


def test_nodes_in_sets_and_cycles_are_refused_and_as_keys_are_not(workers):
    rays = workers[1].echo.bind(1)
    with InputNode() as x:
        cyclic = [x]
        cyclic.append(cyclic)
        for hiding in ({x}, cyclic, SimpleNamespace(inside=rays)):
            with pytest.raises(CompileError, match=r"Worker\.collect.*hides the node"):
                workers[0].collect.bind(x, hiding).compile(also=[])
        assert once(workers[0].echo.bind({x: 1}), "key", options={"also": []}) == {"key": 1}


def test_options_that_only_a_decorator_takes_survive_bind(ray):
    with InputNode() as x:
        output = ray.remote(concurrency_groups={"io": 1})(Worker).bind().echo.bind(x)
    assert once(output, 1) == 1
    with InputNode() as x:
        assert ray.get(ray.remote(max_calls=1)(lambda n: n).bind(x).execute(2)) == 2


def test_after_on_a_step_that_was_bound_before_the_block(ray, workers):
    early = workers[0].record.bind("early")
    with InputNode() as order:
        early.after(workers[1].obey.bind(order))
    with pytest.raises(KeyError):
        once(MultiOutputNode([early]), KeyError())
    assert ray.get(workers[0].history.remote()) == []
