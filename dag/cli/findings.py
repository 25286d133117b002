"""What the doctor finds."""

from dataclasses import dataclass, field
from typing import Any

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"
#: The places that are not nodes.
HERE, CLUSTER, LINKS = "this machine", "cluster", "links"


@dataclass(frozen=True)
class Finding:
    status: str
    summary: str
    #: What to do, unless it is ok.
    advice: str = ""
    #: Its figures, for scripts and for later checks.
    data: dict[str, Any] = field(default_factory=dict)
    #: These two are filled in by whoever ran the check.
    place: str = ""
    check: str = ""

    @property
    def is_usable(self) -> bool:
        return self.status in (OK, WARNING)


def ok(summary: str, **data: Any) -> Finding:
    return Finding(OK, summary, "", data)


def warning(summary: str, advice: str, **data: Any) -> Finding:
    return Finding(WARNING, summary, advice, data)


def failed(summary: str, advice: str, **data: Any) -> Finding:
    return Finding(FAILED, summary, advice, data)


def skipped(obstacle: str) -> Finding:
    return Finding(SKIPPED, f"needs {obstacle}", "Fix that first.")


def describe(error: BaseException) -> str:
    """On one line, without the traceback that Ray puts in a remote error's text."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    text = " ".join(str(error).split("Traceback (most recent call last)")[0].split())
    return f"{type(error).__name__}: {text[:500]}".removesuffix(": ")


def size(count: float) -> str:
    if count < 2**20:
        return f"{count / 2**10:,.0f} KB"
    return f"{count / 2**30:,.1f} GB" if count >= 2**30 else f"{count / 2**20:,.0f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
