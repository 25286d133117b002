"""Says who is doing what when a graph has work and makes no progress."""

import logging
import time
from collections.abc import Mapping

FIRST_REPORT_SECONDS = 30.0
_LISTED_ACTORS = 20

_logger = logging.getLogger("tensorwire")


class StallWatch:
    """Asks the actors on one tick and reports on the next, at doubling intervals."""

    def __init__(self, actors: Mapping[int, str]) -> None:
        self._actors = actors
        self._completed = 0
        self._since = time.monotonic()
        self._reports = 0
        self._answers: dict[int, str] | None = None

    def tick(self, submitted: int, completed: int) -> bool:
        """Returns whether to ask the actors now."""
        now = time.monotonic()
        if completed != self._completed or completed == submitted:
            self._completed, self._since, self._reports, self._answers = completed, now, 0, None
        elif self._answers is not None:
            self._report(self._answers, now - self._since)
            self._reports, self._answers = self._reports + 1, None
        elif now - self._since >= FIRST_REPORT_SECONDS * 2**self._reports:
            self._answers = {}
            return True
        return False

    def hear(self, party: int, activity: str) -> None:
        if self._answers is not None:
            self._answers[party] = activity

    def _report(self, answers: Mapping[int, str], seconds: float) -> None:
        silent = "does not answer: it is paused, or holds the GIL"
        doing = [(answers.get(party, silent), name) for party, name in self._actors.items()]
        doing.sort(key=lambda item: item[0].startswith(("waits", "is idle")))  # culprits first
        lines = "".join(f"\n  {name} {activity}" for activity, name in doing[:_LISTED_ACTORS])
        _logger.warning(
            "Execution %d of a compiled graph has not finished after %.0f s:%s",
            self._completed,
            seconds,
            lines,
        )
