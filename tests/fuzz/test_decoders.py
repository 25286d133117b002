"""What fuzzing has found, and a short seeded run that needs no fuzzer."""

import random
from pathlib import Path

import pytest

from .targets import TARGETS

FOUND = sorted(Path(__file__).with_name("found").iterdir())


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name[:24])
def test_an_input_that_once_broke_a_decoder(path):
    (target,) = [target for target in TARGETS if path.name.startswith(f"{target.__name__}-")]
    target(path.read_bytes())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_mutations_of_sound_inputs(target):
    rng = random.Random(0)
    for _ in range(2000):
        data = bytearray(rng.choice(TARGETS[target]))
        for _ in range(rng.randint(0, 4)):
            at = rng.randint(0, len(data))
            data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        target(bytes(data))
