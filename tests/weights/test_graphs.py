"""A WeightChannel among Ray's actors, and inside the steps of a graph."""

import os
import signal

import numpy as np
import pytest

from tensorwire.channels import WeightChannel
from tensorwire.dag import InputNode
from tests.dag.conftest import ray, spawn
from tests.support.actors import MAX_WAIT

__all__ = ["ray", "spawn"]


class Model:
    def __init__(self):
        self.state = {"w": np.zeros(3)}

    def pid(self):
        return os.getpid()

    def train(self, weights, step, version=None):
        return weights.publish({"w": np.full(3, float(step))}, version=version)

    def serve(self, weights, version):
        weights.load(self.state, version=version, timeout=0)
        return self.state["w"].sum()


class AsyncModel(Model):
    async def serve(self, weights, version):
        await weights.load_async(self.state, version=version)
        return self.state["w"].sum()


@pytest.mark.parametrize("kind", [Model, pytest.param(AsyncModel, marks=pytest.mark.long)])
def test_steps_publish_and_load_and_a_restarted_trainer_gives_the_version(ray, spawn, kind):
    trainer, worker = spawn(Model, max_restarts=1), spawn(kind)
    with WeightChannel(keep=1) as weights:
        with InputNode() as step:
            output = worker.serve.bind(weights, trainer.train.bind(weights, step))
        with output.compile(get_timeout=MAX_WAIT) as graph:
            assert [graph.execute(n).get() for n in range(20)] == list(range(0, 60, 3))
        assert ray.get(trainer.train.remote(weights, 7)) == 21
        os.kill(ray.get(trainer.pid.remote()), signal.SIGKILL)
        ray.get(trainer.pid.options(max_task_retries=-1).remote())
        assert ray.get(worker.serve.remote(weights, 21)) == 21
        with pytest.raises(ValueError, match="must give version="):
            ray.get(trainer.train.remote(weights, 8))
        assert ray.get(worker.serve.remote(weights, trainer.train.remote(weights, 8, 22))) == 24
