"""Builds the C core. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(f"tensorwire needs Linux (memfd, eventfd and epoll); this is {sys.platform}.")

setup(
    ext_modules=[
        Extension(
            "tensorwire.channels._native._core",
            sources=sorted(glob("channels/_native/*/*.c")),
            depends=sorted(glob("channels/_native/*/*.h")),
            extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        )
    ]
)
