"""Tries auto and fixed thresholds on cost models of GPUs, against the best possible choices."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from specdial import tables
from specdial.control.modes import depth_of
from specdial.errors import SpecdialError
from specdial.files.arrivals import faster, read_arrivals
from specdial.numbers import count_argument, number_or_nan
from specdial.quoting import shown
from specdial.tables import Column
from specdial.tools.simulation import plot, replay, traces
from specdial.tools.simulation.engine import PLAIN_STEPS, World, recovery_steps, simulate
from specdial.tools.simulation.measured import read_table
from specdial.tools.simulation.profiles import PROFILES, TABLES, Profile, Table

PROFILE = Column("profile", "left", 22)
COLUMNS = [
    PROFILE,
    Column("load", "left", 9),
    Column("auto", width=6),
    Column("worst", width=6),
    Column("trials", width=7),
    Column("always", width=7),
    Column("never", width=6),
    Column("best fixed", width=12),
    Column("acceptance", width=11),
]
HEADER = tuple(column.title for column in COLUMNS)
ALWAYS = 10**6  # a threshold that no load reaches
THRESHOLDS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
RECOVERY_SIZES = (1, 16)
REPLAYED = "h100-eagle3"  # the profile for --arrivals, unless one is named
TRACE_STEPS = 400_000  # of plain decoding, over all profiles and seeds: well under a minute
CHEAP_BATCH = 512  # above it, simulating a step takes longer in proportion
NOTICEABLE = 0.01  # a share of the time


def _share(text: str) -> float:
    value = number_or_nan(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(
            f"expected a share from 0 to 1, like 0.2, not {shown(text)}"
        )
    return value


def _scale(text: str) -> float:
    value = number_or_nan(text)
    if not 1e-3 <= value <= 1e3:
        raise argparse.ArgumentTypeError(f"expected 0.001 to 1000, like 2, not {shown(text)}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    loads = parser.add_mutually_exclusive_group().add_argument
    add("--profile", nargs="+", choices=PROFILES, metavar="NAME", help=", ".join(PROFILES))
    add("--bench", type=Path, metavar="FILE", help="fit a profile to a result of `specdial bench`")
    loads("--load", nargs="+", choices=traces.LOADS, help="built-in loads (default: all)")
    loads("--trace", type=Path, help="a CSV file: times, and the requests running from then on")
    loads("--arrivals", type=Path, metavar="FILE", help="requests, in Azure's or Mooncake's format")
    add("--rate-scale", type=_scale, nargs="+", metavar="X", help="speed-ups of --arrivals")
    add("--whole", action="store_true", help="do not shorten a long --arrivals or --trace")
    seeds = count_argument(1, below=1001)
    add("--seeds", type=seeds, default=5, help="runs for each load (default: 5)")
    add("--noise", type=_share, default=0.2, help="noise in step times (default: 0.2)")
    repeats = "the share of the answers that repeats earlier text, for lookup (default: 0)"
    add("--repeats", type=_share, default=0, metavar="SHARE", help=repeats)
    add("--plot", type=Path, help="draw throughput by batch size, or the trace, in a PNG or SVG")


def _row(load: str, worlds: list[World]) -> str:
    outcomes, by_acceptance = [], []
    with tables.progress_bar() if sys.stderr.isatty() else nullcontext() as show:
        for index, world in enumerate(worlds):
            if show:
                show(index / len(worlds), f"{world.profile.name}, run {index + 1} of {len(worlds)}")
            outcomes.append(simulate(world))
            by_acceptance.append(simulate(world, by_acceptance=True).score)
    scores = [outcome.score for outcome in outcomes]
    trials = max(outcome.trial_seconds / outcome.seconds for outcome in outcomes)
    fixed = {
        size: fmean(world.threshold_score(size) for world in worlds)
        for size in (*THRESHOLDS, ALWAYS)
    }
    best = max(THRESHOLDS, key=fixed.__getitem__)
    cells = (
        worlds[0].profile.name,
        load,
        f"{fmean(scores):.3f}",
        f"{min(scores):.3f}",
        f"{trials:.1%}",
        f"{fixed[ALWAYS]:.3f}",
        f"{fixed[0]:.3f}",
        f"{fixed[best]:.3f} ({best})",
        f"{fmean(by_acceptance):.3f}",
    )
    return tables.row(COLUMNS, cells, gap=1)


def _remark(name: str, text: str) -> str:
    return tables.row([PROFILE, Column(align="left")], [name, text], gap=1)


def _recovery(profile: Profile, noise: float, seeds: range) -> str:
    runs = [recovery_steps(profile, size, noise, seed) for size in RECOVERY_SIZES for seed in seeds]
    drop, back = (max(steps) for steps in zip(*runs, strict=True))
    return _remark(profile.name, f"after a drop {drop:>4}, after its return {back:>4}")


def _fit_errors(profiles: list[Profile], fitted: list[Table]) -> Iterator[str]:
    names = {profile.name for profile in profiles}
    for table in fitted:
        if table.shape.name in names and len(table.gains) > 2:
            errors = (f"{error:+.0%} at {size}" for size, error in table.held_out_errors().items())
            yield _remark(table.shape.name, ", ".join(errors))


def _warn_of_extrapolation(profile: Profile, steps: Iterable[tuple[int, float]]) -> None:
    """`steps` has the requests of each, and its weight."""
    if not profile.measured_batch:
        print(f"Warning: {profile.name} is assumed, in whole or in part.", file=sys.stderr)
        return
    weights = [(requests > profile.measured_batch, weight) for requests, weight in steps]
    share = sum(weight for beyond, weight in weights if beyond) / sum(w for _, w in weights)
    if share >= NOTICEABLE:
        print(
            f"Warning: {profile.name} was measured up to {profile.measured_batch} requests, and is "
            f"extrapolated for {share:.0%} of the time.",
            file=sys.stderr,
        )


def _replay(args: argparse.Namespace, profiles: list[Profile]) -> None:
    whole = read_arrivals(args.arrivals)
    kept = whole if args.whole else replay.within_budget(whole)
    print(f"Simulated, with {args.noise:.0%} timing noise. The cost of prefill is assumed.")
    if len(kept) < len(whole):
        print(f"A sample of {len(kept):,} of the {len(whole):,} requests; --whole replays all.")
    drawn = {}
    for scale in args.rate_scale or [1]:
        arrivals = faster(kept, scale)
        print(f"\n{len(kept):,} requests in {arrivals[-1].seconds:,.0f} s, at {scale:g}x the rate:")
        print(tables.header(replay.COLUMNS, gap=1))
        for profile in profiles:
            comparison = replay.compare(profile, arrivals, args.noise)
            print(*comparison.rows(), sep="\n", flush=True)
            steps = comparison.auto.steps
            _warn_of_extrapolation(profile, ((size, seconds) for _, size, _, seconds in steps))
            drawn[f"{profile.name} at {scale:g}x"] = [step[:3] for step in steps]
    if args.plot:
        plot.draw_steps(drawn, args.plot)


def _played_seconds(
    args: argparse.Namespace, profiles: list[Profile], trace: traces.Trace, duration: float
) -> dict[str, float]:
    """How long each profile takes over a trace. A day has millions of steps, so it is sped up."""
    if args.whole:
        return {each.name: duration for each in profiles}
    usual_runs = max(TRACE_STEPS / PLAIN_STEPS / (len(profiles) * args.seeds), 1)
    played = {}
    for profile in profiles:
        world = World(profile, trace)
        crowding = max(fmean(size for size, _ in world.moments) / CHEAP_BATCH, 1)
        played[profile.name] = min(usual_runs * world.duration / crowding, duration)
    if (most := duration / min(played.values())) > 1:
        print(
            f"The trace lasts {duration:,.0f} s, and is played up to {most:,.1f} times as fast, "
            "which gives auto less time to learn. --whole plays it at its own pace.",
            flush=True,
        )
    return played


def _timeline(world: World, duration: float) -> list[tuple[float, int, int]]:
    """In the trace's own time."""
    outcome = simulate(world)
    pairs = zip(outcome.ends, outcome.steps, strict=True)
    return [
        (end * duration / world.duration, requests, depth_of(mode))
        for end, (mode, requests, _) in pairs
    ]


def run(args: argparse.Namespace) -> int:
    if (args.rate_scale or (args.whole and not args.trace)) and not args.arrivals:
        raise SpecdialError("--rate-scale and --whole need --arrivals FILE. Add that.")
    if args.plot:
        plot.require_drawable(args.plot)
    measured = [read_table(args.bench)] if args.bench else []
    seeds = range(args.seeds)
    usual = [REPLAYED] if args.arrivals else list(PROFILES)
    profiles = [PROFILES[name] for name in args.profile or (() if measured else usual)]
    profiles += [table.fit() if len(table.gains) > 2 else table.fit(1) for table in measured]
    profiles = [replace(profile, repeats=args.repeats) for profile in profiles]
    if args.repeats:
        print(
            f"{args.repeats:.0%} of the text repeats. Only auto looks it up, and not with a tree."
        )
    if args.arrivals:
        _replay(args, profiles)
        return 0
    recorded = traces.read_trace(args.trace) if args.trace else None
    played = _played_seconds(args, profiles, *recorded) if recorded else {}
    if args.plot and recorded:
        trace, duration = recorded
        runs = {
            each.name: World(each, trace, args.noise, 0, played[each.name]) for each in profiles
        }
        plot.draw_steps({name: _timeline(run, duration) for name, run in runs.items()}, args.plot)
    elif args.plot:
        plot.draw(profiles, args.noise, args.plot)

    print(f"Simulated tokens over an oracle's; {args.seeds} seeds, {args.noise:.0%} timing noise.")
    print(tables.header(COLUMNS, gap=1))
    for profile in profiles:
        if recorded:
            seconds = played[profile.name]
            worlds = [World(profile, recorded[0], args.noise, seed, seconds) for seed in seeds]
            print(_row("trace", worlds), flush=True)
            _warn_of_extrapolation(profile, ((size, 1) for size, _ in worlds[0].moments))
            continue
        loads = []
        for name in args.load or traces.LOADS:
            load = traces.LOADS[name]
            worlds = [World(profile, load(profile, seed), args.noise, seed) for seed in seeds]
            print(_row(name, worlds), flush=True)
            loads += [(size, 1) for world in worlds for size, _ in world.moments]
        _warn_of_extrapolation(profile, loads)

    print("\nThe most steps that auto took to recover from a change of acceptance:")
    for profile in profiles:
        print(_recovery(profile, args.noise, seeds), flush=True)
    if errors := list(_fit_errors(profiles, [*TABLES, *measured])):
        print("\nError of the fitted speed-up, at batch sizes left out of the fit:")
        print(*errors, sep="\n")
    return 0
