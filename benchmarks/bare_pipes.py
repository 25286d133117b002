"""The demo's two stages joined by named pipes and nothing else: a floor for one prompt's tokens.

There is no framing, since one message is under way at a time and each fits in a pipe.
"""

import marshal
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch

_PIPE_BYTES = 1 << 16
_NO_STATE = b"."


def _serve(stage: Any, incoming: Path, outgoing: Path, width: int) -> None:
    with open(incoming, "rb", buffering=0) as source, open(outgoing, "wb", buffering=0) as sink:
        while data := source.read(_PIPE_BYTES):
            if stage.first:
                _, hidden = stage.step(marshal.loads(data))
                sink.write(_NO_STATE if hidden is None else hidden.numpy())
            elif data == _NO_STATE:
                sink.write(marshal.dumps(stage.step((0, None))))
            else:
                elements = np.frombuffer(bytearray(data), np.float32).reshape(-1, width)
                sink.write(marshal.dumps(stage.step((0, torch.from_numpy(elements)))))


@contextmanager
def piped(
    stages: list[Any], width: int
) -> Iterator[tuple[Callable[[Any], Any], Callable[[Any], Any]]]:
    """How to submit a message, and how to get its result. `width` is the hidden state's."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = [Path(folder, str(number)) for number in range(3)]
        for pipe in pipes:
            os.mkfifo(pipe)
        serving = [
            stage.__ray_call__.remote(_serve, pipes[rank], pipes[rank + 1], width)
            for rank, stage in enumerate(stages)
        ]
        with open(pipes[0], "wb", buffering=0) as sink, open(pipes[2], "rb", buffering=0) as source:
            yield (
                lambda message: sink.write(marshal.dumps(message)),
                lambda _: marshal.loads(source.read(_PIPE_BYTES)),
            )
        ray.get(serving)
