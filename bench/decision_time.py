"""Host time of one decision, and of the learning that `auto` does every few steps. CPU."""

import random
import statistics
import time

from specdial.control.costs import Timing
from specdial.control.load import Load
from specdial.control.settings import Settings
from specdial.control.switch import Switch

STEPS, REQUESTS = 40_000, 16
WIDTHS = {0: 1, 1: 2, 2: 3, 3: 4}


def microseconds(settings: Settings) -> list[float]:
    switch, rng, times = Switch(settings, WIDTHS, graphs=True), random.Random(0), []
    load = Load(REQUESTS, REQUESTS)
    for _ in range(STEPS):
        started = time.perf_counter()
        depth = switch.decode(load)
        times.append((time.perf_counter() - started) * 1e6)
        if switch.measuring and switch.learner.timed:
            seconds = (0.006 + 0.002 * depth) * rng.lognormvariate(0, 0.2)
            switch.learner.timings.append(Timing(depth, REQUESTS, 500, seconds))
        if depth:
            switch.verified(depth, [rng.randint(0, depth) for _ in range(REQUESTS)])
    return times


if __name__ == "__main__":
    threshold, auto = microseconds(Settings(8)), microseconds(Settings(auto=True))
    deciding = statistics.median(auto)
    print(f"threshold: {sum(threshold) / STEPS:.1f} us for each step")
    print(f"auto: {deciding:.1f} us to decide, {sum(auto) / STEPS:.1f} us with learning spread out")
