"""Hashes the keys that place calls on replicas, alike in every process and every run."""

import operator
from hashlib import blake2b
from typing import Any


def hash_key(key: Any) -> int:
    digest, pending = blake2b(digest_size=8), [key]
    while pending:
        one = pending.pop()
        if isinstance(one, tuple):
            kind, data = b"t", str(len(one)).encode()
            pending += one
        elif isinstance(one, str):
            kind, data = b"s", one.encode("utf-8", "surrogatepass")
        elif isinstance(one, bytes):
            kind, data = b"b", one
        else:
            kind, data = b"i", hex(_integer(one)).encode()
        digest.update(b"%b%d:%b" % (kind, len(data), data))
    return int.from_bytes(digest.digest(), "little")


def _integer(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            "the key of Replicas must be a str, bytes, an int or a tuple of them, not a "
            f"{type(value).__name__}"
        ) from None
