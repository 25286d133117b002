"""Turns values into messages and back. `wire` defines the format."""

from .failures import Failure
from .references import Claimable, forgo_dropped
from .values import Bundle, Encoder, decode
from .wire import Message

__all__ = ["Bundle", "Claimable", "Encoder", "Failure", "Message", "decode", "forgo_dropped"]
