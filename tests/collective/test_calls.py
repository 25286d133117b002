"""What the calls compute, and what they refuse."""

import inspect
import sys

import numpy as np
import pytest

from tensorwire.channels import collective as col
from tensorwire.dag import InputNode, MultiOutputNode
from tests.collective import members
from tests.collective.members import add, all_fail, join, on, start
from tests.support import scripts

FORMS = ["numpy", "numpy reversed", "numpy swapped", "torch", "torch transposed", "torch parameter"]


@pytest.mark.parametrize("backend, size", [("shm", 1), ("shm", 3), ("gloo", 1), ("gloo", 3)])
def test_every_call_works_in_place_on_every_layout(workers, name, backend, size):
    on(workers[:size], join, size, name, backend)
    for form in FORMS:
        assert on(workers[:size], members.exercise, name, form) == list(range(size))
    assert on(workers[:size], members.exercise_odd_shapes, name) == [[7, 7]] * size


def test_both_of_rays_enums_count_by_name(workers, name):
    def extremes(rank):
        from ray.experimental.util.types import ReduceOp as GraphOp
        from ray.util.collective.types import ReduceOp as GroupOp

        assert GraphOp.MAX.value != GroupOp.MAX.value
        values = [np.array([rank + 2]) for _ in range(5)]
        ops = GraphOp.MAX, GroupOp.MAX, GraphOp.MIN, GroupOp.MIN, GroupOp.PRODUCT
        for value, op in zip(values, ops, strict=True):
            col.allreduce(value, name, op)
        return [value.item() for value in values]

    on(workers[:2], join, 2, name)
    assert on(workers[:2], extremes) == [[3, 3, 2, 2, 6]] * 2


def test_the_signatures_are_rays(workers):
    def differences(_index):
        import ray.util.collective as rays

        def outline(function):
            parameters = inspect.signature(function).parameters.values()
            return [(each.name, getattr(each.default, "name", each.default)) for each in parameters]

        assert set(rays.__all__) <= set(col.__all__)
        names = [each for each in rays.__all__ if not each.endswith("_multigpu")]
        return [n for n in names if outline(getattr(rays, n)) != outline(getattr(col, n))]

    assert on(workers[:1], differences) == [["is_group_initialized"]]  # ours has a default


def test_a_call_that_all_members_refuse_leaves_the_group_in_step(workers, name):
    def blunder(rank):
        one, frozen = np.ones(2), np.broadcast_to(1.0, 2)
        for kind, match, call in [
            (RuntimeError, "not a list", lambda: col.allreduce([1.0], name)),
            (RuntimeError, "must be a list", lambda: col.allgather(one, one, name)),
            (RuntimeError, "and has 0", lambda: col.allgather([], one, name)),
            (RuntimeError, "and has 3", lambda: col.reducescatter(one, [one] * 3, name)),
            (RuntimeError, "1 elements", lambda: col.allgather([one, one[:1]], one, name)),
            (ValueError, "of int64", lambda: col.reducescatter(one, [one.astype(int)] * 2, name)),
            (RuntimeError, "own rank", lambda: col.send(one, rank, name)),
            (RuntimeError, "own rank", lambda: col.recv(one, rank, name)),
            (ValueError, "from 0 to 1", lambda: col.broadcast(one, 2, name)),
            (ValueError, "from 0 to 1", lambda: col.reduce(one, -1, name)),
            (ValueError, "ReduceOp", lambda: col.allreduce(one, name, 2)),
            (ValueError, "read-only", lambda: col.allreduce(frozen, name)),
            (ValueError, "read-only", lambda: col.allgather([one, frozen], one, name)),
            (ValueError, "share memory", lambda: col.allgather([np.ones(2)] * 2, one, name)),
            (RuntimeError, "in no group", lambda: col.barrier("unknown")),
            (RuntimeError, "already", lambda: join(0, 2, name)),
            (ValueError, "group_name", lambda: join(0, 2, "")),
            (ValueError, "from 0 to 1", lambda: join(2, 2, "other")),
            (AssertionError, "world_size", lambda: join(0, 0, "other")),
            (ValueError, "no back end 'mpi'", lambda: join(0, 2, "other", "mpi")),
            (NotImplementedError, "leaves out", lambda: col.allreduce_multigpu([one], name)),
        ]:
            with pytest.raises(kind, match=match):
                call()

    on(workers[:2], join, 2, name)
    on(workers[:2], blunder)
    assert on(workers[:2], add, name) == [3, 3]


def test_allgather_fills_the_columns_of_a_matrix_from_one_of_them(workers, name):
    def gather(rank):
        matrix = np.full((3, 2), rank + 1)
        col.allgather(list(matrix.T), matrix[:, 0], name)
        return matrix.tolist()

    on(workers[:2], join, 2, name)
    assert on(workers[:2], gather) == [[[1, 2]] * 3] * 2


def test_arrays_that_differ_across_members_fail_that_call_only(workers, name):
    on(workers[:2], join, 2, name)
    uneven = start(workers[:2], lambda rank: col.allreduce(np.ones(rank + 1), name))
    all_fail(uneven, ValueError, "elements")
    assert on(workers[:2], add, name) == [3, 3]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_barrier_is_not_taken_for_an_allreduce(workers, name, backend):
    def differ(rank):
        col.allreduce(np.ones(1, np.float32), name) if rank else col.barrier(name)

    on(workers[:2], join, 2, name, backend)
    all_fail(start(workers[:2], differ), ValueError, "disagree")


def test_arrays_with_no_plain_elements_are_refused(workers, name):
    def blunder(_rank):
        import torch

        freed, masked = torch.ones(1000), np.ma.array([1.0, 2.0], mask=[0, 1])
        expanded = freed.expand(2, 1000)
        freed.untyped_storage().resize_(0)
        masked.flags.writeable = False
        with pytest.raises(TypeError, match="mask"):
            col.broadcast(masked, 0, name)
        with pytest.raises(ValueError, match="freed"):
            col.broadcast(expanded, 0, name)
        with pytest.raises(TypeError, match="mask"):
            col.reducescatter(np.ones(2), [masked], name)
        with pytest.raises(ValueError, match="freed"):
            col.allgather([freed], torch.ones(1000), name)
        with pytest.raises(ValueError, match="freed"):
            col.reducescatter(torch.ones(1000), [freed], name)

    on(workers[:1], join, 1, name)
    on(workers[:1], blunder)


def test_a_driver_is_no_member(ray):
    assert not col.is_group_initialized("default")
    for call in (col.get_rank, col.barrier, lambda: col.init_collective_group(1, 0)):
        with pytest.raises(RuntimeError, match="actor or task"):
            call()
    with pytest.raises(RuntimeError, match="no group 'unknown'"):
        col.destroy_collective_group("unknown")


def test_calls_work_in_a_bound_method(ray, workers, name):
    col.create_collective_group(workers[:2], 2, [0, 1], "shm", name)
    with InputNode() as given:
        sums = MultiOutputNode([worker.apply.bind(add, given, name) for worker in workers[:2]])
    with sums.compile() as graph:
        assert [ray.get(graph.execute(each), timeout=120) for each in range(3)] == [[3, 3]] * 3
    assert on(workers[:2], add, name) == [3, 3]


def test_calls_work_in_async_actors(ray, spawn, name):
    class Member:
        async def add(self, name):
            import asyncio

            return add(0, name), await asyncio.to_thread(add, 0, name)

    actors = [spawn(Member), spawn(Member)]
    col.create_collective_group(actors, 2, [1, 0], "shm", name)
    assert ray.get([actor.add.remote(name) for actor in actors], timeout=120) == [(3, 3)] * 2
    col.destroy_collective_group(name)
    assert on(actors, members.status, name) == [(False, -1, -1)] * 2


def test_importing_loads_nothing_heavy():
    program = (
        "import sys, tensorwire.channels.collective;"
        "print([name for name in ('torch', 'cupy', 'ray.util.collective') if name in sys.modules])"
    )
    assert scripts.run("-c", program, python=sys.executable).strip() == "[]"
