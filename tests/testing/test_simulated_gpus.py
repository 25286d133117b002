"""Actors that ask for GPUs, on a Ray that has none."""

import os
import sys
from contextlib import suppress

import pytest

from tensorwire.channels.testing import Violation, simulated_gpus
from tests.support import scripts
from tests.support.leaks import eventually

torch = pytest.importorskip("torch")


class Model:
    def __init__(self, start=1.0):
        self.weight = torch.full((2,), start).cuda()

    def gpus(self):
        ray, count = sys.modules["ray"], torch.cuda.device_count()
        uuids = [torch.cuda.get_device_properties(index).uuid for index in range(count)]
        assert [int(uuid[-4:], 16) for uuid in uuids] == ray.get_gpu_ids()
        assigned = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        assert os.environ["CUDA_VISIBLE_DEVICES"].split(",") == assigned
        return ray.get_gpu_ids()

    def add(self, other):
        return self.weight + other

    def race(self):
        self.weight.add_(1)
        with torch.cuda.stream(torch.cuda.Stream()), suppress(RuntimeError):
            self.weight.sum()


class AsyncModel(Model):
    async def gpus(self):
        return super().gpus()


@pytest.fixture
def ray(local_cluster):
    return local_cluster


@pytest.mark.long
def test_gpus_are_shared_out_as_real_ones_are(ray):
    original = ray.actor.ActorClass._remote
    half = ray.remote(num_gpus=0.5, max_restarts=1)(Model)
    with simulated_gpus():
        actors = [
            half.remote(),
            ray.remote(AsyncModel).options(num_gpus=2, name="two GPUs").remote(),
            half.remote(start=2.0),
        ]
        assert ray.get([actor.gpus.remote() for actor in actors]) == [[0], [1, 2], [0]]
        assert ray.get_actor("two GPUs") == actors[1]
        total = ray.get(actors[0].add.remote(actors[2].add.remote(1)))
        assert total.is_cpu and total.tolist() == [4, 4]

        plain = ray.remote(type("Plain", (), {})).remote()
        assert not ray.get(plain.__ray_call__.remote(lambda _: "torch.sim" in sys.modules))
        with pytest.raises(ValueError, match="whole number"):
            half.options(num_gpus=1.5).remote()

        ray.kill(actors[1])
        eventually(lambda: state_of(ray, actors[1])["State"] == "DEAD")
        ray.kill(actors[0], no_restart=False)
        actors[1] = half.options(num_gpus=1).remote()
        eventually(lambda: state_of(ray, actors[0])["NumRestarts"])
        asked = [actor.gpus.options(max_task_retries=-1).remote() for actor in actors]
        assert ray.get(asked) == [[0], [1], [0]]
    assert ray.actor.ActorClass._remote is original
    assert not hasattr(torch, "sim") and torch.cuda.Stream.__module__.startswith("torch")


def state_of(ray, actor):
    return ray._private.state.actors(actor._actor_id.hex())


@pytest.mark.long
def test_a_swallowed_violation_of_a_dead_actor_fails_the_block(ray):
    expected = "Model on GPU 0: unordered read-after-write"
    with pytest.raises(Violation, match=expected) as caught, simulated_gpus() as gpus:
        actor = ray.remote(num_gpus=1)(Model).remote()
        ray.get(actor.race.remote())
        assert len(gpus.violations(clear=True)) == 1 and not gpus.violations()
        ray.get(actor.race.remote())
        ray.kill(actor)
    assert str(caught.value).count(expected) == 1 and caught.value.__cause__ is None


USERS_TESTS = """
    import pytest, ray, torch

    pytest_plugins = ["tensorwire.channels.testing.plugin"]

    @ray.remote(num_gpus=1)
    class Worker:
        def run(self, wait):
            side, x = torch.cuda.Stream(), torch.ones(2, device="cuda")
            with torch.cuda.stream(side):
                side.wait_stream(torch.cuda.default_stream())
                x.add_(1)
            if wait:
                side.synchronize()

    @pytest.mark.parametrize("wait", [True, False])
    def test_it(simulated_gpus, wait):
        if not ray.is_initialized():
            import connect
        ray.get(Worker.remote().run.remote(wait))
"""


@pytest.mark.long
def test_the_fixture_with_a_driver_that_connects_inside_it(ray, tmp_path):
    scripts.write(tmp_path, scripts.joining(ray), name="connect.py")
    path = scripts.write(tmp_path, USERS_TESTS, name="test_users.py")
    options = [
        "-q",
        "-Wignore",
        f"--rootdir={tmp_path}",
        f"--basetemp={tmp_path / 'inner'}",
        str(path),
    ]
    output = scripts.run_forked(f"import pytest; pytest.main({options!r})")
    assert "2 passed, 1 error" in output, output
    assert "teardown of test_it[False]" in output and "unordered free" in output
