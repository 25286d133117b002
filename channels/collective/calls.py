"""The calls on a group, by its name. They work in place, and return nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..platform.reduce_op import ReduceOp
from .groups import get_group_handle
from .handle import check_array, check_arrays


def allreduce(tensor: Any, group_name: str = "default", op: Any = ReduceOp.SUM) -> None:
    """Every member's `tensor` becomes the reduction."""
    check_array(tensor)
    get_group_handle(group_name).allreduce(tensor, op)


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: Any = ReduceOp.SUM
) -> None:
    """The `tensor` of `dst_rank` becomes the reduction. The others' are not changed."""
    check_array(tensor)
    get_group_handle(group_name).reduce(tensor, dst_rank, op)


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Every member's `tensor` becomes that of `src_rank`."""
    check_array(tensor)
    get_group_handle(group_name).broadcast(tensor, src_rank)


def allgather(tensor_list: Sequence[Any], tensor: Any, group_name: str = "default") -> None:
    """`tensor_list[i]` is filled with the `tensor` of rank i."""
    check_array(tensor)
    check_arrays(tensor_list)
    get_group_handle(group_name).allgather(tensor_list, tensor)


def reducescatter(
    tensor: Any, tensor_list: Sequence[Any], group_name: str = "default", op: Any = ReduceOp.SUM
) -> None:
    """The `tensor` of rank i becomes the reduction of every member's `tensor_list[i]`."""
    check_array(tensor)
    check_arrays(tensor_list)
    get_group_handle(group_name).reducescatter(tensor, tensor_list, op)


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """It may wait for the peer's `recv`."""
    check_array(tensor)
    get_group_handle(group_name).send(tensor, dst_rank)


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    """Fill `tensor` with the next one that `src_rank` sends here."""
    check_array(tensor)
    get_group_handle(group_name).recv(tensor, src_rank)


def barrier(group_name: str = "default") -> None:
    """Returns once every member has called it."""
    get_group_handle(group_name).barrier()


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
