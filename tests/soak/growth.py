"""The verdict. A run is a list of windows, and each maps (owner, kind) to a figure.

Other work on the host, a burst or a fault raises some windows. A leak raises every late one. So a
figure has grown only if the best of the late windows is well above the median of the early ones.
"""

from statistics import median

WINDOWS = 15
#: Pools and caches fill during the first, so those are left out.
EARLY, LATE = slice(3, 7), slice(-4, None)
LATENCY = "99th percentile, ms"
#: The same percentile of the probe.
HOST = "host", "probe, ms"
#: How much each may rise. Allocators keep some memory, and Ray's connections and threads vary.
SLACK = {"private MB": 4, "shared MB": 8, "shared files": 4, "descriptors": 4, "threads": 3}
LATENCY_FACTOR = 2


def typical(samples):
    """A window's figures, which a burst does not move."""
    return {key: median(sample[key] for sample in samples) for key in samples[0]}


def _early_and_late(figures):
    return median(figures[EARLY]), min(figures[LATE])


def _has_grown(windows, key):
    early, late = _early_and_late([window[key] for window in windows])
    if key[1] != LATENCY:
        return late > early + SLACK[key[1]]
    # The host may be busy for all the late windows, or for all the early ones.
    early_ratio, late_ratio = _early_and_late([window[key] / window[HOST] for window in windows])
    return late > LATENCY_FACTOR * early and late_ratio > LATENCY_FACTOR * early_ratio


def grown(windows):
    assert len(windows) == WINDOWS
    return [key for key in windows[0] if key != HOST and _has_grown(windows, key)]


def table(windows):
    lines, bad = [f"{'':40}{'early':>8}{'late':>8}   each window"], grown(windows)
    for key in sorted(windows[0], key=lambda key: key[::-1]):
        figures = [window[key] for window in windows]
        early, late = _early_and_late(figures)
        each = " ".join(f"{figure:.0f}" for figure in figures)
        lines.append(
            f"{key[1]:21}{key[0]:19}{early:8.1f}{late:8.1f}   {each}{' GREW' * (key in bad)}"
        )
    return "\n".join(lines)
