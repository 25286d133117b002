"""Runs ranges of trials side by side. Each has a process and a Ray, and so its own leak check."""

import faulthandler
import multiprocessing
import signal
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait

from tests.support.long_runs import own_ray

HANG_SECONDS = 300


def split(numbers, jobs):
    """Into consecutive ranges, so that one command repeats all that came before a failure."""
    ends = [len(numbers) * job // jobs for job in range(jobs + 1)]
    return [part for job in range(jobs) if (part := numbers[ends[job] : ends[job + 1]])]


def run_shard(seed, numbers, only):
    from .run import run

    def log(line):
        print(f"seed {seed}, {line}\n", end="", flush=True)  # in one write

    with own_ray("tests.chaos.run"):
        return run(seed, numbers, log, only=only)


def _serve(pipe, work, seed, numbers, only):
    """Sends each trial's number as it begins, and at last the counts. Any message stops it."""

    def announced():
        for number in numbers:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            if pipe.poll():
                return
            pipe.send(number)
            yield number

    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    pipe.send(work(seed, announced(), only))


def _how_to_replay(seed, first, last, only):
    def command(start, end):
        options = f"--seed {seed} --first {start} --faults {end - start + 1} --jobs 1"
        return f'make chaos ARGS="{options}{f" --only {only}" if only else ""}"'

    if last is None:
        return f"A shard failed before its first trial. To try again: {command(first, first)}"
    return (
        f"Trial {last} failed. To repeat it: {command(last, last)}\n"
        f"With the trials that came before it on its actors: {command(first, last)}"
    )


def run_shards(seed, numbers, only, jobs, work=run_shard, context=None):
    """Returns the counts, and how to replay each failure. The first failure stops all shards."""
    context = context or multiprocessing.get_context("spawn")
    parts, firsts, latest, processes = split(numbers, jobs), {}, {}, {}
    counts, failures = Counter(), []

    def start_next():
        """One at a time, since Rays that start together on a busy host time out."""
        if parts and not failures:
            part, (ours, theirs) = parts.pop(0), context.Pipe()
            process = context.Process(target=_serve, args=(theirs, work, seed, part, only))
            process.start()
            theirs.close()
            processes[ours], firsts[ours] = process, part[0]

    start_next()
    while processes:
        for pipe in wait(list(processes)):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                pipe.close()
                (process := processes.pop(pipe)).join()
                if process.exitcode:
                    failures.append(_how_to_replay(seed, firsts[pipe], latest.get(pipe), only))
                    for other in processes:
                        with suppress(ConnectionError):
                            other.send("stop")
                process.close()
                continue
            if isinstance(message, Counter):
                counts += message
            else:
                latest[pipe] = message
                if message == firsts[pipe]:
                    start_next()
    return counts, failures
