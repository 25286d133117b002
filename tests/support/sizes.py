"""Series of message sizes, for the pools that must not keep a block of each."""

import random

LARGEST = 4 << 20
#: How often a series may have to repeat before it needs no new block.
ROUNDS = 8
_GROWING = [LARGEST * step // 25 for step in range(1, 26)]

SERIES = {
    "growing": _GROWING,
    "shrinking": _GROWING[::-1],
    "alternating": [size for pair in zip(_GROWING, _GROWING[::-1], strict=True) for size in pair],
    "random": random.Random(1).choices(_GROWING, k=50),
}
