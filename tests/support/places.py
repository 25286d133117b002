"""Where a value's memory is, to tell whether it has been copied."""

from pathlib import Path

import numpy as np


def place_of(buffer):
    """The file, and the offset in it, of its memory."""
    address = np.asarray(buffer).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(number, 16) for number in span.split("-"))
        if start <= address < end:
            return int(inode), int(offset, 16) + address - start
