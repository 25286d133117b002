"""Heat spreads through a plate that is split over actors. Saves a picture of it.

Each actor holds a band of rows and a halo of one row on each side, so the stencil moves nothing,
and writing its result is the halo exchange. The same function also runs on plain NumPy.
"""

import argparse
import time
from typing import Any

import local_ray  # before ray
import numpy as np
from matplotlib.figure import Figure

from tensorwire import arrays

#: The scheme is stable up to 0.25.
DIFFUSION = 0.2


def diffuse(u: Any, rate: float) -> None:
    """One step. The plate's edge keeps its temperature."""
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] += rate * (neighbours - 4 * u[1:-1, 1:-1])


def initial(i: Any, j: Any, size: int) -> Any:
    """A hot ring around a warm square."""
    y, x = 2 * i - size, 2 * j - size
    distance = 100 * (x * x + y * y)
    is_ring = (distance > 30 * size**2) & (distance < 45 * size**2)
    return 100.0 * is_ring + 70.0 * ((5 * abs(x) < size) & (5 * abs(y) < size))


def draw(frames: dict[str, np.ndarray], seams: list[int], path: str) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, (title, plate) in zip(figure.subplots(1, len(frames)), frames.items(), strict=True):
        image = axes.imshow(plate, cmap="inferno", vmin=0, vmax=100)
        axes.set(title=title, xticks=[], yticks=[])
        for row in seams:
            axes.axhline(row, color="white", linewidth=0.6, linestyle=":")
    figure.colorbar(image, label="temperature")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="rows and columns (256)")
    parser.add_argument("--steps", type=int, default=500, help="(500)")
    parser.add_argument("--devices", type=int, default=2, help="workers, or GPUs (2)")
    parser.add_argument("--output", default="heat.png", help="the picture (heat.png)")
    options = parser.parse_args()
    if options.size < 3 or options.steps < 1 or options.devices < 1:
        parser.error("--size must be at least 3, and --steps and --devices at least 1")
    local_ray.start()

    size, shape = options.size, (options.size, options.size)
    bands = arrays.split(shape, range(options.devices))
    layout = arrays.with_halo(bands, shape, 1)
    u = arrays.from_function(lambda i, j: initial(i, j, size), shape, layout)
    before, step = u.get(), arrays.compile(diffuse)
    with arrays.count_traffic() as moved:
        step(u, DIFFUSION)  # compiles
    start = time.perf_counter()
    for _ in range(options.steps - 1):
        step(u, DIFFUSION)
    print(f"{options.steps - 1} more steps took {time.perf_counter() - start:.2f} s")
    print(f"each moves {moved.between_devices:,} of the plate's {u.nbytes:,} bytes")

    expected, after = initial(*np.indices(shape), size), u.get()
    for _ in range(options.steps):
        diffuse(expected, DIFFUSION)
    np.testing.assert_array_equal(after, expected)
    print("the result equals NumPy's, bit for bit")
    seams = [rows.start for ((rows, _),) in bands.values() if rows.start]
    draw({"at the start": before, f"after {options.steps} steps": after}, seams, options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
