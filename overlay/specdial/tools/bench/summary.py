"""From bursts to figures: means, paired ratios, the crossover and the advice."""

import math
import statistics
from collections import defaultdict

import numpy as np
from scipy import stats

from specdial.control.settings import THRESHOLD, flag
from specdial.tools.bench import duration, findings
from specdial.tools.bench.advice import (
    ENOUGH_PAIRS,
    REMOVE,
    UNSURE,
    Evidence,
    Run,
    advise,
    crossover,
)
from specdial.tools.bench.records import Burst, Comparison, Place, Ratio, Row, Summary
from specdial.tools.bench.results import Result
from specdial.tools.bench.variants import NAMES

Bursts = list[Burst]
Point = dict[str, Bursts]  # by variant


def mean_rate(bursts: Bursts) -> float:
    return statistics.geometric_mean(burst["rate"] for burst in bursts)


def decode_rate(bursts: Bursts) -> float:
    """Without prefill, at the whole batch. That is all that a sweep of format 1 timed."""
    return statistics.geometric_mean(burst.get("decode_rate", burst["rate"]) for burst in bursts)


def _score(burst: Burst) -> float:
    """Where arrivals are set, servers that keep up have one throughput, and differ in latency."""
    return burst.get("speed", burst["rate"])


def ratio(top: Bursts, bottom: Bursts) -> Ratio | None:
    """The geometric mean over the rounds that both have, with Student's 95% interval."""
    below = {burst["round"]: _score(burst) for burst in bottom}
    logs = [math.log(_score(b) / below[b["round"]]) for b in top if b["round"] in below]
    if not logs:
        return None
    mean = statistics.fmean(logs)
    interval = None
    if len(logs) > 1:
        half = stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5
        interval = [round(math.exp(mean + side * half), 4) for side in (-1, 1)]
    return {"ratio": round(math.exp(mean), 4), "interval": interval, "pairs": len(logs)}


def points(result: Result) -> dict[tuple[str, float], Point]:
    found: dict[tuple[str, float], Point] = defaultdict(lambda: defaultdict(list))
    for burst in result.bursts:
        found[burst["part"], burst["load"]][burst["variant"]].append(burst)
    return {
        place: {name: point[name] for name in NAMES if name in point}
        for place, point in found.items()
    }


def fixed_modes(point: Point) -> tuple[str | None, str | None]:
    """The variants that stand for never and for always speculating."""
    never = next((name for name in ("plain", "off") if name in point), None)
    always = next((name for name in ("always", "on") if name in point), None)
    return never, always


def _median_and_p99(values: list[float]) -> list[float] | None:
    return np.percentile(values, [50, 99]).round(1).tolist() if values else None


def _row(place: Place, bursts: Bursts) -> Row:
    verifies = sum(burst["verifies"] for burst in bursts)
    accepted = sum(burst["accepted"] for burst in bursts)
    speculative = sum(burst.get("speculative_steps", 0) for burst in bursts)
    steps = speculative + sum(burst.get("plain_steps", 0) for burst in bursts)
    row: Row = {
        **place,
        "tokens_per_second": round(mean_rate(bursts), 2),
        "tpot_ms": _median_and_p99([value for burst in bursts for value in burst["tpot_ms"]]),
        "ttft_ms": _median_and_p99([value for burst in bursts for value in burst["ttft_ms"]]),
        "accept_length": round(1 + accepted / verifies, 3) if verifies else None,
        "speculating": round(speculative / steps, 3) if steps else None,
        "switches": sum(burst.get("switches", 0) for burst in bursts) if steps else None,
    }
    if counted := sum(burst.get("accepted_tokens", 0) for burst in bursts):
        looked_up = sum(burst.get("lookup_accepted_tokens", 0) for burst in bursts)
        row["lookup_share"] = round(looked_up / counted, 3)
    if all("held" in burst for burst in bursts):
        row["latency_ms"] = _median_and_p99([ms for b in bursts for ms in b["latency_ms"]])
        row["held"] = round(statistics.fmean(burst["held"] for burst in bursts), 1)
    return row


def _comparisons(part: str, point: Point) -> list[tuple[str, str, str]]:
    """A variant, the one that it is divided by, and why that one."""
    never, always = fixed_modes(point)
    pairs = [(name, never, "") for name in point if never and name != never]
    if always:
        names = ["threshold", "on"] if never else point
        pairs += [(name, always, "") for name in names if name != always]
    if never and always:
        scores = {n: statistics.geometric_mean(map(_score, point[n])) for n in (never, always)}
        slower, faster = sorted(scores, key=scores.__getitem__)
        pairs += [("auto", faster, "the faster fixed mode")]
        if part == "hover":
            pairs += [("threshold", slower, "the slower fixed mode")]
    pairs += [("auto", "adaptive", ""), ("threshold", "adaptive-zero", "")]
    reasons = {(top, bottom): why for top, bottom, why in pairs if {top, bottom} <= point.keys()}
    return [(top, bottom, why) for (top, bottom), why in reasons.items()]


def _label(part: str, load: float) -> str:
    requests = f"at {load:g} request{'s' * (load != 1)}"
    labels = {
        "cached": f"{requests} with cached prompts",
        "trace": "on the trace",
        "rate": f"{requests} a second",
        "arrivals": f"on the arrivals at {load:g}x",
    }
    return labels.get(part, requests)


def _evidence(part: str, load: float, point: Point) -> Evidence:
    never, always = fixed_modes(point)

    def over(base: str | None) -> dict[str, Ratio]:
        names = {"always": always, **{name: name for name in ("control", "auto", "threshold")}}
        found = {
            role: ratio(point[name], point[base])
            for role, name in names.items()
            if base and name and name in point and name != base
        }
        return {role: each for role, each in found.items() if each}

    return Evidence(part, load, _label(part, load), over(never), over(always))


def advice(gains: dict[int, float], autos: list[float], ranks: int) -> tuple[str | None, str]:
    """The flag to use and why, if these ratios were exact. `summarise` uses their intervals."""

    def exact(value: float) -> Ratio:
        return {"ratio": value, "interval": [value, value], "pairs": ENOUGH_PAIRS}

    evidence = []
    for index, (load, gain) in enumerate(gains.items()):
        over_never, over_always = {"always": exact(gain)}, {}
        if len(autos) == len(gains):
            over_never["auto"] = exact(autos[index] * max(gain, 1))
            over_always["auto"] = exact(autos[index] * max(1 / gain, 1))
        evidence.append(Evidence("sweep", load, _label("sweep", load), over_never, over_always))
    found = advise(evidence, Run(ranks))
    # Callers expect a flag where there is an answer, and this one comes nearest to no draft.
    return f"{flag(THRESHOLD)} 0" if found.verdict == REMOVE else found.flag, found.why


def summarise(result: Result) -> Summary:
    rows: list[Row] = []
    ratios: list[Comparison] = []
    evidence: list[Evidence] = []
    for (part, load), point in points(result).items():
        places = {name: Place(part=part, load=load, variant=name) for name in point}
        rows += [_row(places[name], bursts) for name, bursts in point.items()]
        for top, bottom, why in _comparisons(part, point):
            if found := ratio(point[top], point[bottom]):
                ratios.append({**places[top], "over": bottom, "why": why, **found})
        if part != "hover":  # it is the worst case for a switch, and no load to choose by
            evidence.append(_evidence(part, load, point))
    settings = result.settings
    own = settings.get("own")
    run = Run(
        ranks=max((facts.get("ranks", 1) for facts in result.variants.values()), default=1),
        threshold=own["threshold"] if own else settings.get("hover"),
        quiet=settings["trace"][0],
        in_turn=len(result.groups) > 1,
        live=settings.get("flags", "") is None,
        own=own,
    )
    sweep = [each for each in evidence if each.part == "sweep" and "always" in each.over_never]
    chosen = advise(evidence, run)
    return {
        "rows": rows,
        "ratios": ratios,
        "crossover": crossover({int(each.load): each.gain.ratio for each in sweep}),
        "verdict": chosen.verdict,
        "flag": chosen.flag,
        "why": chosen.why,
        "rerun": chosen.rerun,
        "rerun_seconds": duration.of_rerun(result, chosen.rerun) if chosen.rerun else None,
        "established": findings.established(evidence, run) if chosen.verdict == UNSURE else [],
        "of_own_setting": findings.of_own_setting(evidence, run),
    }
