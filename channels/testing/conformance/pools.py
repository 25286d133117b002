"""The processes in which the conformance suite runs: its own, or the caller's Ray actors."""

import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

#: Given seconds to wait, returns the result of a call.
Reply = Callable[[float], Any]


class MemberLost(Exception):
    """A member's process has died, or no longer answers."""


class ActorPool:
    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = list(actors)

    def submit(self, index: int, function: Callable[..., Any], *arguments: Any) -> Reply:
        """The function's first argument is the actor."""
        future = self._actors[index].__ray_call__.remote(function, *arguments).future()

        def reply(seconds: float) -> Any:
            try:
                return future.result(seconds)
            except FutureTimeout:
                raise MemberLost(f"member {index} did not answer in {seconds:g} s") from None
            except Exception as error:
                raise MemberLost(f"member {index} failed: {error}") from None

        return reply

    def close(self) -> None:
        """The actors are the caller's."""


class ProcessPool:
    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._processes: list[Any] = []
        self._connections: list[Connection] = []
        self._numbers = [0] * size
        try:
            for _ in range(size):
                ours, theirs = context.Pipe()
                self._connections.append(ours)
                with theirs:
                    process = context.Process(target=_answer, args=(theirs,))
                    process.start()
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    def submit(self, index: int, function: Callable[..., Any], *arguments: Any) -> Reply:
        """The function's first argument is None."""
        connection = self._connections[index]
        self._numbers[index] += 1
        number = self._numbers[index]
        with suppress(OSError):  # the reply says so
            connection.send((function, arguments))

        def reply(seconds: float) -> Any:
            answered = 0
            while answered != number:  # earlier answers are to calls that were given up
                try:
                    if not connection.poll(seconds):
                        raise MemberLost(f"member {index} did not answer in {seconds:g} s")
                    answered, is_ok, result = connection.recv()
                except (EOFError, OSError):
                    self._processes[index].join(5)
                    code = self._processes[index].exitcode
                    raise MemberLost(f"member {index} died with exit code {code}") from None
            if not is_ok:
                raise MemberLost(f"member {index} failed: {result}")
            return result

        return reply

    def kill(self, index: int) -> None:
        self._processes[index].kill()
        self._processes[index].join()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        while self._processes:
            process = self._processes.pop()
            process.join(2)
            process.kill()
            process.join()
            process.close()


def _answer(connection: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    number = 0
    while True:
        number += 1
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            function, arguments = pickle.loads(message)
            connection.send((number, True, function(None, *arguments)))
        except BaseException:
            connection.send((number, False, traceback.format_exc()))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
