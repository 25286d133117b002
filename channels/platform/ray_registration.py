"""The accelerator context that Ray keeps. A program that changed only its InputNode import
registers there, and a communicator written for Ray looks there."""

import sys
from typing import Any

_MODULE = "ray.experimental.channel.accelerator_context"
_NAME = "_global_custom_context"


def get() -> Any:
    return getattr(sys.modules.get(_MODULE), _NAME, None)


def put(context: Any) -> None:
    if hasattr(sys.modules.get(_MODULE), _NAME):
        setattr(sys.modules[_MODULE], _NAME, context)
