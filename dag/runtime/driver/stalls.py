"""Logs who holds up a graph that has work and makes no progress."""

import logging
import threading

from ....channels.waiting import SlowWait
from ...observe.status import blame
from .observer import Observer

_logger = logging.getLogger("tensorwire")


class StallWatch:
    """Reports at doubling intervals, from a thread, since the reactor's must hear the answers."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._completed = 0
        self._wait = SlowWait("a graph")
        self._is_reporting = False

    def tick(self, submitted: int, completed: int) -> None:
        if completed != self._completed or completed == submitted:
            self._completed, self._wait = completed, SlowWait("a graph")
        elif not self._is_reporting and self._wait.take_warning():
            self._is_reporting = True
            arguments = completed, self._wait.waited
            try:
                threading.Thread(
                    target=self._report, args=arguments, name="tensorwire-report", daemon=True
                ).start()
            except RuntimeError:  # no thread can be had, for now
                self._is_reporting = False

    def _report(self, execution: int, seconds: float) -> None:
        try:
            status = self._observer.status()
            if status.completed == execution and status.ending is None:
                message = "Execution %d of the compiled graph %r has not finished after %.0f s.%s"
                _logger.warning(message, execution, self._observer.name, seconds, blame(status))
        except Exception:
            _logger.exception(
                "could not find what holds up the compiled graph %r", self._observer.name
            )
        finally:
            self._is_reporting = False
