"""What a run has shown, in sentences, also where that is too little to choose a setting."""

from collections.abc import Iterator

from specdial.tools.bench.advice import (
    LEAST_PAIRS,
    NEAR,
    Evidence,
    Run,
    keeps_up,
    losses_of,
    may_have_drifted,
)

SUBJECTS = {"always": "Always speculating", "auto": "auto", "threshold": "The threshold"}


def _sound(evidence: list[Evidence], run: Run) -> list[Evidence]:
    def is_sound(point: Evidence) -> bool:
        ratios = [*point.over_never.values(), *point.over_always.values()]
        return all(ratio["pairs"] >= LEAST_PAIRS for ratio in ratios)

    return [] if may_have_drifted(evidence, run) else list(filter(is_sound, evidence))


def _claims(name: str, point: Evidence) -> Iterator[tuple[str, str]]:
    """Each has what the interval shows, and where."""
    if gain := point.gains.get(name):
        if gain.low > 1:
            yield "is faster than no speculation", f"{point.label} ({gain.ratio:.2f}x)"
        if gain.high < 1:
            yield "is slower than no speculation", f"{point.label} ({gain.ratio:.2f}x)"
    if name in point.over_always:
        spans = point.against_both(name)
        if spans[-1].high < NEAR:
            yield "is slower than always speculating", f"{point.label} ({spans[-1].ratio:.2f}x)"
        if len(spans) == 2 and keeps_up(spans):
            yield "keeps up with both fixed modes", point.label


def _safe_threshold(points: list[Evidence], run: Run) -> int | None:
    """The largest load of the sweep up to which speculation won at every one."""
    points = [point for point in points if "always" in point.over_never]
    load = 0.0
    for point in sorted((p for p in points if p.part == "sweep"), key=lambda point: point.load):
        if point.gain.low <= 1:
            break
        load = point.load
    value = int(load / run.ranks)
    return value if value and not any(losses_of(value, point, run) for point in points) else None


def established(evidence: list[Evidence], run: Run) -> list[str]:
    points = _sound(evidence, run)
    lines = []
    for name, subject in SUBJECTS.items():
        places: dict[str, list[str]] = {}
        for claim, place in (each for point in points for each in _claims(name, point)):
            places.setdefault(claim, []).append(place)
        lines += [f"{subject} {claim} {', '.join(where)}." for claim, where in places.items()]
    if value := _safe_threshold(points, run):
        lines.append(f"Until you know more, a threshold of {value} speculates only where that won.")
    return lines


def of_own_setting(evidence: list[Evidence], run: Run) -> str | None:
    """How a running server's own setting did at its worst load, if it was measured."""
    if not run.own:
        return None
    name, points = run.own["variant"], _sound(evidence, run)
    if name == "off":
        name, points = "never", [point for point in points if "always" in point.over_never]
    found = [(span, point.label) for point in points for span in point.against_both(name)]
    if not found:
        return None
    worst, label = min(found, key=lambda pair: pair[0].ratio)
    return f"At its worst, {label}, it had {worst} of a fixed mode."
