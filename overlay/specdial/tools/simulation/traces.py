"""How many requests are running as time passes. A request that ends is replaced at once."""

import bisect
import math
import random
from collections.abc import Callable
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.tools.simulation.profiles import Profile
from specdial.tools.simulation.recorded import read_loads

Trace = Callable[[float], int]  # from the share of the run that has passed
STEADY_SIZES = (1, 4, 16, 64, 512)
MOMENTS = 2000  # at which a run looks at its trace


def crossover(profile: Profile) -> int:
    """The batch size at which the full depth comes nearest to plain."""
    return min(range(1, profile.largest_batch + 1), key=lambda size: abs(profile.gain(size) - 1))


def _steps(sizes: list[int]) -> Trace:
    return lambda time: sizes[min(int(time * len(sizes)), len(sizes) - 1)]


def steady(profile: Profile, seed: int) -> Trace:
    return _steps([min(STEADY_SIZES[seed % len(STEADY_SIZES)], profile.largest_batch)])


def ramping(profile: Profile, seed: int) -> Trace:
    return lambda time: round(profile.largest_batch ** (1 - abs(2 * time - 1)))


def bursty(profile: Profile, seed: int) -> Trace:
    rng = random.Random(seed)
    top = profile.largest_batch
    busy = (rng.random() < 0.4 for _ in range(40))
    return _steps(
        [rng.randint(max(top // 8, 1), top) if burst else rng.randint(1, 4) for burst in busy]
    )


def hovering(profile: Profile, seed: int) -> Trace:
    rng = random.Random(seed)
    middle = crossover(profile)
    sizes = (round(middle * math.exp(rng.gauss(0, 0.25))) for _ in range(2000))
    return _steps([min(max(size, 1), profile.largest_batch) for size in sizes])


LOADS = {load.__name__: load for load in (steady, ramping, bursty, hovering)}


def read_trace(path: Path) -> tuple[Trace, float]:
    """Rows of a time and the requests running from then on. Returns the duration too."""
    times, sizes = read_loads(path)
    duration = times[-1]

    def trace(share: float) -> int:
        return sizes[bisect.bisect_right(times, share * duration) - 1]

    # A run looks at both sets of moments, and could find nothing but idleness.
    for offset in (0, 0.5):
        if not any(trace((index + offset) / MOMENTS) for index in range(MOMENTS)):
            raise SpecdialError(f"{path} is idle nearly all the time. Cut it to its busy part.")
    return trace, duration
