"""Setups that are cut short, messages that are lost, and odd states of a process."""

import threading
import time

import pytest
import torch

from tests.accelerators.test_edges import edge
from tests.support.actors import MAX_WAIT, chain
from tests.support.leaks import eventually
from tests.support.rays_communicator import Rendezvous, instance


class WaitsForAFailedPeer(Rendezvous):
    def initialize(self, rank):
        if rank:
            self.gate.wait_until_reached()
            raise KeyError("no link")
        self.gate.pass_through()
        while not self.closed:
            time.sleep(0.005)
        raise ConnectionError("destroyed")


def test_an_instance_that_waits_for_a_failed_peer_is_released(ray, workers, gate):
    def is_setting_up():
        return any(thread.name == "tensorwire-setup" for thread in threading.enumerate())

    communicator = instance(workers[:2], WaitsForAFailedPeer)
    communicator.gate = gate
    gate.open()
    with pytest.raises(KeyError, match="no link"):
        edge(*workers[:2], communicator)
    eventually(lambda: not ray.get(workers[0].apply.remote(is_setting_up)))


def test_a_view_of_freed_storage_fails_one_execution(workers):
    def freed_view():
        view = torch.ones(1000)[10:]
        view.untyped_storage().resize_(0)
        return view

    with edge(*workers[:2], "nccl") as graph:
        for order in (freed_view, lambda: [freed_view()]):
            with pytest.raises(ValueError, match="storage freed"):
                graph.execute(order).get()
        assert graph.execute(lambda: torch._efficientzerotensor(2)).get().tolist() == [0, 0]


def test_an_incomplete_class_registered_with_ray_matters_only_if_it_is_needed(workers):
    from ray.experimental.channel import accelerator_context, communicator

    class Incomplete(communicator.Communicator):
        pass

    accelerator_context.register_accelerator_context("cpu", Incomplete)
    with chain(workers[0].echo) as graph:
        assert graph.execute(1).get(MAX_WAIT) == 1
    with pytest.raises(TypeError, match="Incomplete is not a Communicator"):
        edge(*workers[:2], "nccl")
