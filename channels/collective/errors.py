"""Mistakes for which Ray's type depends on the back end, or is an accident of an `assert`."""

__all__ = ["MismatchError", "RankError"]


class MismatchError(RuntimeError, ValueError):
    """Members of one group, or arrays of one call, do not fit together."""


class RankError(ValueError, AssertionError):
    """A member's own rank or world size is out of range."""
