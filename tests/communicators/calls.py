"""Calls that the tests of the CPU and Gloo communicators share."""

from concurrent.futures import wait

import numpy as np

from tensorwire.channels import ReduceOp

from .cpu_members import begin


def total(member, value=1.0, count=2, dtype="f8", op=ReduceOp.SUM):
    array = np.full(count, value, dtype)
    member.allreduce(array, array, op)
    assert (array == array[0]).all()
    return array[0]


def receive(member, peer):
    return member.recv((1,), "f8", peer)


def blocked(function, *arguments):
    future = begin(function, *arguments)
    assert not wait([future], 0.1).done
    return future
