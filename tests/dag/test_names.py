"""A graph's name: its default, its checks, and where it shows."""

import enum

import pytest

from tensorwire.dag import InputNode
from tensorwire.dag.settings import Settings
from tests.support.actors import Worker
from tests.support.leaks import eventually
from tests.support.plain_cluster import compile_plain


class Speller(Worker):
    def spell(self, word):
        yield from word


def test_the_default_is_the_last_step_that_the_user_bound(plain):
    actor = plain(Speller)
    with InputNode() as given:
        output = actor.bind("record", actor.bind("echo", given))
    with compile_plain(output) as first, compile_plain(output, name=None) as second:
        assert first.name == second.name == "Speller.record"
    with InputNode() as given:
        output = actor.bind_as_declared("spell", (given,), {}, {}).collect()
    with compile_plain(output) as graph:
        assert graph.name == "Speller.spell"


def test_any_label_gives_a_default_that_is_one_short_line():
    assert Settings.resolve({}, {}, "a\nb" + "c" * 200).name == "a\\nb" + "c" * 96


def test_the_name_of_an_enum_member_is_its_text():
    member = enum.Enum("Graphs", {"CHAT": "chat"}, type=str).CHAT
    name = Settings.resolve({"name": member}, {}).name
    assert type(name) is str and name == "chat"


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        (3, TypeError, "must be a string, not 3"),
        (b"chat", TypeError, "must be a string, not b'chat'"),
        ("", ValueError, "from 1 to 100 characters, not 0"),
        ("x" * 101, ValueError, "from 1 to 100 characters, not 101"),
        (" ", ValueError, "visible text, not ' '"),
        ("a\nb", ValueError, r"one line of visible text, not 'a\\nb'"),
    ],
)
def test_a_bad_name_is_refused(workers, name, error, text):
    with InputNode() as given:
        output = workers[0].echo.bind(given)
    with pytest.raises(error, match=text):
        output.experimental_compile(name=name)


def test_the_repr_and_the_log_name_the_graph(plain, gate, caplog):
    actor = plain()
    with InputNode() as given:
        graph = compile_plain(actor.bind("obey", given), name="100% naïve")
    assert repr(graph) == f"CompiledDAG('100% naïve', {graph.get_id()[:8]}, 1 actor, running)"
    graph.execute(ValueError("unread"))
    eventually(lambda: "of execution 0 of the graph '100% naïve'" in caplog.text)
    ref = graph.execute(gate)
    gate.wait_until_reached()
    actor.process.kill()
    with pytest.raises(Exception, match="The compiled graph '100% naïve' has stopped: its actor"):
        ref.get()
    graph.teardown()
    assert "graph '100% naïve' stopped with execution 1 unfinished, because its" in caplog.text
