"""Serving graphs under a steady load and random faults, watched for anything that grows."""

from examples import local_ray  # before anything imports Ray

__all__ = ["local_ray"]
