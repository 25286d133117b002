"""Turns values into messages and back. `wire` defines the format."""

from .failures import Failure
from .references import Fetchable, release_dropped
from .values import Bundle, Encoder, decode
from .wire import Message

__all__ = ["Bundle", "Encoder", "Failure", "Fetchable", "Message", "decode", "release_dropped"]
