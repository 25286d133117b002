"""The releases of Ray whose private names we know."""

import re

OLDEST = (2, 50)
FIRST_UNKNOWN = (3, 0)


def check_ray_version(version: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    is_nightly = version.startswith("3.0.0.dev")  # what Ray calls every build from its main branch
    if not (is_nightly or OLDEST <= release < FIRST_UNKNOWN):
        wanted = f"ray>={OLDEST[0]}.{OLDEST[1]},<{FIRST_UNKNOWN[0]}"
        raise ImportError(
            f"tensorwire.dag does not support Ray {version}; install a release in {wanted!r}"
        )
