"""The calls on a group, by its name. They work in place, and return nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..platform.reduce_op import ReduceOp
from .groups import get_group_handle, known_membership
from .handle import GroupHandle


def _handle(group_name: str, call: str) -> GroupHandle:
    try:
        return get_group_handle(group_name)
    except BaseException as error:
        if (membership := known_membership(group_name)) is not None:
            membership.end_if_interrupted(call, error)
        raise


def allreduce(tensor: Any, group_name: str = "default", op: Any = ReduceOp.SUM) -> None:
    """Every member's `tensor` becomes the reduction."""
    _handle(group_name, "allreduce").allreduce(tensor, op)


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: Any = ReduceOp.SUM
) -> None:
    """The `tensor` of `dst_rank` becomes the reduction. The others' are not changed."""
    _handle(group_name, "reduce").reduce(tensor, dst_rank, op)


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Every member's `tensor` becomes that of `src_rank`."""
    _handle(group_name, "broadcast").broadcast(tensor, src_rank)


def allgather(tensor_list: Sequence[Any], tensor: Any, group_name: str = "default") -> None:
    """`tensor_list[i]` is filled with the `tensor` of rank i."""
    _handle(group_name, "allgather").allgather(tensor_list, tensor)


def reducescatter(
    tensor: Any, tensor_list: Sequence[Any], group_name: str = "default", op: Any = ReduceOp.SUM
) -> None:
    """The `tensor` of rank i becomes the reduction of every member's `tensor_list[i]`."""
    _handle(group_name, "reducescatter").reducescatter(tensor, tensor_list, op)


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """It may wait for the peer's `recv`."""
    _handle(group_name, "send").send(tensor, dst_rank)


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    """Fill `tensor` with the next one that `src_rank` sends here."""
    _handle(group_name, "recv").recv(tensor, src_rank)


def barrier(group_name: str = "default") -> None:
    """Returns once every member has called it."""
    _handle(group_name, "barrier").barrier()


def _left_out(name: str) -> Callable[..., NoReturn]:
    def call(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"tensorwire leaves out {name}_multigpu, as each member of a group has one device; "
            f"give each GPU an actor and call {name}, or use ray.util.collective for this group"
        )

    return call


allgather_multigpu = _left_out("allgather")
allreduce_multigpu = _left_out("allreduce")
broadcast_multigpu = _left_out("broadcast")
recv_multigpu = _left_out("recv")
reduce_multigpu = _left_out("reduce")
reducescatter_multigpu = _left_out("reducescatter")
send_multigpu = _left_out("send")
