"""Functions that run in a group's actors, and ways to call them. Each takes the actor's index."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tensorwire.channels import collective as col
from tensorwire.channels.collective import groups
from tensorwire.channels.platform import current_host
from tests.support.leaks import eventually

ray = pytest.importorskip("ray")

SECONDS = 120


def start(actors, function, *args, **options):
    call = lambda _self, index: function(index, *args, **options)  # noqa: E731
    return [actor.__ray_call__.remote(call, index) for index, actor in enumerate(actors)]


def on(actors, function, *args, **options):
    return ray.get(start(actors, function, *args, **options), timeout=SECONDS)


def all_fail(refs, kind, match):
    for ref in refs:
        with pytest.raises(kind) as caught:
            ray.get(ref, timeout=SECONDS)
        assert isinstance(caught.value.cause, kind)
        assert match in str(caught.value.cause)


def join(rank, size, name, backend="shm", **options):
    col.init_collective_group(size, rank, backend, name, **options)


def join_as(_index, rank, size, name, backend="shm", **options):
    join(rank, size, name, backend, **options)


def join_and_add(rank, size, name, backend="shm", **options):
    join(rank, size, name, backend, **options)
    return add(rank, name)


def await_connection(_index, name):
    """Until this member leads, or has been accepted by the leader."""
    eventually(lambda: groups._memberships[name]._rendezvous._connection)


def add(_index, name):
    """Gives the sum of rank + 1 over the members."""
    value = np.array([col.get_rank(name) + 1.0])
    col.allreduce(value, name)
    return value.item()


def pass_on(_index, name):
    """Rank 0 sends a 5 to rank 1."""
    rank = col.get_rank(name)
    value = np.array([rank + 5])
    (col.recv if rank else col.send)(value, 1 - rank, name)
    return value.item()


def leave(_index, name):
    col.destroy_collective_group(name)


def status(_index, name):
    return col.is_group_initialized(name), col.get_rank(name), col.get_collective_group_size(name)


def transport(_index, name):
    return type(col.get_group_handle(name).communicator).__name__


def add_from_own_host(rank, name, backend):
    elsewhere = replace(current_host().placement(), machine=f"host {rank}")
    with mock.patch.object(type(current_host()), "placement", lambda _self: elsewhere):
        return join_and_add(rank, 2, name, backend), transport(rank, name)


def make(form, values):
    """`values`, a matrix, in one library and layout."""
    values = np.array(values, np.float32)
    if form.startswith("numpy"):
        if form == "numpy reversed":
            return values[::-1, ::-1].copy()[::-1, ::-1]
        return values.astype(">f4") if form == "numpy swapped" else values
    import torch

    tensor = torch.tensor(values.tolist(), device="cuda" if "device" in form else "cpu")
    if "transposed" in form:
        return tensor.t().contiguous().t()
    return torch.nn.Parameter(tensor) if "parameter" in form else tensor


def exercise(_index, name, form):
    """Every call, checked against NumPy. Returns the rank."""
    rank, size = col.get_rank(name), col.get_collective_group_size(name)
    given = [np.arange(6.0).reshape(2, 3) + 10 * each for each in range(size)]
    last, zeros = size - 1, np.zeros((2, 3))

    def expect(array, values):
        assert array.tolist() == values.tolist()

    col.allreduce(mine := make(form, given[rank]), name)
    expect(mine, sum(given))
    col.reduce(mine := make(form, given[rank]), last, name, col.ReduceOp.MIN)
    expect(mine, given[0] if rank == last else given[rank])
    col.broadcast(mine := make(form, given[rank]), src_rank=last, group_name=name)
    expect(mine, given[last])
    col.allgather(parts := [make(form, zeros) for _ in given], make(form, given[rank]), name)
    for part, values in zip(parts, given, strict=True):
        expect(part, values)
    parts = [make(form, given[rank] * (each + 1)) for each in range(size)]
    col.reducescatter(mine := make(form, zeros), parts, name)
    expect(mine, sum(given) * (rank + 1))
    expect(parts[last], given[rank] * size)
    if rank == 0 != last:
        col.send(make(form, given[0]), last, name)
    elif rank == last != 0:
        col.recv(mine := make(form, zeros), 0, name)
        expect(mine, given[0])
    col.barrier(name)
    return rank


def exercise_odd_shapes(_index, name):
    rank, size = col.get_rank(name), col.get_collective_group_size(name)
    col.allgather(parts := [np.zeros(()) for _ in range(size)], np.array(float(rank)), name)
    assert [part.item() for part in parts] == list(range(size))
    col.reducescatter(mine := np.zeros(()), parts, name)
    assert mine.item() == rank * size
    col.allreduce(np.zeros((0, 2)), name)
    col.allgather([np.zeros(0)] * size, np.zeros(0), name)
    frozen = np.full(2, rank + 7.0)
    frozen.flags.writeable = rank != 0
    col.broadcast(frozen, 0, name)
    return frozen.tolist()
