"""Names an actor's operations for other profilers, as Ray's two settings for them ask."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, ClassVar

from ...settings import NVTX, TORCH_PROFILER, profiler_in_environment
from .transfers import Action, Slots

TORCH_FOLDER = "compiled_graph_torch_profiles"

_logger = logging.getLogger("tensorwire")


class Annotations:
    """torch has one profiler for a process, which sees one thread. So that thread's graphs share
    it, from the first one's first execution to the last one's end."""

    _lock = threading.Lock()
    _torch_profile: ClassVar[Any] = None
    _torch_thread: ClassVar[int | None] = None
    _torch_users: ClassVar[int] = 0

    def __init__(self, drivers_choice: str | None) -> None:
        """Ray reads the settings in the actor, where they may come from its runtime_env."""
        own_choice = profiler_in_environment()
        self.profiler = drivers_choice or own_choice
        if own_choice not in (None, self.profiler):
            raise ValueError(
                f"{drivers_choice} is set in the driver and {own_choice} in this actor, "
                "and they exclude each other"
            )
        self._has_begun = self._uses_torch = False
        self._range: Callable[[str], AbstractContextManager[Any]]
        if self.profiler == NVTX:
            try:
                self._range = import_module("nvtx").annotate
            except ImportError:
                raise ImportError(f"{NVTX} is set, and needs `pip install nvtx`") from None
        elif self.profiler == TORCH_PROFILER:
            self._range = import_module("torch.profiler").record_function

    def around(self, actions: Sequence[Action], names: Sequence[str]) -> tuple[Action, ...]:
        return tuple(actions if self.profiler is None else map(self._named, actions, names))

    def _named(self, action: Action, name: str) -> Action:
        def named(slots: Slots) -> None:
            if not self._has_begun:
                self._begin()
            with self._range(name):
                action(slots)

        return named

    def _begin(self) -> None:
        self._has_begun = True
        if self.profiler != TORCH_PROFILER:
            return
        with Annotations._lock:
            if Annotations._torch_profile is None:
                profiler = import_module("torch.profiler")
                handler = profiler.tensorboard_trace_handler(TORCH_FOLDER)
                # Not with_stack, which can put freed code's names in the file, and spoil its JSON.
                profile = profiler.profile(on_trace_ready=handler)
                profile.start()
                Annotations._torch_profile = profile
                Annotations._torch_thread = threading.get_ident()
            self._uses_torch = Annotations._torch_thread == threading.get_ident()
            Annotations._torch_users += self._uses_torch
        if not self._uses_torch:
            _logger.warning("torch's profiler is busy with another driver's graph in this actor.")

    def close(self) -> None:
        """On the thread that ran the actions."""
        with Annotations._lock:
            Annotations._torch_users -= self._uses_torch
            if self._uses_torch and not Annotations._torch_users:
                profile, Annotations._torch_profile = Annotations._torch_profile, None
                profile.stop()
            self._uses_torch = False
