"""What the fork server imports. Nothing here may start a thread, Ray or CUDA."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

import numpy as np

_MODULES = (
    "pytest",
    "hypothesis",
    "torch",
    "torch.distributed.tensor",
    "ray",
    "tensorwire.channels",
    "tensorwire.channels.testing",
    "tensorwire.dag",
    "tensorwire.arrays",
)

sys.dont_write_bytecode = False  # as in conftest.py; multiprocessing passes -B on
for _name in _MODULES:
    with suppress(ImportError):  # a machine with a GPU need not have Ray
        import_module(_name)

os.register_at_fork(after_in_child=np.random.seed)
gc.freeze()  # or a child's first collection would copy every page
