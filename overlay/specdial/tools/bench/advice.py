"""What to do, as far as the intervals show it. Nothing is advised that might lose at some load."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specdial.control.settings import MAX_BATCH, THRESHOLD, flag
from specdial.tools.bench.records import Own, Ratio

USE, REMOVE, UNSURE = "use", "remove the draft", "not enough evidence"

ENOUGH_PAIRS = 10
LEAST_PAIRS = 3  # two can agree by chance, and then their interval is narrow
MOST_PAIRS = 100  # that a further run is asked for
NEAR = 0.97  # a setting holds if it had this share of both fixed modes,
SAFE = 0.95  # and if its intervals do not reach below this
WORTH = 1.02  # a gain counts once its whole interval is above this
COMPARED = "--variants plain control always threshold auto"


class Span(NamedTuple):
    low: float
    ratio: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Evidence:
    """One load. `always` names the variant that always speculates, whatever it was called."""

    part: str
    load: float
    label: str  # such as "at 8 requests"
    over_never: dict[str, Ratio]  # by variant
    over_always: dict[str, Ratio]

    @property
    def bias(self) -> float:
        """The factor between two equal servers, if chance does not explain it. Else 1."""
        control = self.over_never.get("control")
        if not control or not control["interval"]:
            return 1
        low, high = control["interval"]
        return 1 if low <= 1 <= high else max(control["ratio"], 1 / control["ratio"])

    def _span(self, ratio: Ratio) -> Span:
        low, high = ratio["interval"] or (0, math.inf)
        return Span(low / self.bias, ratio["ratio"], high * self.bias)

    @property
    def gain(self) -> Span:
        """Of always over never speculating."""
        return self._span(self.over_never["always"])

    @property
    def pairs(self) -> int:
        return self.over_never["always"]["pairs"]

    def against_both(self, name: str) -> list[Span]:
        """A variant over each fixed mode. Empty if it was not measured."""
        if name == "always":
            return [self.gain]
        if name == "never":
            low, ratio, high = self.gain
            return [Span(1 / high, 1 / ratio, 1 / low if low else math.inf)]
        found = (self.over_never.get(name), self.over_always.get(name))
        return [self._span(ratio) for ratio in found if ratio]

    @property
    def gains(self) -> dict[str, Span]:
        """Over never speculating, of each variant that may speculate."""
        names = (name for name in ("always", "auto", "threshold") if name in self.over_never)
        return {name: self._span(self.over_never[name]) for name in names}

    @property
    def speculation_wins(self) -> bool:
        return any(gain.low > WORTH for gain in self.gains.values())


class Run(NamedTuple):
    """What the advice needs to know besides the ratios."""

    ranks: int = 1  # a threshold counts one DP rank's requests
    threshold: int | None = None  # of the `threshold` variant
    quiet: float = 0  # the trace's lower load
    in_turn: bool = False  # whether some servers ran after others
    live: bool = False  # whether it was one running server
    own: Own | None = None  # that server's setting


class Advice(NamedTuple):
    verdict: str
    why: str
    flag: str | None = None
    rerun: str | None = None  # the arguments to add, for a run that would tell more


def crossover(gains: dict[int, float]) -> float | None:
    """Where speculation's gain falls through 1 for good, on logarithmic axes."""
    loads = sorted(gains)
    wins = [gains[load] > 1 for load in loads]
    if not any(wins) or all(wins) or wins != sorted(wins, reverse=True):
        return None
    low, high = loads[sum(wins) - 1 : sum(wins) + 1]
    share = math.log(gains[low]) / math.log(gains[low] / gains[high])
    return float(low * (high / low) ** share)


def advise(evidence: list[Evidence], run: Run) -> Advice:
    points = [point for point in evidence if "always" in point.over_never]
    own = run.own if run.own and run.own["variant"] == "threshold" else None
    compared = "--variants off control on auto" + " threshold" * bool(own) if run.live else COMPARED
    if not points:
        why = "no load was measured both with speculation always on and without it"
        return Advice(UNSURE, why, rerun=f"{compared} --parts sweep trace")
    fewest = min(points, key=lambda point: point.pairs)
    if fewest.pairs < LEAST_PAIRS:
        why = f"an interval needs {LEAST_PAIRS} pairs, and {fewest.label} it has {fewest.pairs}"
        return Advice(UNSURE, why, rerun=f"--pairs {ENOUGH_PAIRS}")
    if may_have_drifted(points, run):
        why = "the servers ran in turn, and no control shows how far the machine drifted"
        return Advice(UNSURE, why, rerun=compared)
    sweep = sorted((p for p in points if p.part == "sweep"), key=lambda point: point.load)
    others = [point for point in points if point.part != "sweep"]
    wins = [point for point in points if point.speculation_wins]
    if not wins:
        return _without_a_win(sweep, others, run)
    if held := _holds("auto", evidence):
        return _use("auto", f"speculation wins {wins[0].label}, and auto {held}")
    if own and (held := _holds("threshold", evidence)):
        why = f"speculation wins {wins[0].label}, and the server's own setting {held}"
        return Advice(USE, why, own["flags"])
    if sweep and sweep[-1].gain.low > 1 and _outgrows_the_graphs(evidence, sweep[-1], run):
        why = (
            f"speculation still wins {sweep[-1].label}, and this server has no graphs for the "
            f"next load. Restart it with a larger {flag(MAX_BATCH)}, and measure again"
        )
        return Advice(UNSURE, why)
    if sweep:
        return _from_the_sweep(sweep, others, run, compared)
    if run.threshold and (held := _holds("threshold", evidence)):
        return _use(run.threshold, f"speculation wins {wins[0].label}, and that threshold {held}")
    why = f"speculation wins {wins[0].label}, but only a sweep can place a threshold"
    return Advice(UNSURE, why, rerun="--parts sweep trace")


def _outgrows_the_graphs(evidence: list[Evidence], last_on: Evidence, run: Run) -> bool:
    """Whether a running server had to sit out a larger load with speculation held on."""
    return run.live and any(p.part == "sweep" and p.load > last_on.load for p in evidence)


def may_have_drifted(points: list[Evidence], run: Run) -> bool:
    return run.in_turn and not any("control" in point.over_never for point in points)


def keeps_up(spans: list[Span]) -> bool:
    return all(span.ratio >= NEAR and span.low >= SAFE for span in spans)


def losses_of(threshold: int, point: Evidence, run: Run) -> list[Span]:
    """Those that the intervals show, at this load, for a server with this threshold."""
    spans = point.against_both(_stand_in(threshold, point, run))
    return [span for span in spans if span.high < SAFE]


def _use(value: object, why: str, rerun: str | None = None) -> Advice:
    return Advice(USE, why, f"{flag(THRESHOLD)} {value}", rerun)


def _loads(loads: Iterable[float]) -> str:
    return "--loads " + " ".join(f"{load:.0f}" for load in sorted(set(loads)))


def _least(spans: list[Span]) -> Span:
    return min(spans, key=lambda span: span.ratio)


def _holds(name: str, evidence: list[Evidence]) -> str | None:
    """In words, if the variant kept up with both fixed modes at every load."""
    # A running server cannot be held on above its graphs. A loss to off there still counts.
    points = [point for point in evidence if point.over_never.keys() & {"always", name}]
    if not all(point.against_both(name) for point in points):
        return None
    spans = [span for point in points for span in point.against_both(name)]
    if not keeps_up(spans):
        return None
    return f"had {_least(spans)} or more of the faster fixed mode at every load measured"


def _too_wide(doubts: list[Evidence], more: str = "") -> Advice:
    """Asks for the pairs that should bring the widest interval within 3% of its ratio."""
    worst = max(doubts, key=lambda point: point.gain.high / point.gain.ratio)
    half = math.log(worst.gain.high / worst.bias / worst.gain.ratio)
    wanted = max(worst.pairs * (half / math.log(NEAR)) ** 2, 2 * worst.pairs, ENOUGH_PAIRS)
    why = f"{worst.label}, speculation's gain of {worst.gain} leaves the choice open"
    if worst.bias > 1:
        why += f". That allows for the control, where equal servers were {worst.bias - 1:.1%} apart"
    pairs = math.ceil(min(wanted, max(MOST_PAIRS, 2 * worst.pairs)))
    return Advice(UNSURE, why, rerun=f"--pairs {pairs} {more}".strip())


def _without_a_win(sweep: list[Evidence], others: list[Evidence], run: Run) -> Advice:
    points = [*sweep, *others]
    if doubts := [point for point in points if point.gain.high * SAFE > 1]:
        return _too_wide(doubts)
    for point in points:  # a shallower draft may pay where the full depth does not
        for name, gain in point.gains.items():
            if gain.ratio > WORTH and gain.high * SAFE > 1:
                why = f"{point.label}, {name}'s gain of {gain} leaves the choice open"
                return Advice(UNSURE, why, rerun=f"--pairs {max(2 * point.pairs, ENOUGH_PAIRS)}")
    # Speculation does best on a single request, unless the operator has said what load to expect.
    expected = any(point.part in ("rate", "arrivals") for point in others)
    if not expected and not (sweep and sweep[0].load <= run.ranks):
        why = "speculation won at no load, but a single request, where it does best, was not tried"
        rerun = _loads([1, *(point.load for point in sweep)])
        return Advice(UNSURE, why, rerun=rerun if sweep else f"--parts sweep {rerun}")
    best = max(points, key=lambda point: point.gain.ratio)
    why = f"speculation won at no load measured. Its best was {best.gain}, {best.label}"
    return Advice(REMOVE, why)


def _from_the_sweep(
    sweep: list[Evidence], others: list[Evidence], run: Run, compared: str
) -> Advice:
    wins = [point for point in sweep if point.gain.low > 1]
    losses = [point for point in sweep if point.gain.high < 1]
    largest = sweep[-1]
    higher = _loads([*(point.load for point in sweep), 2 * largest.load, 4 * largest.load])
    again = f"{compared} --pairs {max(2 * largest.pairs, ENOUGH_PAIRS)}"
    if wins and losses and losses[0].load < wins[-1].load:
        why = (
            f"speculation loses {losses[0].label} and wins {wins[-1].label}, which no threshold "
            "can follow, and auto was not shown to keep up"
        )
        return Advice(UNSURE, why, rerun=again)
    if not wins:
        why = "always speculating won at no load of the sweep, and auto was not shown to keep up"
        return Advice(UNSURE, why, rerun=again)
    if wins[-1] is largest:
        why = f"speculation still wins {largest.label}, the largest load measured"
        return Advice(UNSURE, why, rerun=higher)
    if not losses:
        return _too_wide([point for point in sweep if point.load > wins[-1].load], higher)
    last, first = wins[-1], losses[0]
    gains = {int(p.load): p.gain.ratio for p in sweep if last.load <= p.load <= first.load}
    cross = crossover(gains) or last.load
    modes = [(point, "always" if point.load <= cross else "never") for point in sweep]
    if doubts := [point for point, mode in modes if point.against_both(mode)[0].low < SAFE]:
        return _too_wide(doubts)
    value = max(int(cross / run.ranks), 1)
    for point in (*sweep, *others):
        if lost := losses_of(value, point, run):
            why = (
                f"the sweep suggests a threshold of {value}, but {point.label} that way of "
                f"serving had {_least(lost)} of a fixed mode"
            )
            return Advice(UNSURE, why, rerun=again)
    why = f"speculation wins {last.label}, loses {first.label}, and breaks even near {cross:.1f}"
    untried = any(not point.against_both(_stand_in(value, point, run)) for point in others)
    return _use(value, why, f"{flag(THRESHOLD)} {value}" if untried and not run.live else None)


def _stand_in(threshold: int, point: Evidence, run: Run) -> str:
    """The variant that ran on this load as the threshold would have, or else an empty name."""
    if point.part in ("sweep", "cached"):
        requests = point.load / run.ranks
        on = requests <= threshold
        # Only a switching server shows what being off costs.
        if run.threshold and on == (requests <= run.threshold) and point.against_both("threshold"):
            return "threshold"
        return "always" if on else "never"
    if point.part == "trace":
        quiet, busy = run.quiet / run.ranks, point.load / run.ranks
        if threshold >= busy:
            return "always"
        if threshold < quiet:
            return "never"
        if run.threshold and quiet <= run.threshold < busy:
            return "threshold"
    return "threshold" if threshold == run.threshold else ""
