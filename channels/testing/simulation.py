"""Puts the stand-ins in place: in this process, or in the Ray actors that it starts."""

import operator
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..accelerator import context
from ..communicators.nccl import cupy_binding, warm_up
from ..communicators.nccl.communicator import NcclCommunicator
from . import counts, findings, gpus, memory, mock_nccl, mock_runtime, streams


class Simulation:
    """What a test can ask of, and do to, the simulated GPUs of its process."""

    #: In place of `cupy.cuda.nccl`, with `calls` and `faults`.
    nccl = mock_nccl
    #: In place of `cupy.cuda.runtime`, with `calls`, `faults`, `allocations()` and `mappings()`.
    runtime = mock_runtime
    violations = staticmethod(findings.violations)

    @property
    def gpu_ids(self) -> tuple[int, ...]:
        return tuple(gpus.ids)

    @property
    def device_synchronizations(self) -> int:
        """How often `synchronize()` was called on a whole device."""
        return streams.State.device_synchronizations

    @property
    def counts(self) -> counts.Counts:
        """The launches, events, copies and synchronisations so far."""
        with streams.lock:
            return replace(counts.total)

    @property
    def slow_queries(self) -> int | None:
        """How often a stream's events say "not yet" to `query` after its work has ended. At first
        it is None, which means one to four times, at random.

        Work that a query has seen end cannot race. So code which merely glances at an event must
        not see that, or it would hide a missing wait. Code that polls until the end is only slower.
        """
        return streams.State.slow_queries

    @slow_queries.setter
    def slow_queries(self, count: int | None) -> None:
        streams.State.slow_queries = None if count is None else operator.index(count)

    @property
    def lag_seconds(self) -> float:
        """Each NCCL launch starts late, by a random time of up to this."""
        return streams.State.lag_seconds

    @lag_seconds.setter
    def lag_seconds(self, seconds: float) -> None:
        streams.State.lag_seconds = float(seconds)

    @property
    def seed(self) -> int:
        """Decides both kinds of lag. At first it is TENSORWIRE_SIM_SEED, or 0."""
        return streams.State.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        streams.State.seed = operator.index(seed)

    @property
    def streams(self) -> list[streams.MockStream]:
        """All that have been created, oldest first."""
        return streams.all_streams()

    def register_memory(self, pointer: int, size: int, owner: Any = None) -> None:
        """Let the mocks take this host memory for device memory. `owner` is kept alive."""
        memory.add(memory.Allocation(pointer, size, None, owner))

    def unregister_memory(self, pointer: int) -> None:
        for allocation in memory.live_allocations():
            if allocation.address == pointer and allocation.index is None:
                memory.remove(allocation)
                return
        raise ValueError(f"no memory is registered at {pointer:#x}")


_lock = threading.Lock()
_started: list[Simulation] = []


def current_simulation() -> Simulation:
    if not _started:
        raise RuntimeError("this process simulates no GPU; call simulate_gpu() first")
    return _started[0]


def simulate_gpu(*gpu_ids: int) -> Simulation:
    """Give this process simulated GPUs, for good: call it in an actor or a subprocess.

    They are `sim:0`, `sim:1` and so on, and "cuda" means them too. Processes that name the same
    id share that GPU. The default is GPU 0. Repeating the call with the same ids does nothing.
    """
    ids = list(gpu_ids or (0,))
    if any(type(each) is not int for each in ids):
        raise TypeError(f"GPU ids must be integers, not {gpu_ids!r}")
    if min(ids) < 0 or len(set(ids)) < len(ids):
        raise ValueError(f"GPU ids must be distinct and not negative, unlike {gpu_ids!r}")
    with _lock:
        if not _started:
            _start(ids)
        if ids != gpus.ids:
            raise RuntimeError(f"this process already simulates GPUs {gpus.ids}, and not {ids}")
    return _started[0]


def _start(ids: list[int]) -> None:
    from . import as_cuda, device

    device.register()
    gpus.ids[:] = ids
    as_cuda.redirect()
    cupy_binding.substitute(mock_nccl, mock_runtime)
    warm_up.LARGEST_BYTES = 1 << 20  # the mock is slow, and has chosen each algorithm by then
    context.substitute_default(context.AcceleratorContext(gpus.DEVICE_TYPE, NcclCommunicator))
    _started.append(Simulation())


class SimulatedGpus:
    """What `simulated_gpus()` gives."""

    def __init__(self, path: str) -> None:
        self._path, self._cleared = path, 0

    def violations(self, clear: bool = False) -> list[str]:
        """Those of all its actors, dead ones too. `clear` keeps them from failing the block."""
        with open(self._path) as file:
            found = file.read().splitlines()[self._cleared :]
        self._cleared += len(found) if clear else 0
        return found


def _prepare_actor(path: str, name: str, gpu_ids: list[int]) -> None:
    simulate_gpu(*gpu_ids)
    findings.copy_to(path, f"{name} on GPU {', '.join(map(str, gpu_ids))}")


@contextmanager
def simulated_gpus() -> Iterator[SimulatedGpus]:
    """Within the block, actors that ask for `num_gpus` get simulated GPUs, as many as needed.

    Ray needs no GPUs, and must be on this machine. Leaving the block raises Violation if an
    actor has recorded any. This process's own torch is left alone.
    """
    if find_spec("torch") is None:
        raise ImportError("simulated GPUs need torch; pip install torch")
    from ..platform.ray_gpus import pretend_gpus

    with tempfile.NamedTemporaryFile(prefix="tensorwire-violations-") as file:
        actors = SimulatedGpus(file.name)
        try:
            with pretend_gpus(partial(_prepare_actor, file.name)):
                yield actors
        except Exception as error:
            _raise_violations(actors, error)
            raise
        _raise_violations(actors, None)


def _raise_violations(actors: SimulatedGpus, cause: Exception | None) -> None:
    if found := actors.violations():
        raise findings.Violation("\n  ".join(["on the simulated GPUs:", *found])) from cause
