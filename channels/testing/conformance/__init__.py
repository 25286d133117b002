"""Checks that a Communicator keeps its contract, between real processes."""

from .runner import ConformanceError, check_communicator, conformance_checks

__all__ = ["ConformanceError", "check_communicator", "conformance_checks"]
