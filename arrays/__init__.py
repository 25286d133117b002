"""Arrays that are spread over Ray actors: NumPy chunks on CPUs, and CuPy chunks on GPUs.

x = distributed_array(data, {left: slice(0, 600), right: slice(400, None)})
y = (np.sin(x) * x + 2).sum(axis=0).get()
"""

from .api.array import DistributedArray, DistributedScalar, apply
from .api.compiled import CompiledFunction, compile
from .api.creation import distributed_array, from_chunks, from_function, full, ones, zeros
from .api.functions import matmul
from .api.index_maps import make_2d_index_map, replicate, split, with_halo
from .modes import MAX, MIN, PROD, REPLICA, SUM, Mode
from .run.devices import stop_workers
from .run.traffic import Traffic, count_traffic

__all__ = [
    "MAX",
    "MIN",
    "PROD",
    "REPLICA",
    "SUM",
    "CompiledFunction",
    "DistributedArray",
    "DistributedScalar",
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
