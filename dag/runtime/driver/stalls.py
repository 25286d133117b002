"""Logs who holds up a graph that has work and makes no progress."""

import logging
import threading
import time

from ...observe.status import blame
from .observer import Observer

FIRST_REPORT_SECONDS = 30.0

_logger = logging.getLogger("tensorwire")


class StallWatch:
    """Reports at doubling intervals, from a thread, since the reactor's must hear the answers."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._completed = 0
        self._since = time.monotonic()
        #: How long this stall had lasted at its last report.
        self._reported = 0.0
        self._is_reporting = False

    def tick(self, submitted: int, completed: int) -> None:
        now = time.monotonic()
        if completed != self._completed or completed == submitted:
            self._completed, self._since, self._reported = completed, now, 0.0
        elif now - self._since >= max(FIRST_REPORT_SECONDS, 2 * self._reported):
            if self._is_reporting:
                return
            self._reported = now - self._since
            self._is_reporting = True
            arguments = completed, self._reported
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
        except Exception:
            _logger.exception("could not find what holds up a compiled graph")
        finally:
            self._is_reporting = False
