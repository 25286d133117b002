"""Sparse tensors. Members gather each other's indices and values, padded to the longest, and each
adds them up itself. So the work follows the elements that are there, and not the shape."""

import sys
from collections.abc import Sequence
from typing import Any

from .....channels.communicators import ndarrays
from .....channels.communicators.ndarrays import TORCH
from .headers import Shape

_FORMS = ("sparse_coo", "sparse_csr", "sparse_csc")


def form_of(tensor: Any) -> str | None:
    """The name of its layout, if it is sparse."""
    name = str(tensor.layout).removeprefix("torch.")
    if name.startswith("sparse") and name not in _FORMS:
        raise TypeError(f"a collective takes no {name} tensor; call its to_sparse_coo() first")
    return name if name in _FORMS else None


def coalesced(tensor: Any) -> Any:
    tensor = tensor.detach()
    return (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()


def padded(tensor: Any, is_indices: bool, shape: Shape, dtype: str, device: str) -> Any:
    """The indices or the values of a coalesced tensor, or of None, with a row for each element."""
    rows = ndarrays.empty(TORCH, shape, dtype, device).zero_()
    if tensor is not None:
        own = tensor.indices().T if is_indices else tensor.values()
        rows[: len(own)] = own
    return rows


def add_up(indices: Any, values: Any, spans: Sequence[slice], shape: Shape, divisor: int) -> Any:
    """Of those rows. It is coalesced, and rounds as a dense reduction on the CPU does."""
    torch, dtype = sys.modules[TORCH], values.dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    wide = torch.int64 if is_integer else torch.float32 if dtype.itemsize < 4 else dtype
    indices, values = (torch.cat([rows[span] for span in spans]) for rows in (indices, values))
    total = _coo(indices.T, values.to(wide), shape, False).coalesce()
    values = total.values()
    if divisor > 1:
        values = torch.div(values, divisor, rounding_mode="trunc" if is_integer else None)
    return _coo(total.indices(), values.to(dtype), shape, True)


def in_form(tensor: Any, form: str) -> Any:
    if form == "sparse_coo":
        return tensor
    return tensor.to_sparse(layout=getattr(sys.modules[TORCH], form))


def _coo(indices: Any, values: Any, shape: Shape, is_coalesced: bool) -> Any:
    return sys.modules[TORCH].sparse_coo_tensor(
        indices.contiguous(),
        values,
        shape,
        device=values.device,
        check_invariants=False,
        is_coalesced=is_coalesced,
    )
