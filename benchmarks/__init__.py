"""Times tensorwire beside Ray Compiled Graph. Run `python -m benchmarks --help`."""

from examples import local_ray  # before anything imports Ray

__all__ = ["local_ray"]
