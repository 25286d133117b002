"""An actor dies in the middle of a stream of requests, and the same graph carries on."""

import os
import signal

import local_ray
import ray

from tensorwire.dag import InputNode


@ray.remote(max_restarts=1)
class Stage:
    def __init__(self, factor: int) -> None:
        self.factor = factor  # a restart runs this again: load a checkpoint here

    def scale(self, number: int) -> int:
        return self.factor * number

    def pid(self) -> int:
        return os.getpid()


def main() -> None:
    local_ray.start()
    first, second = Stage.remote(2), Stage.remote(5)
    with InputNode() as number_in:
        output = second.scale.bind(first.scale.bind(number_in))

    with output.experimental_compile() as graph:
        for number in range(6):
            if number == 3:
                os.kill(ray.get(second.pid.remote()), signal.SIGKILL)
            try:
                result = ray.get(graph.execute(number))
            except ray.exceptions.ActorDiedError as error:
                print(error)
                graph.recover(timeout=60)
                # Nothing is replayed for us: only the caller knows that a step may run twice.
                result = ray.get(graph.execute(number))
            print(f"{number} -> {result}")


if __name__ == "__main__":
    main()
