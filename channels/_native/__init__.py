"""The C core: rings and blocks in shared memory (shm), what runs an execution (exec), and the
Python types around them (py)."""

import os

from . import _core

os.register_at_fork(
    before=_core.before_fork,
    after_in_parent=_core.after_fork_in_parent,
    after_in_child=_core.after_fork_in_child,
)
