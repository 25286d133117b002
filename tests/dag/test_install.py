"""Unchanged Ray programs on tensorwire. Each runs in a process of its own, and uses none of the
shared actors, in which `install()` would last."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.dag.helpers import repeat
from tests.support import scripts

TENSORWIRE = Path(sys.executable).with_name("tensorwire")

RAY_PROGRAM = """
    import sys
    from dataclasses import dataclass
    from ray.dag import InputNode, MultiOutputNode
    from ray.dag.compiled_dag_node import CompiledDAG
    from ray.experimental.channel.torch_tensor_type import TorchTensorType
    from ray.experimental.compiled_dag_ref import CompiledDAGRef

    @dataclass
    class Request:
        n: int

    @ray.remote
    class Stage:
        def run(self, request):
            return Request(request.n + 1)

        def engine(self, _):
            import ray.dag
            return ray.dag.InputNode.__module__.split(".")[0]

    @ray.remote
    def double(request):
        return Request(2 * request.n)

    stage, made = Stage.remote(), Stage.options(num_cpus=0).bind()
    assert ray.get(stage.engine.remote(None)) == "tensorwire"  # before it is in a graph
    with InputNode() as request:
        middle = stage.run.bind(request).with_type_hint(TorchTensorType())
        dag = MultiOutputNode([made.run.bind(double.bind(middle)), stage.engine.bind(request)])
    graph = dag.experimental_compile(_max_inflight_executions=4)
    refs = graph.execute(Request(1))
    assert isinstance(graph, CompiledDAG) and isinstance(refs[0], CompiledDAGRef)
    assert ray.get(refs) == [Request(5), "tensorwire"] == ray.get(dag.execute(Request(1)))
    ray.shutdown()
    assert graph.is_teardown and refs[0].get() == Request(5)
    print(__name__, sys.argv[1:])
"""


@pytest.mark.long
def test_tensorwire_run(ray, tmp_path):
    scripts.write(tmp_path, scripts.joining(ray), RAY_PROGRAM)
    words = "run", "program.py", "--help", "--", "-m"
    assert "__main__ ['--help', '--', '-m']" in scripts.run(*words, python=TENSORWIRE, cwd=tmp_path)


def test_tensorwire_run_of_a_module(tmp_path):
    program = "import sys, ray.dag\nprint(__name__, sys.argv[1:], ray.dag.InputNode.__module__)"
    scripts.write(tmp_path, program)
    words = "run", "-m", "program", "--help", "--", "-m"
    printed = scripts.run(*words, python=TENSORWIRE, cwd=tmp_path)
    assert printed.startswith("__main__ ['--help', '--', '-m'] tensorwire.")


@pytest.mark.parametrize(
    "first", ["ray", repeat("ray.dag"), repeat("tensorwire.channels"), "tensorwire.dag"]
)
def test_run_leaves_importing_ray_to_the_program(tmp_path, first):
    program = f"""
        import os, sys
        assert "ray" not in sys.modules
        os.environ["RAY_CGRAPH_get_timeout"] = "0.5"  # which Ray itself cannot parse
        import {first}
        from ray.dag import DAGContext
        print(DAGContext.__module__, DAGContext.get_current().get_timeout)
    """
    printed = scripts.run("run", scripts.write(tmp_path, program), python=TENSORWIRE)
    assert printed == "tensorwire.dag.settings 0.5\n"


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["run", "exits.py"], 7, ""),
        (["run", "missing.py"], 2, "there is no file 'missing.py'"),
        (["run", "-m", "missing.module"], 2, "there is no module 'missing.module'"),
        (["run"], 2, "required"),
        (["run", "--help"], 0, "script.py | -m module"),
        (["--version"], 0, "tensorwire 0."),
        ([], 2, "usage"),
    ],
)
def test_the_command_line(tmp_path, words, status, text):
    scripts.write(tmp_path, "raise SystemExit(7)", name="exits.py")
    done = subprocess.run([TENSORWIRE, *words], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == status and text in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


SERVE = """
    from ray import serve
    from tensorwire.dag import InputNode
    from benchmarks.serve_peer import listen_on_loopback
    from tests.support.actors import Worker

    @serve.deployment
    class Greeter:
        def __init__(self):
            listen_on_loopback()

        def __call__(self, name):
            return f"hello {name}"

    @serve.deployment(max_ongoing_requests=50)
    class Pipeline:
        def __init__(self, greeter):
            listen_on_loopback()
            self.greeter = greeter
            with InputNode() as n:
                self.graph = ray.remote(Worker).remote().add.bind(n, 11).compile()

        async def __call__(self, n):
            return await self.greeter.remote(await (await self.graph.execute_async(n)))

    if not IS_IN_PROCESS:
        serve.start(http_options={"location": "NoServer"})
    with InputNode():  # Serve's bind is Serve's even here
        application = Pipeline.bind(Greeter.bind())
    handle = serve.run(application, route_prefix=None, _local_testing_mode=IS_IN_PROCESS)
    responses = [handle.remote(n) for n in range(20)]
    assert [r.result() for r in responses] == [f"hello {n + 11}" for n in range(20)]
    if not IS_IN_PROCESS:
        serve.shutdown()
"""

DIRECT_TRANSPORT = """
    import torch
    from ray.experimental.collective import create_collective_group
    from tests.support.actors import chain

    @ray.remote(runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}})
    class Holder:
        def __init__(self):
            # Ray makes its manager at first use, with no lock. Two of its threads may each make
            # one, and the transfer then hangs.
            for name in ("gpu_object_manager", "rdt_manager"):
                getattr(ray._private.worker.global_worker, name, None)

        @ray.method(tensor_transport="gloo")
        def make(self):
            return torch.arange(4)

        def total(self, tensor):
            return int(tensor.sum())

    source, sink = Holder.remote(), Holder.remote()
    with chain(sink.total) as graph:
        create_collective_group([source, sink], backend="torch_gloo")
        assert ray.get(sink.total.remote(source.make.remote())) == 6
        assert ray.get(graph.execute(torch.ones(3))) == 3
"""


def run_after_install(ray, tmp_path, *parts):
    install = "import tensorwire.dag\ntensorwire.dag.install()\n"
    path = scripts.write(tmp_path, install, scripts.joining(ray), *parts, "print('done')")
    return scripts.run_forked(path)


@pytest.mark.parametrize("is_in_process", [True, repeat(False)])
def test_serve_works_after_install(ray, tmp_path, is_in_process):
    assert "done" in run_after_install(ray, tmp_path, f"IS_IN_PROCESS = {is_in_process}\n", SERVE)


@pytest.mark.long
def test_direct_transport_works_after_install(ray, tmp_path):
    assert "done" in run_after_install(ray, tmp_path, DIRECT_TRANSPORT)


BUILDERS = """
    import ray
    from ray.dag import InputNode

    def engine():
        return InputNode.__module__.partition(".")[0]

    @ray.remote(num_cpus=0)
    class Builder:
        def engine(self):
            return engine()

        def echo(self, value):
            return value

        def build(self, other):
            with ray.dag.InputNode() as n:
                graph = other.echo.bind(n).experimental_compile()
            assert ray.get(graph.execute(1)) == 1
            graph.teardown()
            return type(graph).__module__.partition(".")[0]

        def start_a_task(self):
            return ray.get(ray.remote(num_cpus=0)(engine).remote())
"""

IN_WORKERS = """
    import sys
    import ray.dag, tensorwire.dag

    @ray.remote(num_cpus=0)
    class Dotted:
        def echo(self, value):
            return value

        def look(self):
            return ray.dag.InputNode.__module__.partition(".")[0], "numpy" in sys.modules

    before = Dotted.remote()
    engine, has_numpy = ray.get(before.look.remote())
    assert engine == "ray"
    tensorwire.dag.install()
    after = Dotted.remote()
    assert ray.get(after.look.remote()) == ("tensorwire", has_numpy)

    from ray.experimental.channel import CPUCommunicator
    assert CPUCommunicator is tensorwire.channels.CPUCommunicator

    from builders import Builder
    builder = Builder.options(name="builder").remote()
    calls = [builder.engine.remote(), builder.build.remote(after), builder.start_a_task.remote()]
    assert ray.get(calls) == ["tensorwire"] * 3

    def engine_of_one_who_gets_a_handle(_):
        ray.get_actor("builder")
        return ray.dag.InputNode.__module__.partition(".")[0]

    assert ray.get(before.__ray_call__.remote(engine_of_one_who_gets_a_handle)) == "ray"
    print("done")
"""


@pytest.mark.long
def test_install_reaches_the_actors_and_tasks_that_start_later(ray, tmp_path):
    scripts.write(tmp_path, BUILDERS, name="builders.py")
    assert "done" in scripts.run_forked(scripts.write(tmp_path, scripts.joining(ray), IN_WORKERS))


@pytest.mark.long
def test_after_install_an_actor_without_tensorwire_runs_but_compiles_nothing(ray, tmp_path):
    scripts.write(tmp_path, BUILDERS, name="builders.py")
    (site := tmp_path / "site").mkdir()
    scripts.write(site, "raise ModuleNotFoundError('not here')", name="tensorwire.py")
    environment = {"env_vars": {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}}
    program = rf"""
        import pytest
        from builders import Builder

        builder = Builder.options(runtime_env={environment}).remote()
        assert ray.get(builder.engine.remote()) == "ray"
        with pytest.raises(ImportError, match=r"cannot import tensorwire \(not here\)"):
            ray.get(builder.build.remote(builder))
    """
    assert "done" in run_after_install(ray, tmp_path, program, "\n")


#: All that the rest of Ray imports from its engine.
STUBS = {
    "dag/__init__.py": "",
    "dag/compiled_dag_node.py": "def _shutdown_all_compiled_dags(): pass",
    "experimental/compiled_dag_ref.py": "class CompiledDAGRef: pass",
    # Older releases look these up for every value, and use them only for Direct Transport.
    "experimental/channel/__init__.py": (
        "class ChannelContext: get_current = classmethod(lambda c: c); serialization_context = None"
    ),
}


@pytest.fixture
def ray_without_engine(tmp_path):
    """A folder with a Ray of links to the real one, less its compiled graphs."""
    real, copy = Path(find_spec("ray").origin).parent, tmp_path / "site" / "ray"
    for name, text in STUBS.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(text)
    for folder in (".", "experimental"):
        for entry in (real / folder).iterdir():
            if entry.name != "__pycache__" and not (link := copy / folder / entry.name).exists():
                link.symlink_to(entry)
    return copy.parent


@pytest.mark.long
def test_ray_may_delete_its_engine(ray, tmp_path, ray_without_engine, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ray_without_engine), prepend=":")
    # Ray gives a job's actors the variables in its runtime_env.
    for_actors = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}
    joining = scripts.joining(ray).replace("namespace=", f"runtime_env={for_actors}, namespace=")
    before_install = """
        import ray.dag
        assert not hasattr(ray.dag, "InputNode")
        from tensorwire.dag import InputNode, install
        from tests.support.actors import Worker

        actor = ray.remote(Worker).remote()
        assert ray.get(actor.obey.remote(lambda: ray.__file__)) == ray.__file__
        with InputNode() as n:
            negated = ray.remote(lambda n: -n).bind(actor.echo.bind(n))
            output = ray.remote(Worker).bind().echo.bind(negated)
        with output.compile() as graph:
            assert ray.get(graph.execute(-3)) == 3
        install()
    """
    program = scripts.write(tmp_path, joining, before_install, RAY_PROGRAM)
    assert "__main__ []" in scripts.run(program)
