"""Inputs for the conformance checks, and the results that they should give.

Every member can work out every other's input, so NumPy gives the expected result locally.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from ...platform.reduce_op import ReduceOp
from .member import Member

COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce", "alltoall")
REDUCTIONS = ("allreduce", "reducescatter", "reduce")


def sample(seed: int, shape: Sequence[int], dtype: str = "float32", op: Any = None) -> Any:
    """Small whole numbers, which every dtype holds, as it does their sums and products."""
    random = numpy.random.default_rng(seed)
    if dtype == "bool":
        return random.integers(0, 2, tuple(shape))
    if op is ReduceOp.PRODUCT and seed >= 3:
        return numpy.ones(tuple(shape), int)
    values = random.integers(0 if dtype.startswith("uint") else -4, 5, tuple(shape), "int8")
    return values + 1j * random.integers(-2, 3, tuple(shape)) if "complex" in dtype else values


def _reduced(inputs: Any, dtype: str, op: ReduceOp) -> Any:
    functions: dict[str, Any] = {"PRODUCT": numpy.prod, "MAX": numpy.max, "MIN": numpy.min}
    result = functions.get(op.name, numpy.sum)(inputs, axis=0)
    if op is ReduceOp.AVG:
        return numpy.trunc(result / len(inputs)) if "int" in dtype else result / len(inputs)
    return (result != 0).astype(int) if dtype == "bool" else result


def ops_for(dtype: str) -> list[ReduceOp]:
    meaningless = ["AVG"] if dtype == "bool" else ["MAX", "MIN"] if "complex" in dtype else []
    return [op for op in ReduceOp if op.name not in meaningless]


def directed_pairs(member: Member) -> Iterator[tuple[bool, int, int]]:
    """For each directed pair with this member in it: whether it sends, its peer, and a seed."""
    for seed, (sender, receiver) in enumerate(itertools.permutations(range(member.size), 2)):
        if member.rank in (sender, receiver):
            yield member.rank == sender, sender + receiver - member.rank, seed


def transfer(
    member: Member, shape: Sequence[int], dtype: str = "float32", method: str = "recv"
) -> None:
    for is_sender, peer, seed in directed_pairs(member):
        values = sample(seed, shape, dtype)
        if is_sender:
            member.call("send", member.array(values, dtype), peer)
        else:
            what = f"the {member.library} {dtype} of shape {tuple(shape)} from rank {peer}"
            member.expect(member.recv(shape, dtype, peer, method), values, what, dtype)


def plain(member: Member, values: Any, dtype: str) -> Any:
    return member.array(values, dtype)


def transposed(member: Member, values: Any, dtype: str) -> Any:
    return member.array(values.T, dtype).T


def strided(member: Member, values: Any, dtype: str) -> Any:
    return member.array(numpy.repeat(values, 2, axis=1), dtype)[:, 1::2]


def offset(member: Member, values: Any, dtype: str) -> Any:
    return member.array(numpy.concatenate([values[:1] + 1, values]), dtype)[1:]


class Collective:
    """One call of a collective: its input, and what it should leave."""

    def __init__(
        self,
        member: Member,
        name: str,
        shape: Sequence[int] | None = None,
        dtype: str = "float32",
        op: ReduceOp = ReduceOp.SUM,
        root: int = 0,
    ) -> None:
        self.member, self.name, self.dtype = member, name, dtype
        size, rank = member.size, member.rank
        shape = (3 * size, 5) if shape is None else tuple(shape)
        inputs = numpy.stack([sample(seed, shape, dtype, op) for seed in range(size)])
        self.input = inputs[rank]
        self.extras: list[Any] = [op] * (name in REDUCTIONS)
        self.extras += [root] * (name in ("broadcast", "reduce"))
        self.has_result = name != "reduce" or rank == root
        self.what = (
            f"{name}({', '.join(map(str, self.extras))}) of {member.library} {dtype} {shape}"
        )
        if name == "allgather":
            self.expected = numpy.concatenate(inputs) if shape else inputs
        elif name == "broadcast":
            self.expected = inputs[root]
        elif name == "alltoall":
            self.expected = numpy.concatenate([numpy.split(x, size)[rank] for x in inputs])
        else:
            total = _reduced(inputs, dtype, op)
            self.expected = numpy.split(total, size)[rank] if name == "reducescatter" else total

    def run(self, lay_input: Any = plain, lay_output: Any = plain) -> Any:
        """Returns the input array."""
        member = self.member
        send_buf = lay_input(member, self.input, self.dtype)
        is_bool = self.dtype == "bool"
        filler = 1 - self.expected if is_bool else numpy.full(numpy.shape(self.expected), 96, "i1")
        recv_buf = send_buf if lay_output is None else lay_output(member, filler, self.dtype)
        member.call(self.name, send_buf, recv_buf, *self.extras)
        if self.has_result:
            member.expect(recv_buf, self.expected, self.what, self.dtype)
        return send_buf


def written_late(member: Member, values: Any, dtype: str) -> Any:
    """An array whose values are written only after the current stream has been busy a while."""
    source, array = member.array(values, dtype), member.blank(values.shape, dtype)
    ballast = member.blank((512, 512))
    for _ in range(8):
        ballast = ballast @ ballast * 0
    array[...] = source
    return array
