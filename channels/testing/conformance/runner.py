"""Chooses the checks, runs them on every member, and reports."""

import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from ...arguments import Deadline, check_count, check_timeout
from ...communicators.base import missing_methods
from .checks import CHECKS
from .pools import ActorPool, MemberLost, ProcessPool
from .worker import serve

_LIBRARIES = ("torch", "numpy", "cupy")
#: For a process to start, join its group or answer, however short the checks' time-out.
_ANSWER_SECONDS = 120.0
#: After this many checks have hung, the others are not tried.
_MOST_HANGS = 3


class ConformanceError(AssertionError):
    """`failures` maps the name of each failed check to what went wrong."""

    failures: dict[str, str]


class _Failed(Exception):
    pass


class _Hung(_Failed):
    pass


def conformance_checks() -> dict[str, tuple[str, ...]]:
    """The name of every check, and the groups that it is in."""
    return {name: check.groups for name, check in CHECKS.items()}


def check_communicator(
    communicator: Any,
    device: str = "cpu",
    *,
    world_size: int | None = None,
    setup: Callable[[int], object] | None = None,
    actors: Sequence[Any] | None = None,
    libraries: Iterable[str] = ("torch",),
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    peer_death: bool = False,
    timeout: float | None = 60.0,
) -> list[str]:
    """Returns the checks that passed, or raises one AssertionError that lists those that failed.

        check_communicator(MyCommunicator, "npu", world_size=2, setup=select_npu)

    `communicator` is a class, or an instance that has not been initialized. It is built as a graph
    builds it, in `world_size` new processes (2 by default) or in the given Ray `actors`. New
    processes are spawned, so it and `setup` must be importable, and a script needs a main guard.
    `setup(rank)` runs first in each member, and may choose its device of the torch module `device`.

    `only` and `skip` take names from `conformance_checks()`, and these groups:

    - "graph": what graphs rely on. Those in "p2p" serve edges, and those in "collectives"
      serve collectives; a communicator may offer just one of the two.
    - "layouts": arrays that are not contiguous, which a graph never passes.
    - "rare_dtypes": bool, int16, wide unsigned, complex and float8.
    - "streams" and "destroy".

    `peer_death` adds a check that kills a member. Graphs notice a death by themselves, so it is
    optional, and it is never done to actors. `timeout` is the seconds that each check may take.
    Setup and construction get at least two minutes.
    """
    kind = communicator if isinstance(communicator, type) else type(communicator)
    if missing := missing_methods(kind):
        raise TypeError(f"{kind.__name__} is not a Communicator: it lacks {', '.join(missing)}")
    names = _select(only, skip, peer_death)
    if actors is not None and "peer_death" in names:
        raise ValueError("peer_death kills a member, so it cannot run in your actors")
    libraries = _as_names(libraries)
    if not libraries or not set(libraries) <= set(_LIBRARIES):
        raise ValueError(f"libraries must be some of {_LIBRARIES}, not {libraries}")
    handles = _handles_for(communicator, world_size, actors)
    seconds = check_timeout(timeout)
    if actors is None:
        _check_pickles(communicator)
        _check_pickles(setup)
    pool = ProcessPool(len(handles)) if actors is None else ActorPool(actors)
    run = _Run(pool, communicator, handles, libraries, seconds)
    try:
        run.check_all(names, setup, device)
    finally:
        run.close()
    if run.failures:
        raise _error(kind.__name__, names, run)
    return run.passed


def _as_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _select(only: Iterable[str] | None, skip: Iterable[str], peer_death: bool) -> list[str]:
    def expand(words: Iterable[str], is_skip: bool = False) -> set[str]:
        words = set(_as_names(words))
        known = {word for name, check in CHECKS.items() for word in (name, *check.groups)}
        if unknown := words - known:
            raise ValueError(f"no check or group is called {sorted(unknown)}; see {sorted(known)}")
        found = set()
        for name, check in CHECKS.items():
            groups, halves = set(check.groups), {"p2p", "collectives"}
            if is_skip and halves <= groups and not halves <= words:
                groups -= halves  # the half that is left needs it too
            if name in words or groups & words:
                found.add(name)
        return found

    chosen = set(CHECKS) - {"peer_death"} if only is None else expand(only)
    chosen = (chosen | ({"peer_death"} if peer_death else set())) - expand(skip, is_skip=True)
    if not chosen:
        raise ValueError("only and skip leave no check to run")
    return [name for name in CHECKS if name in chosen]


def _handles_for(communicator: Any, world_size: int | None, actors: Any) -> list[Any]:
    own = [] if isinstance(communicator, type) else list(communicator.get_actor_handles())
    size = None if world_size is None else check_count(world_size, "world_size")
    handles = list(actors) if actors is not None else own
    if actors is None and not own:
        if not isinstance(communicator, type):
            raise ValueError("give the instance its actor handles; without Ray, any names will do")
        handles = [f"member {index}" for index in range(size or 2)]
    if size not in (None, len(handles)):
        raise ValueError(f"world_size is {size}, with {len(handles)} actors")
    if len(handles) < 2 or any(handles.count(handle) > 1 for handle in handles):
        raise ValueError(f"the suite needs two or more different members, not {handles}")
    return handles


def _check_pickles(value: Any) -> None:
    try:
        pickle.dumps(value)
    except Exception as error:
        raise TypeError(
            f"{value!r} cannot be sent to the members ({error}); define it at a module's top level"
        ) from error


def _error(subject: str, names: list[str], run: "_Run") -> ConformanceError:
    lines = [f"{subject} failed {len(run.failures)} of {len(names)} conformance checks:"]
    lines += [f"  {name}: {complaint}" for name, complaint in run.failures.items()]
    if untried := [name for name in names if name not in (*run.passed, *run.failures)]:
        lines.append(f"Not run: {', '.join(untried)}")
    error = ConformanceError("\n".join(lines))
    error.failures = run.failures
    return error


class _Run:
    """The caller's side. A group serves check after check, until one fails or destroys it."""

    def __init__(
        self,
        pool: ProcessPool | ActorPool,
        subject: Any,
        handles: list[Any],
        libraries: list[str],
        timeout: float | None,
    ) -> None:
        self._pool, self._subject, self._handles = pool, subject, handles
        self._libraries, self._timeout = libraries, timeout
        self._token = uuid.uuid4().hex
        self._members = list(range(len(handles)))
        #: Whether the present group has communication streams. None if there is no group.
        self._overlaps: bool | None = None
        self.passed: list[str] = []
        self.failures: dict[str, str] = {}

    def check_all(self, names: list[str], setup: Any, device: str) -> None:
        stage, hangs = "setup", 0
        try:
            opened = [
                self._pool.submit(index, serve, self._token, "open", index, self._handles)
                for index in self._members
            ]
            for reply in opened:
                reply(_ANSWER_SECONDS)
            needs_torch = "torch" in self._libraries
            # The class follows, because to import it may need the device module that setup adds.
            self._task(self._members, self._setup_timeout, "set_up", setup)
            self._task(
                self._members, self._setup_timeout, "adopt", self._subject, device, needs_torch
            )
            for name in names:
                stage = "construction"
                self._build(CHECKS[name].overlaps)
                stage = name
                hangs += isinstance(self._try(name), _Hung)
                if hangs == _MOST_HANGS:
                    return
            stage = "clean-up"
            self._ask(self._members, "reset")
        except _Failed as failure:
            with suppress(MemberLost):
                self._fail(stage, failure)
        except MemberLost as lost:
            self.failures.setdefault(stage, str(lost))

    def close(self) -> None:
        try:
            replies = [self._pool.submit(i, serve, self._token, "close") for i in self._members]
            for reply in replies:
                with suppress(MemberLost):
                    reply(15)
        finally:
            self._pool.close()

    @property
    def _setup_timeout(self) -> float | None:
        return None if self._timeout is None else max(self._timeout, _ANSWER_SECONDS)

    def _build(self, overlaps: bool) -> None:
        if self._overlaps != overlaps:
            self._ask(self._members, "reset")
            (comm_id,) = self._task([0], self._setup_timeout, "make_id", self._subject)
            self._task(
                self._members, self._setup_timeout, "build", self._subject, comm_id, overlaps
            )
            self._overlaps = overlaps

    def _try(self, name: str) -> _Failed | None:
        is_final = CHECKS[name].is_final
        self._ask(self._members, "begin", "check", name, self._libraries[: 1 if is_final else None])
        if name == "peer_death":
            assert isinstance(self._pool, ProcessPool)
            time.sleep(0.2)
            self._pool.kill(self._members.pop())
        try:
            self._await_outcomes(self._members, self._timeout)
        except _Failed as failure:
            self._fail(name, failure)
            return failure
        self.passed.append(name)
        if is_final:
            self._overlaps = None
        return None

    def _fail(self, stage: str, failure: _Failed) -> None:
        """Ends the group at once, since a member may complain of a crash before we see it."""
        self.failures[stage], self._overlaps = str(failure), None
        try:
            self._ask(self._members, "reset")
        except MemberLost as lost:
            self.failures[stage] = f"{lost}; {failure}"
            raise

    def _ask(self, members: list[int], *request: Any) -> list[Any]:
        replies = [self._pool.submit(index, serve, self._token, *request) for index in members]
        return [reply(_ANSWER_SECONDS) for reply in replies]

    def _task(self, members: list[int], seconds: float | None, *task: Any) -> list[Any]:
        self._ask(members, "begin", *task)
        return self._await_outcomes(members, seconds)

    def _await_outcomes(self, members: list[int], seconds: float | None) -> list[Any]:
        """Stops at the first failure, since the others may then wait for that member for ever."""
        deadline, waiting, results = Deadline(seconds), list(members), {}
        while waiting:
            is_overdue, complaints = deadline.passed, []
            for index, outcome in zip(waiting, self._ask(waiting, "outcome", 0.1), strict=True):
                if outcome is not None:
                    is_ok, results[index] = outcome
                    complaints += [] if is_ok else [f"member {index}: {results[index]}"]
            waiting = [index for index in waiting if index not in results]
            if complaints:
                raise _Failed("; ".join(complaints))
            if waiting and is_overdue:
                raise _Hung(f"members {waiting} hung: they had not finished after {seconds:g} s")
        return [results[index] for index in members]
