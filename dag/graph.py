"""The compiled graph that users hold."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import IO, Any

from ..channels import ChannelClosedError, ChannelTimeoutError
from ..channels._native._core import lends_actor, wait
from ..channels.arguments import Deadline, check_count, check_timeout
from .compiler import Plan, trace
from .errors import ResultTimeoutError
from .nodes import DAGNode, Replicas
from .nodes.base import as_node
from .nodes.steps import calls_of
from .observe import pictures
from .observe.block_sketch import sketch_blocks
from .observe.explain import explain
from .observe.figures import GraphStats
from .observe.sketch import Sketch, sketch_plan
from .observe.status import GraphStatus
from .options import GraphWithOptions
from .runtime.assignment import this_driver
from .runtime.cluster import Cluster
from .runtime.driver import threads
from .runtime.driver.deadlines import Terms
from .runtime.driver.launch import Launcher
from .runtime.driver.mapping import count_batched_calls, map_in_order
from .runtime.driver.metrics import MetricsReporter
from .runtime.driver.pause import Pausable, Pause
from .runtime.driver.profiling import DEFAULT_MAX_EVENTS, Profile
from .runtime.driver.recovery import Recoveries, Recovery
from .runtime.driver.session import Session
from .runtime.driver.stopping import QUICK_SECONDS, finish
from .runtime.driver.supervisor import FORKED
from .runtime.worker.scheduler import Scheduler
from .settings import Settings, name_options

_MIN_MAP_WINDOW = 8
_LENDING_SECONDS = 1e-3
_TORN_DOWN = "the compiled graph was torn down"
#: The collector can run a user's finalizer on these, and the graph cannot work without them.
_SERVING_THREADS = ("tensorwire-control", "tensorwire-relay")


class CompiledDAG:
    """A graph that is running on its actors. Any number of threads and tasks may share it.

    Make one with `node.experimental_compile(**options)`:

    name                     for messages and metrics (the label of the last step)
    metrics                  False keeps this graph out of Ray's Prometheus endpoint
    also                     steps to run for their side effect; `[]` leaves such steps out
    ordered                  False lets executions overlap and overtake each other
    submit_timeout           seconds that `execute` may wait for room
    get_timeout              seconds that a `get` without a time-out may wait
    teardown_timeout         seconds that `teardown` waits for work that makes no progress (30)
    max_inflight_executions  `execute` raises when this many are unfinished or unread
    max_buffered_results     `get` raises rather than pass over this many unread results
    stream_buffer_items      a stream pauses when an edge holds this many of its items (64)
    stream_buffer_bytes      or this many bytes of them (16 MB)
    buffer_size_bytes        idle shared memory that each edge keeps ready; never a limit
    default_communicator     for edges and collectives that name none: "create", or an instance
    overlap_gpu_communication  run accelerator transfers on streams of their own
    port_range               the first and last port that a host may listen on
    peer_timeout             seconds within which a lost host fails every waiter (10)
    enable_asyncio           accepted, and not needed

    Where no default is given, there is no time-out and no limit.
    """

    _is_compiled = False

    def __init__(self, output: DAGNode, /, *args: Any, **options: Any) -> None:
        self._start(output, name_options(args, options), None)

    @classmethod
    def _on_cluster(cls, cluster: Cluster, output: DAGNode, **options: Any) -> "CompiledDAG":
        """On actors that are not Ray's."""
        graph = cls.__new__(cls)
        graph._start(output, name_options((), options), cluster)
        return graph

    @classmethod
    async def _compile_async(cls, output: DAGNode, /, *args: Any, **options: Any) -> "CompiledDAG":
        from .compat.calls import prepare_to_compile_in_thread

        graph, options = cls.__new__(cls), name_options(args, options)
        cluster = graph._ray_cluster(is_awaited=True)
        prepare_to_compile_in_thread()
        started = threads.start("compile", partial(graph._start, output, options, cluster))
        try:
            await asyncio.wrap_future(started)
        except (asyncio.CancelledError, GeneratorExit):
            threads.start("teardown", partial(graph._abandon, started, cluster))
            raise
        return graph

    def _ray_cluster(self, is_awaited: bool) -> Cluster:
        from .compat.cluster import RayCluster
        from .compat.holders import HolderWatch

        return RayCluster(HolderWatch(self, is_awaited))

    def _held_actors(self) -> list[Any]:
        return [] if self._was_torn_down else self._launcher.actors()

    def _abandon(self, started: "Future[None]", cluster: Cluster) -> None:
        cluster.release(())  # so that it gives up on an actor that does not answer
        if started.exception() is None:
            self.teardown()

    def _start(self, output: DAGNode, options: dict[str, Any], cluster: Cluster | None) -> None:
        node, also = as_node(output), options.get("also")
        if node is None:
            raise TypeError(f"a graph is compiled from its output node, not from {output!r}")
        if also is not None:
            also = calls_of(also, "also=")
        communicator = options.get("default_communicator", "create")
        flow, bindings = trace(node, also, communicator, options.get("ordered"))
        if cluster is None:
            cluster = self._ray_cluster(is_awaited=False)
        self._settings = Settings.resolve(
            options, cluster.inherited_settings(), flow.default_name()
        )
        self._flow = flow
        self._metric_sink = cluster.metric_sink if self._settings.metrics else None
        self._pausable = Pausable()
        self._pid = os.getpid()
        self._recovering = threading.RLock()
        self._recoveries = Recoveries()
        self._was_torn_down = False
        self._launcher = Launcher(flow, bindings, self._settings, cluster)
        try:
            self._session = self._launcher.launch()
            self._attach(self._session)
            self._includes_driver = self._launcher.includes_driver
            self._processes = self._launcher.processes()
            self._is_compiled = True
        except BaseException:
            self._launcher.close("the graph failed to start")
            self._launcher.release(kill_actors=False)
            raise

    def _attach(self, session: Session) -> None:
        session.supervisor.close_with(self)
        if (sink := self._metric_sink) is not None:
            session.supervisor.metrics = MetricsReporter(
                session.observer, session.result_table, sink
            )
        session.has_lockstep = self._flow.has_lockstep
        self._pausable.attach(session)

    @property
    def name(self) -> str:
        """As given to `compile`, or else the label of the last step. It need not be unique."""
        return self._settings.name

    @property
    def plan(self) -> Plan:
        """The channels, and each actor's schedule. Print it."""
        return self._session.plan

    def explain(self, file: IO[str] | None = None) -> None:
        """Print the plan: its order, each edge's transport and why, and each actor's schedule."""
        observer = self._session.observer
        print(explain(self.plan, observer.places, observer.stream_buffer_items), file=file)

    def visualize(
        self,
        filename: str | os.PathLike[str] = "compiled_graph",
        format: str = "png",
        view: bool = False,
        channel_details: bool = False,
    ) -> str:
        """Draw the graph to `filename.format` with Graphviz, and return its DOT source.

        A `filename` that ends in .svg, .pdf or .dot needs no `format`. With format="ascii" it
        writes no file, needs nothing installed, and returns a text drawing. `view` opens the
        file, or prints the text. `channel_details` adds each edge's depth, and the reason for
        its transport.
        """
        return pictures.visualize(self._sketch(channel_details), filename, format, view)

    def _sketch(self, has_details: bool = False) -> Sketch:
        observer = self._session.observer
        parts = self._flow, observer.plan, observer.places, has_details
        if self._flow.is_ordered:
            return sketch_plan(*parts)
        return sketch_blocks(*parts, observer.stream_buffer_items)

    def _repr_mimebundle_(
        self, include: Collection[str] | None = None, exclude: Collection[str] | None = None
    ) -> dict[str, str]:
        return pictures.mime_bundle(repr(self), self._sketch, include, exclude)

    def status(self) -> GraphStatus:
        """What every actor and edge is doing now, even one that is stuck or paused. Print it."""
        return self._session.observer.status()

    def stats(self, reset: bool = False) -> GraphStats:
        """Counts, bytes, busy shares, queue depths, latencies and the bottleneck. Print it.

        They are since the graph began, or since the last call with `reset`."""
        return self._session.observer.stats(reset)

    def profile(
        self, path: str | os.PathLike[str] = "trace.json", *, max_events: int = DEFAULT_MAX_EVENTS
    ) -> Profile:
        """For `with`: record what happens in the block, and write a trace for Perfetto.

        Each process records at most `max_events` operations."""
        return Profile(lambda: self._session, path, max_events)

    def get_id(self) -> str:
        return self._launcher.graph_id

    @property
    def is_teardown(self) -> bool:
        """Whether the graph has stopped, by `teardown` or because an actor died."""
        return self._session.supervisor.close_reason is not None

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit an execution, waiting for room if the graph is full, and return its ref.

        With a MultiOutputNode it returns a list of refs. The arguments are copied before it
        returns. If it is interrupted, the execution runs wholly or not at all.
        """
        if self._pausable.pauses or self._includes_driver or self._recoveries:
            return self._submit(args, kwargs, None)
        return self._session.submit(args, kwargs)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `execute`, without blocking the event loop. Await the ref for the result."""
        if self._pausable.pauses or self._includes_driver or self._recoveries:
            return await self._submit_async(args, kwargs, None)
        return await self._session.submit_async(args, kwargs)

    def options(self, *, priority: int = 0, deadline: float | None = None) -> GraphWithOptions:
        """This graph's `execute`, `execute_async` and `map`, with options for their executions.

        priority  higher ones go first, in an unordered graph; from -32,768 to 32,767
        deadline  seconds from the call, after which the execution is cancelled and its refs
                  raise DeadlineExceededError
        """
        return GraphWithOptions(self, self._flow.is_ordered, priority, deadline)

    def _submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], terms: Terms | None) -> Any:
        is_exempt = self._check_caller(is_async=False)
        if self._recoveries:
            terms = terms or Terms(0, None, time.monotonic())
            self._raise_if_stopped(self._recoveries.wait(terms, self._settings.submit_timeout))
        return self._session.submit(args, kwargs, is_exempt, terms)

    async def _submit_async(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], terms: Terms | None
    ) -> Any:
        is_exempt = self._check_caller(is_async=True)
        if self._recoveries:
            terms, timeout = (
                terms or Terms(0, None, time.monotonic()),
                self._settings.submit_timeout,
            )
            self._raise_if_stopped(await self._recoveries.wait_async(terms, timeout))
        return await self._session.submit_async(args, kwargs, is_exempt, terms)

    def _raise_if_stopped(self, error_of_recovery: Exception | None) -> None:
        if error_of_recovery is not None and self.is_teardown:
            raise error_of_recovery

    def _check_caller(self, is_async: bool) -> bool:
        """Raises if it would wait for itself. Returns whether pauses let it pass."""
        if self._includes_driver and Scheduler.is_step_thread_of(this_driver()):
            raise RuntimeError(
                "this step cannot execute a graph that includes its actor, which would have to "
                "wait for that step; call the method directly"
            )
        return bool(self._pausable.pauses) and self._pausable.lets_caller_pass(is_async)

    def map(self, inputs: Iterable[Any], *, window: int | None = None) -> Iterator[Any]:
        """Yield the result for each input, in order, with up to `window` executions in flight.

        Each item is the one argument of an execution. A failed one raises in its place.
        """
        return self._map(self.execute, inputs, window)

    def _map(
        self, execute: Callable[[Any], Any], inputs: Iterable[Any], window: int | None
    ) -> Iterator[Any]:
        if window is None:
            busy = 2 * len(self.plan.actors) + self._launcher.count_replica_calls()
            window = max(_MIN_MAP_WINDOW, busy + count_batched_calls(self.plan))
        window = check_count(window, "window")
        window = min(window, self._settings.max_inflight_executions or window)
        return map_in_order(execute, iter(inputs), window)

    def set_replicas(
        self, replicas: Replicas, actors: Iterable[Any], timeout: float | None = None
    ) -> None:
        """Make these actors the replicas, while the graph runs. It returns once the new ones take
        calls and the others get no more. One that leaves finishes the calls that it has.

        If a new actor cannot join, or does not answer within `timeout`, nothing changes."""
        self._launcher.set_replicas(replicas, actors, check_timeout(timeout))

    async def set_replicas_async(
        self, replicas: Replicas, actors: Iterable[Any], timeout: float | None = None
    ) -> None:
        """As `set_replicas`, without blocking the loop. It goes on if the task is cancelled."""
        await threads.run("replicas", partial(self.set_replicas, replicas, actors, timeout))

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every call of `execute` that has begun has finished, except those that a
        pause holds back. Errors stay with their refs."""
        self._session.drain(timeout, with_calls=not self._pausable.pauses)

    async def drain_async(self, timeout: float | None = None) -> None:
        await self._session.drain_async(timeout, with_calls=not self._pausable.pauses)

    def paused(self, timeout: float | None = None, *, midway: bool = False) -> Pause:
        """For `with` or `async with`: drain this graph and this process's others on its actors,
        and hold other callers' executions of them until the end.

        With `midway`, the executions of unordered graphs stop between steps instead."""
        return Pause(self._pausable, timeout, midway)

    def teardown(self, kill_actors: bool = False) -> None:
        """Refuse new calls, finish those that have begun, and stop. Results stay readable.

        It gives up on work that makes no progress for `teardown_timeout`. The actors keep their
        state, except those that the graph created. `kill_actors` ends them all, without waiting.
        """
        self._stop(kill_actors, 0 if kill_actors else None)

    async def teardown_async(self, kill_actors: bool = False) -> None:
        """As `teardown`, without blocking the event loop. It goes on if the task is cancelled."""
        await self._stop_async(kill_actors, 0 if kill_actors else None)

    async def _stop_async(self, kill_actors: bool, limit: float | None) -> None:
        if os.getpid() != self._pid:
            return
        session, self._was_torn_down = self._session, True
        session.supervisor.refuse(_TORN_DOWN)
        try:
            if limit is None and any(p.blocks_its_holder(True) for p in self._pausable.pauses):
                limit = 0  # the thread would wait for the calls that this task holds back
                with suppress(ResultTimeoutError, ChannelClosedError):
                    await session.drain_async(self._settings.teardown_timeout, with_calls=False)
        finally:
            stopped = threads.start("teardown", partial(self._stop, kill_actors, limit))
        # An actor's steps of its own graph run only while its call looks for a result.
        while lends_actor() and not stopped.done():
            if (marker := session.result_table.marker()) is not None:
                wait((marker,), 0)
            await asyncio.sleep(_LENDING_SECONDS)
        await asyncio.wrap_future(stopped)

    def _stop(self, kill_actors: bool, limit: float | None) -> None:
        if os.getpid() != self._pid:
            return  # the graph and its actors are the parent's
        self._was_torn_down = True
        supervisor = self._session.supervisor
        if threading.current_thread().name in _SERVING_THREADS:
            supervisor.refuse(_TORN_DOWN)
            args, name = (kill_actors, limit), "tensorwire-teardown"
            threading.Thread(target=self._stop, args=args, name=name, daemon=True).start()
            return
        try:
            finish([supervisor], _TORN_DOWN, limit)
        finally:
            self._launcher.close(_TORN_DOWN)
        self._launcher.release(kill_actors)

    def recover(self, timeout: float | None = None) -> list[Any]:
        """After an actor has died, wait for Ray to restart it, and wire this graph up again.

        Returns the handles of the actors that have restarted, and so have lost their state.
        Executions that were in flight have failed, and are not run again. New calls of `execute`
        wait meanwhile. A graph that is healthy is left alone. Raises ActorDiedError if Ray will
        not restart the actor; after a time-out it can be called again.
        """
        return self._run_recovery(Recovery(), check_timeout(timeout))

    async def recover_async(self, timeout: float | None = None) -> list[Any]:
        """As `recover`, without blocking the event loop. It goes on if the task is cancelled."""
        recovery, timeout = Recovery(), check_timeout(timeout)
        try:
            self._recoveries.add(recovery)  # now, as other tasks run before the thread does
            ended = threads.start("recover", partial(self._run_recovery, recovery, timeout))
        except BaseException:
            self._end_recovery(recovery)
            raise
        return await asyncio.wrap_future(ended)

    def _run_recovery(self, recovery: Recovery, timeout: float | None) -> list[Any]:
        try:
            recovery.thread = threading.get_ident()
            self._recoveries.add(recovery)
            return self._recover(timeout)
        except Exception as error:
            recovery.fail(error)
            raise
        finally:
            try:
                self._end_recovery(recovery)
            except BaseException:  # Ctrl-C must not leave the callers waiting
                self._end_recovery(recovery)
                raise

    def _end_recovery(self, recovery: Recovery) -> None:
        self._recoveries.discard(recovery)
        recovery.end()

    def _recover(self, timeout: float | None) -> list[Any]:
        deadline = Deadline(timeout)
        if os.getpid() != self._pid:
            raise ChannelClosedError(FORKED)
        left = deadline.left()
        try:
            if not self._recovering.acquire(timeout=-1 if left is None else left):
                raise ChannelTimeoutError(f"another thread was still recovering after {timeout} s")
            return [] if self._was_torn_down else self._relaunch(deadline)
        finally:
            # Only the lock knows whether Ctrl-C came before or after it was taken.
            try:  # noqa: SIM105
                self._recovering.release()
            except RuntimeError:
                pass
            if self._was_torn_down:  # perhaps meanwhile, by another thread
                self.teardown()
                raise ChannelClosedError("the graph was torn down; compile it again")

    def _relaunch(self, deadline: Deadline) -> list[Any]:
        launcher = self._launcher
        # A death that has only just happened may not have been noticed yet.
        is_healthy = not self.is_teardown and launcher.has_same_processes(deadline.left())
        if is_healthy and not self.is_teardown:
            return []
        launcher.close("an actor of the compiled graph was restarted")
        try:
            session = launcher.launch(deadline.left())
            self._attach(session)
            self._session = session
        except BaseException:
            if self.is_teardown:
                launcher.close("the graph failed to recover")
            raise
        # Since the last launch that succeeded, as one that timed out has told nobody.
        before, self._processes = self._processes, launcher.processes()
        now = self._processes.items()
        return launcher.actors_with(one for one, at in now if before.get(one, at) != at)

    def __enter__(self) -> "CompiledDAG":
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        limit: float | None = QUICK_SECONDS
        try:
            if self._drains_at_exit(error):
                self.drain()
            limit = _limit_at_exit(error)
        finally:
            self._stop(False, limit)

    async def __aenter__(self) -> "CompiledDAG":
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        limit: float | None = QUICK_SECONDS
        try:
            if self._drains_at_exit(error):
                await self.drain_async()
            limit = _limit_at_exit(error)
        finally:
            await self._stop_async(False, limit)

    def _drains_at_exit(self, error: BaseException | None) -> bool:
        session = self._session
        has_stopped = session.has_raised_close_reason or self._was_torn_down
        return error is None and not has_stopped and not session.has_streams

    def __reduce__(self) -> Any:
        raise TypeError(
            "a compiled graph belongs to the process that compiled it, and cannot be pickled; "
            "pass the actor handles, and compile there"
        )

    def __repr__(self) -> str:
        state = "stopped" if self.is_teardown else "running"
        count = len(self.plan.actors)
        actors = f"{count} actor{'s' * (count != 1)}"
        return f"CompiledDAG({self.name!r}, {self.get_id()[:8]}, {actors}, {state})"


def _limit_at_exit(error: BaseException | None) -> float | None:
    is_clean_exit = isinstance(error, SystemExit) and not error.code
    return (
        None
        if error is None or is_clean_exit or isinstance(error, GeneratorExit)
        else QUICK_SECONDS
    )
