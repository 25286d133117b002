"""The checks of one machine, in order, and what each needs."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from . import encryption, gpus, limits, software, variables
from .findings import HERE, Finding, skipped
from .isolation import isolated

if TYPE_CHECKING:
    from .probe import Probe


class Check(NamedTuple):
    name: str
    examine: Callable[[], Finding]
    #: For when it raises, crashes or hangs.
    advice: str
    needs: tuple[str, ...] = ()


#: What a process needs to import `tensorwire.dag` and compile a graph.
ESSENTIALS = ("tensorwire", "Ray", "NumPy", "C core", "memfd")
#: What matters in a process that only drives graphs.
DRIVER_CHECKS = (*ESSENTIALS, "Python", "descriptors", "variables", "encryption")

_SANDBOX = "Let this process read /proc and /sys, and make Linux's usual system calls."
_MEMFD = "Allow memfd_create and mmap in this container or sandbox, and see ulimit -f."
_DRIVER = "Repair the NVIDIA driver, until `nvidia-smi` works here."
_SELF_TEST = "Fix the findings above. On a busy machine, raise --timeout."


def examine_machine(timeout: float, wanted_version: str | None = None) -> Iterator[Finding]:
    return isolated("checklist.examine", timeout, wanted_version=wanted_version)


def examine(
    probe: "Probe", wanted_version: str | None = None, only: Collection[str] | None = None
) -> None:
    def found(name: str) -> Finding:
        return probe.found[HERE, name]

    for name, check, advice, needs in _checks(wanted_version, found):
        if only is None or name in only:
            obstacle = next((need for need in needs if not found(need).is_usable), None)
            probe.run(HERE, name, partial(skipped, obstacle) if obstacle else check, advice)


def _checks(wanted_version: str | None, found: Callable[[str], Finding]) -> list[Check]:
    def given_gpus(check: Callable[[int], Finding]) -> Callable[[], Finding]:
        return lambda: check(found("GPUs").data.get("count", 0))

    reinstall = software.reinstall
    return [
        Check("tensorwire", partial(software.tensorwire, wanted_version), software.INSTALL),
        Check("Python", software.python, "Reinstall Python."),
        Check("kernel", limits.kernel, _SANDBOX),
        Check("C core", software.core, software.REBUILD, ("tensorwire",)),
        Check("memfd", limits.memfd, _MEMFD),
        Check("memory", limits.memory, _SANDBOX, ("tensorwire",)),
        Check("file size", limits.file_size, _SANDBOX),
        Check("address space", limits.address_space, _SANDBOX),
        Check("mappings", limits.mappings, _SANDBOX),
        Check("descriptors", limits.descriptors, _SANDBOX),
        Check("Graphviz", software.graphviz, "Reinstall Graphviz, until `dot -V` works."),
        # Large imports come last, as they may use up a limit that is too low.
        Check("NumPy", software.numpy, reinstall("numpy")),
        Check("Ray", software.ray, reinstall("ray")),
        Check("GPUs", gpus.devices, _DRIVER),
        Check("torch", given_gpus(gpus.torch), reinstall("torch")),
        Check("CuPy", given_gpus(gpus.cupy), gpus.INSTALL_CUPY),
        Check("NCCL", given_gpus(gpus.nccl), gpus.INSTALL_NCCL, ("CuPy",)),
        Check("/dev/shm", given_gpus(gpus.shm), gpus.ENLARGE_SHM),
        Check("variables", variables.examine, software.INSTALL, ("tensorwire", "Ray", "C core")),
        Check("encryption", encryption.examine, encryption.ADVICE, ("tensorwire", "C core")),
        Check("self-test", _self_test, _SELF_TEST, ESSENTIALS),
    ]


def _self_test() -> Finding:
    variables.set_aside()
    # A spawned Python imports from the current folder first, so leave it. This check is the last.
    sys.path[:] = [os.path.abspath(p) if os.path.exists(p or ".") else p for p in sys.path]
    os.chdir("/")
    from .self_test import examine

    return examine()
