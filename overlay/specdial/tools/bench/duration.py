"""How long a further run would take, judged by the one that has been made."""

import math
import statistics
from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

from specdial.tools.bench import flags
from specdial.tools.bench.plan import Plan
from specdial.tools.bench.results import Result

Times = dict[float, float]  # the seconds of one variant's burst, by load


def of_rerun(result: Result, arguments: str) -> float | None:
    """In seconds. None for a result from before bursts were timed."""
    settings: dict[str, Any] = dict(result.settings)
    needed = [field.name for field in fields(Plan)]
    if not (result.seconds and settings.get("variants") and settings.keys() >= set(needed)):
        return None
    options = flags.split(arguments.split())
    plan = _changed(Plan(**{name: settings[name] for name in needed}), options)
    names = options.get("--variants", settings["variants"])
    times = _times(result)
    in_bursts = sum(times[b["part"]].get(b["load"], 0) for b in result.bursts)
    # The rest went on starts, warming up and checks, which come once for each variant.
    total = max(result.seconds - in_bursts, 0) * len(names) / max(len(result.variants), 1)
    for (part, load), chosen in plan.taking_part(dict.fromkeys(names, math.inf)).items():
        if part != "timeline":
            each = _at(times[part], load) if times[part] else plan.guess(part)
            total += plan.pairs * len(chosen) * each
    return round(total)


def _changed(plan: Plan, options: flags.Options) -> Plan:
    loads = [int(load) for load in options.get("--loads", [])] or plan.loads
    follows = plan.trace == [plan.loads[0], plan.loads[-1]]  # as it does without --trace
    return replace(
        plan,
        parts=options.get("--parts", plan.parts),
        loads=loads,
        trace=[loads[0], loads[-1]] if follows else plan.trace,
        pairs=int(options.get("--pairs", [plan.pairs])[0]),
    )


def _times(result: Result) -> dict[str, Times]:
    """By part. Side by side, only a round's sum is a true time, and the first round may be slow."""
    rounds: dict[tuple[str, float], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for burst in result.bursts:
        if "seconds" in burst:
            rounds[burst["part"], burst["load"]][burst["round"]].append(burst["seconds"])
    times: dict[str, Times] = defaultdict(dict)
    for (part, load), each in rounds.items():
        times[part][load] = statistics.median(map(statistics.fmean, each.values()))
    return times


def _at(times: Times, load: float) -> float:
    """A burst's time grows with its load, at most in proportion. The nearest two say how fast."""
    near, *others = sorted(times, key=lambda known: abs(math.log(known / load)))
    power = float(load > near)
    if others and times[near] and times[others[0]]:
        power = math.log(times[near] / times[others[0]]) / math.log(near / others[0])
    return float(times[near] * (load / near) ** min(max(power, 0), 1))
