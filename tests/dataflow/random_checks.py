"""Runs a random program, and compares its results and its actors' logs with the interpreter."""

import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from ray.exceptions import TaskCancelledError

from tensorwire.dag import CompileError
from tests.support.random_graphs import StepFailed

from .interpreter import EMPTY, END, Execution, Failed, inputs
from .programs import Binder, bind_method
from .random_steps import digest

#: Many times what an execution takes on a loaded machine.
PATIENCE = 60


def bind_on_ray(actors):
    return lambda actor, *call: bind_method(actors[actor], *call)


def compile_program(program, bind, compile_graph=lambda output, **kw: output.compile(**kw)):
    """None if it is refused because pausing could deadlock it."""
    bound = Binder(program, bind)
    try:
        return compile_graph(bound.output, **bound.options)
    except CompileError as error:
        if may_deadlock(program, error):
            return None
        raise AssertionError(f"{error}\n{program}") from error


def may_deadlock(program, error):
    """Whether the program has what the compiler's refusal names."""
    if "both have max_active" in str(error):  # as when a cond chooses between two such loops
        return sum(bool(node.options.get("max_active")) for node in program.nodes) > 1
    return program.may_be_refused and "collect()" in str(error)


class Run:
    """One execution, and a caller that reads, drops and cancels its refs at random."""

    def __init__(self, program, graph, number, or_fails_with=()):
        self.program, self.expected = program, Execution(program, number)
        self.rng = rng = random.Random(f"{program.name}/{number}")
        self.or_fails_with = or_fails_with
        self.is_cancelled, self.is_struck, self.checked = False, False, 0
        self._cancels_at = rng.randint(0, 6) if rng.random() < 0.2 else None
        #: How many items are read of each output before it is dropped. None is all.
        self._limits = [
            rng.randint(0, 5 if node.scope else 0)
            if _is_endless(node) or rng.random() < 0.1
            else None
            for node in program.outputs
        ]
        pairs = list(zip(program.outputs, self._limits, strict=True))
        self.leaves_early = self.expected.leaves_early or any(
            node.scope and limit is not None for node, limit in pairs
        )
        kept = [node for node, limit in pairs if limit is None or not node.scope]
        self._must_fail = bool(self.expected.failures) and (
            not self.leaves_early
            or any(isinstance(self.expected.cells(n)[-1], Failed) for n in kept + program.also)
        )
        priority = random.Random(f"{program.name}/{number}/priority").choice(program.priorities)
        self._refs = (graph.options(priority=priority) if priority else graph).execute(
            *inputs(number)
        )
        if len(program.outputs) == 1:
            self._refs = [self._refs]

    @property
    def is_whole(self):
        """Whether nothing cut it short. Dropping all of a stream's refs cancels."""
        is_dropped = None not in self._limits and any(n.scope for n in self.program.outputs)
        is_read = all(limit is None for limit in self._limits)
        may_be_struck = self.is_struck or (self.or_fails_with and not is_read)
        return not (self.is_cancelled or is_dropped or may_be_struck or self.expected.failures)

    def read(self):
        """Refs that will be dropped go first, since `get` waits for the whole execution."""
        order = self.rng.sample(range(len(self._refs)), len(self._refs))
        try:
            for output in sorted(order, key=lambda output: self._limits[output] is None):
                node, limit = self.program.outputs[output], self._limits[output]
                if node.scope:
                    self._read_stream(output, node, limit)
                elif limit is None:
                    self._read_value(output, node)
                if limit is not None:
                    self._refs[output] = None
        except Exception as error:
            self._cancel()
            raise AssertionError(f"{node} of execution {self.expected.number}") from error
        if not any(self._refs[output] is None for output in order):
            self._refs = None  # all were read to their ends, so this must cancel nothing

    def _cancel(self):
        self.is_cancelled = True
        for ref in filter(lambda ref: ref is not None, self._refs):
            ref.cancel()
            break

    def _dawdle(self):
        if self.rng.random() < 0.1:
            time.sleep(self.rng.uniform(0, 0.004))
        if self._cancels_at is not None:
            if self._cancels_at == 0:
                self._cancel()
            self._cancels_at -= 1

    def _get(self, output):
        async def awaiting(ref):
            return await ref

        if self.rng.random() < 0.2:
            return asyncio.run(asyncio.wait_for(awaiting(self._refs[output]), PATIENCE))
        return self._refs[output].get(PATIENCE)

    def _accept(self, error):
        """Whether it is a step's error. Raises one that the execution cannot have."""
        failures, is_steps = self.expected.failures, True
        if isinstance(error, StepFailed):
            is_right = getattr(error, "cause", error).args[0] in failures
        elif isinstance(error, self.or_fails_with):
            is_right, is_steps, self.is_struck = True, False, True
        elif isinstance(error, TaskCancelledError):
            is_right, is_steps = self.is_cancelled, False
        else:
            is_right = isinstance(error, ValueError) and EMPTY in failures and EMPTY in str(error)
        if not is_right:
            raise error
        error.__traceback__ = None  # which would keep a ref that is to be dropped
        return is_steps

    def _read_value(self, output, node):
        self._dawdle()
        try:
            found = self._get(output)
        except Exception as error:
            self._accept(error)
        else:
            assert not self._must_fail, f"it hid the errors of {self.expected.failures}"
            self._compare(found, node, 0)

    def _read_stream(self, output, node, limit):
        # After this many, `get` gives the rest.
        singly = self.rng.choice([0, 2, None, None]) if limit is None else limit
        for index in itertools.count():
            if index == limit:
                return
            self._dawdle()
            try:
                found = self._get(output) if index == singly else [self._next(output)]
            except Exception as error:
                if self._accept(error) and index != singly:
                    self._check_place_of_error(node, index)
                return
            for offset, value in enumerate(found):
                self._compare(value, node, index + offset)
            if index == singly:
                return self._compare(END, node, index + len(found))
            if found[0] is END:
                return

    def _next(self, output):
        try:
            return self._refs[output].next(PATIENCE)
        except StopIteration:
            return END

    def _check_place_of_error(self, node, index):
        cells = self.expected.cells(node)
        is_in_place = isinstance(cells[-1], Failed) and cells[-1].is_in_place
        is_alone = len(self.expected.failures) == 1 and not self.or_fails_with
        if is_in_place and is_alone and not self.is_cancelled:
            assert index == len(cells) - 1, f"{index} of {len(cells) - 1} items before the error"

    def _compare(self, found, node, index):
        cell = self.expected.cell(node, index)
        assert not isinstance(cell, Failed), f"item {index} is {found}, and should be an error"
        assert digest(found) == digest(cell), f"item {index} is {found}, and should be {cell}"
        self.checked += 1


def _is_endless(node):
    return node.scope is not None and node.scope.is_endless


def read_all(runs):
    """Each in a thread, since one that is not read can keep the others out of a loop."""
    with ThreadPoolExecutor(max(1, len(runs))) as pool:
        return [(run, pool.submit(run.read)) for run in runs]


def check_results(runs):
    for run, outcome in read_all(runs):
        if error := outcome.exception():
            raise AssertionError(f"{error}: {error.__cause__!r}\n{run.program}") from error


def check_logs(program, runs, logs):
    """`logs` has the calls of each actor."""
    calls = defaultdict(list)
    for call in sorted(itertools.chain(*logs), key=lambda call: call.start):
        calls[call.name, call.execution].append(call)
    try:
        for run in runs:
            made = {step: calls[step.traits.name, run.expected.number] for step in program.steps}
            _check_order(program, _match_calls(run, made))
        _check_lockstep(program, logs)
        _check_max_active(program, runs, calls)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{program}") from error


def _match_calls(run, made):
    """Each step takes its items once and in order. Gives the calls by step and item."""
    matched = {}
    for step, calls in made.items():
        expected, where = run.expected.calls[step], f"{step} of execution {run.expected.number}"
        # Replicas take items side by side, so some may have begun after one that failed.
        may_overrun = _is_endless(step) or (step.pool and step.scope and run.expected.failures)
        if step.pool:
            matched[step] = _match_in_any_order(calls, expected, may_overrun, where)
        else:
            pairs = list(zip(calls, expected, strict=False))
            assert all(call.key == key for call, (_, key) in pairs), f"{where} had wrong arguments"
            matched[step] = {item: call for call, (item, _) in pairs}
        if not may_overrun:
            assert len(calls) <= len(expected), f"{where} ran {len(calls)} of {len(expected)} times"
            # A loop closes when its last reader leaves, even if `also` has one of its steps.
            ends_a_loop = any(n.kind == "loop" and n.next is step for n in run.program.nodes)
            is_needed = not run.leaves_early or (step in run.program.also and not ends_a_loop)
            if run.is_whole and (is_needed or step.scope is None):
                assert len(calls) == len(expected), f"{where} ran {len(calls)} of {len(expected)}"
    return matched


def _match_in_any_order(calls, expected, may_overrun, where):
    """An item has None if others have the same arguments."""
    made, due = Counter(call.key for call in calls), Counter(key for _, key in expected)
    assert may_overrun or made <= due, f"{where} ran twice, or had wrong arguments"
    by_key = {call.key: call if made[call.key] == due[call.key] == 1 else None for call in calls}
    return {item: by_key[key] for item, key in expected if key in by_key}


def _check_order(program, matched):
    """Bind order within a scope on an actor, `after`, and no turn before the last one's `until`."""

    def check(earlier, its_item, step, item):
        if (before := matched[earlier].get(its_item)) and (call := matched[step][item]):
            assert before.end <= call.start, f"{step} began item {item} before {earlier}: {call}"

    plain = [step for step in program.steps if step.kind in ("call", "keep") and not step.pool]
    for step in program.steps:
        earlier_steps = list(step.after)
        if step in plain:
            mates = plain[: plain.index(step)]
            earlier_steps += [s for s in mates if s.actor == step.actor and s.scope is step.scope]
        for item in matched[step]:
            for earlier in earlier_steps:
                check(earlier, item if earlier.scope else 0, step, item)
            for earlier in step.after if matched[step][item] and not _is_endless(step) else ():
                its_item = item if earlier.scope else 0
                assert its_item in matched[earlier], f"{step} ran item {item} without {earlier}"
            loop = step.scope and step.scope.source
            if loop and loop.kind == "loop" and loop.next and step.number < _end_of(loop):
                check(loop.next, item - 1, step, item)


def _end_of(loop):
    """The number after the last node of its block."""
    return 1 + max(node.number for node in loop.bodies[0])


def _check_lockstep(program, logs):
    for steps in program.in_lockstep:
        orders = [
            [
                call.execution
                for call in sorted(logs[step.actor], key=lambda call: call.start)
                if call.name == step.traits.name
            ]
            for step in steps
        ]
        assert all(order == orders[0] for order in orders), f"{steps} ran executions {orders}"


def _check_max_active(program, runs, calls):
    """An execution has its place from its first step until its state is dropped."""
    for loop in program.nodes:
        if loop.kind == "loop" and loop.options["max_active"]:
            steps = [s for s in program.nodes[loop.number : _end_of(loop)] if s.traits]
            changes = []
            for run in runs:
                # A replica that was given one turn may be finishing it after the loop is cut short.
                is_cut = run.leaves_early or not run.is_whole
                held = [s for s in steps if not (is_cut and s.pool and s.kind == "call")]
                names = [step.traits.name + suffix for step in held for suffix in ("", " state")]
                if own := [call for name in names for call in calls[name, run.expected.number]]:
                    changes += [(min(c.start for c in own), 1), (max(c.end for c in own), -1)]
            most = max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
            assert most <= loop.options["max_active"], f"{most} executions were in {loop}"


def check_one_at_a_time(programs, log):
    """For the log of an actor that is not async."""
    names = {s.traits.name for p in programs for s in p.steps if s.kind in ("call", "keep")}
    calls = sorted((call for call in log if call.name in names), key=lambda call: call.start)
    for earlier, later in itertools.pairwise(calls):
        assert earlier.end <= later.start, f"{earlier} and {later} overlap"


def wait_until_finished(unfinished, programs):
    """`unfinished` asks the actors. The garbage collector gets no help."""
    deadline = time.monotonic() + PATIENCE
    while left := list(itertools.chain(*unfinished())):
        assert time.monotonic() < deadline, "\n".join(map(str, [f"left: {left}", *programs]))
        time.sleep(0.002)
