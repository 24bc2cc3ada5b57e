"""`auto` with its default settings against the best fixed choice. All of it is simulated.

It needs neither torch nor SGLang: `PYTHONPATH=overlay python bench/auto_targets.py`.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

import numpy as np

from specdial.control.memory import recall, remember
from specdial.control.settings import Settings
from specdial.files.arrivals import Arrival, faster, read_arrivals
from specdial.tools.simulation import replay
from specdial.tools.simulation.engine import World, simulate
from specdial.tools.simulation.profiles import PROFILES, Profile
from specdial.tools.simulation.queueing import serve
from specdial.tools.simulation.server import Server

# Powers of two, and sizes just above a graph's, where padding costs most.
LOADS = (1, 2, 3, 4, 8, 9, 16, 17, 32, 33, 49, 64, 65, 97, 128, 129, 193, 256, 257, 385, 512)
FIRST_STEPS, LONG_LEARNING = 200, 5000


def steady(profile: Profile, requests: int, seed: int) -> World:
    return World(profile, lambda _: requests, seed=seed)


def over_best_depth(profile: Profile, requests: int, seeds: range) -> float:
    worlds = [steady(profile, requests, seed) for seed in seeds]
    return fmean(simulate(world).score for world in worlds) / worlds[0].best_depth_score()


def from_saved_state(profile: Profile, requests: int, seeds: range) -> tuple[float, float]:
    """The first steps' score over that of a server that goes on: with its state, and without."""
    going_on, restarted, fresh = [], [], []
    for seed in seeds:
        world, later = steady(profile, requests, seed), steady(profile, requests, seed + 100)
        world.duration = later.duration = math.inf
        learnt, restored = world.server.switch(), world.server.switch()
        simulate(world, steps=LONG_LEARNING, switch=learnt)
        recall(restored.learner.planner, remember(learnt.learner.planner))
        restored.plan_again()
        going_on.append(simulate(later, steps=FIRST_STEPS, switch=learnt).score)
        restarted.append(simulate(later, steps=FIRST_STEPS, switch=restored).score)
        fresh.append(simulate(later, steps=FIRST_STEPS).score)
    return fmean(restarted) / fmean(going_on), fmean(fresh) / fmean(going_on)


def over_best_threshold(profile: Profile, arrivals: list[Arrival], seeds: range) -> str:
    """The seeds' requests are pooled, since a few requests set one run's p99."""
    threshold = replay.compare(profile, arrivals, noise=0.2).best

    def pooled(settings: Settings) -> tuple[float, ...]:
        runs = [serve(Server(profile, settings), arrivals, seed=seed) for seed in seeds]
        times = [seconds for run in runs for seconds in run.token_seconds]
        return fmean(run.throughput for run in runs), *np.percentile(times, (50, 99))

    ratios = np.divide(pooled(Settings(auto=True)), pooled(Settings(threshold)))
    text = "over threshold {}: throughput {:.3f}, time per token {:.3f} (median) and {:.3f} (p99)"
    return text.format(threshold, *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", nargs="+", choices=PROFILES, default=list(PROFILES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arrivals", type=Path, nargs="+", help="compare on these, and no more")
    parser.add_argument("--rate-scale", type=float, nargs="+", default=[0.25, 1, 4])
    args = parser.parse_args()
    seeds = range(args.seeds)
    for profile in (PROFILES[name] for name in args.profile):
        for path in args.arrivals or ():
            arrivals = replay.within_budget(read_arrivals(path))
            for scale in args.rate_scale:
                figures = over_best_threshold(profile, faster(arrivals, scale), seeds)
                print(f"{profile.name}, {path.name} at {scale:g}x, {figures}", flush=True)
        if args.arrivals:
            continue
        scores = sorted((over_best_depth(profile, size, seeds), size) for size in LOADS)
        lowest = ", ".join(f"{score:.3f} at {size}" for score, size in scores[:3])
        starts = [from_saved_state(profile, size, seeds) for size in (1, 16, 256)]
        saved, afresh = (min(each) for each in zip(*starts, strict=True))
        print(
            f"{profile.name}: over the best depth, the lowest are {lowest}; its first steps score "
            f"at least {saved:.3f} from a saved state, and {afresh:.3f} without",
            flush=True,
        )


if __name__ == "__main__":
    main()
