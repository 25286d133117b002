"""Random graphs under random faults, with every result checked against the interpreter."""

from examples import local_ray  # before anything imports Ray

__all__ = ["local_ray"]
