"""Python values under one group name's keys."""

import io
import pickle
from typing import Any

from ..platform import current_host
from ..platform.store import open_store

__all__ = ["Notes"]


class Notes:
    def __init__(self, group_name: str) -> None:
        self.store = open_store(f"collective/{group_name}")

    def put(self, key: str, value: object, overwrite: bool = True) -> None:
        file = io.BytesIO()
        current_host().pickler(file).dump(value)
        self.store.set(key, file.getvalue(), overwrite)

    def get(self, key: str) -> Any:
        """None if there is no such key."""
        found = self.store.get(key)
        return None if found is None else pickle.loads(found)

    def clear(self, prefix: str) -> None:
        for key in self.store.keys(prefix):
            self.store.delete(key)
