"""Mistakes for which Ray's type depends on the back end, or is an accident of an `assert`."""

from ..errors import MismatchError

__all__ = ["MismatchError", "RankError"]


class RankError(ValueError, AssertionError):
    """A member's own rank or world size is out of range."""
