"""Arrays that are spread over Ray actors: NumPy chunks on CPUs, and CuPy chunks on GPUs.

x = distributed_array(data, {left: slice(0, 600), right: slice(400, None)})
y = (np.sin(x) * x + 2).sum(axis=0).get()
"""

from .array import DistributedArray, apply
from .compiled import CompiledFunction, compile
from .creation import distributed_array, from_chunks, from_function, full, ones, zeros
from .devices import stop_workers
from .functions import matmul
from .index_maps import make_2d_index_map, replicate, split, with_halo
from .modes import MAX, MIN, PROD, REPLICA, SUM, Mode
from .traffic import Traffic, count_traffic

__all__ = [
    "MAX",
    "MIN",
    "PROD",
    "REPLICA",
    "SUM",
    "CompiledFunction",
    "DistributedArray",
    "Mode",
    "Traffic",
    "apply",
    "compile",
    "count_traffic",
    "distributed_array",
    "from_chunks",
    "from_function",
    "full",
    "make_2d_index_map",
    "matmul",
    "ones",
    "replicate",
    "split",
    "stop_workers",
    "with_halo",
    "zeros",
]
