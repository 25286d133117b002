"""Logs who holds up a graph that has work and makes no progress."""

import logging
import threading
import time

from ..observe.status import blame
from .observer import Observer

FIRST_REPORT_SECONDS = 30.0

_logger = logging.getLogger("tensorwire")


class StallWatch:
    """Reports at doubling intervals, from a thread, since the reactor's must hear the answers."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._completed = 0
        self._since = time.monotonic()
        self._reports = 0
        self._is_reporting = False

    def tick(self, submitted: int, completed: int) -> None:
        now = time.monotonic()
        if completed != self._completed or completed == submitted:
            self._completed, self._since, self._reports = completed, now, 0
        elif (
            now - self._since >= FIRST_REPORT_SECONDS * 2**self._reports and not self._is_reporting
        ):
            self._reports += 1
            self._is_reporting = True
            arguments = completed, now - self._since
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
                message = "Execution %d of a compiled graph has not finished after %.0f s.%s"
                _logger.warning(message, execution, seconds, blame(status))
        finally:
            self._is_reporting = False
