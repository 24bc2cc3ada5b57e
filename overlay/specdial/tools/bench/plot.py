"""Draws throughput and latency against load, and a changing load with the mode marked on it."""

import itertools
import statistics
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.tools.bench.report import heading
from specdial.tools.bench.results import Result

STYLES = {
    "plain": ("grey", "-"),
    "off": ("black", "--"),
    "always": ("tab:red", "-"),
    "on": ("tab:orange", "--"),
    "adaptive": ("tab:brown", ":"),
    "adaptive-zero": ("tab:pink", ":"),
    "threshold": ("tab:green", "--"),
    "auto": ("tab:blue", "-"),
}
ACROSS = {  # the parts that are drawn, and what their load is
    "sweep": "requests",
    "cached": "requests, with cached prompts",
    "rate": "requests a second",
    "arrivals": "times the file's rate",
}
ON, OFF = "#b5dfb0", "#e2e2e2"
SETTLED = 3  # readings in a row, for a depth to be marked
BRIEF = 0.002  # of a timeline, which is less than its line is wide

Axes = Any  # matplotlib's, which may not be installed


def timeline_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}-timeline{path.suffix}")


def check(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise SpecdialError(
            f"Cannot write {path}. Name a .png, .svg or .pdf in an existing folder."
        )
    for each in (path, timeline_path(path)):
        if each.exists():
            raise SpecdialError(f"{each} exists. Name another --plot, or remove it.")


def draw(result: Result, path: Path) -> str:
    """Returns a line for each picture, which says what came of it."""
    parts = [part for part in ACROSS if any(r["part"] == part for r in result.summary["rows"])]
    if not (parts or result.timelines):
        return "There is no sweep, rate or timeline to plot."
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "The plot needs matplotlib. Install it, then use --report with --plot."
    lines = []
    if parts:
        figure = Figure(figsize=(10, 6.5 * len(parts)), layout="constrained")
        panels = figure.subplots(2 * len(parts), 2).reshape(-1, 4)
        for part, four in zip(parts, panels, strict=True):
            _against_load(result, part, *four)
        _save(figure, result, path)
        lines.append(f"The plot is in {path}.")
    if result.timelines:
        figure = Figure(figsize=(10, 5), layout="constrained")
        _over_time(result, *figure.subplots(2, 1, sharex=True, height_ratios=(2, 3)))
        _save(figure, result, timeline_path(path))
        lines.append(f"The timeline is in {timeline_path(path)}.")
    return "\n".join(lines)


def _save(figure: Any, result: Result, path: Path) -> None:
    figure.suptitle(heading(result), parse_math=False)
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise SpecdialError(f"Cannot write {path}: {error.strerror}. Name another file.") from None


def _latency(axes: Axes, points: dict[float, list[float] | None], style: dict[str, Any]) -> None:
    known = {load: pair for load, pair in points.items() if pair}
    axes.plot(list(known), [median for median, _ in known.values()], **style)
    axes.plot(list(known), [p99 for _, p99 in known.values()], alpha=0.25, **style)


def _against_load(
    result: Result, part: str, rates: Axes, ratios: Axes, tpot: Axes, ttft: Axes
) -> None:
    rows = [row for row in result.summary["rows"] if row["part"] == part]
    base = "plain" if any(row["variant"] == "plain" for row in rows) else "off"
    paired = [r for r in result.summary["ratios"] if r["part"] == part and r["over"] == base]
    for name, (colour, dashes) in STYLES.items():
        style = {"color": colour, "linestyle": dashes, "marker": "o", "markersize": 3}
        if own := {row["load"]: row for row in rows if row["variant"] == name}:
            rates.plot(
                list(own), [r["tokens_per_second"] for r in own.values()], label=name, **style
            )
            _latency(tpot, {load: row["tpot_ms"] for load, row in own.items()}, style)
            _latency(ttft, {load: row["ttft_ms"] for load, row in own.items()}, style)
        if pairs := [row for row in paired if row["variant"] == name]:
            loads = [row["load"] for row in pairs]
            ratios.plot(loads, [row["ratio"] for row in pairs], **style)
            ends = list(zip(*(r["interval"] or [r["ratio"]] * 2 for r in pairs), strict=True))
            ratios.fill_between(loads, *ends, color=colour, alpha=0.1, linewidth=0)
            ratios.vlines(loads, *ends, color=colour, alpha=0.3)
    ratios.axhline(1, color="grey", linewidth=1)
    loads = sorted({row["load"] for row in rows})
    labels = {
        rates: "tokens a second",
        ratios: f"over {base}, with 95% interval",
        tpot: "ms for a token; p99 faint",
        ttft: "ms to the first token; p99 faint",
    }
    for axes, label in labels.items():
        axes.set(xscale="log", xlabel=ACROSS[part], ylabel=label)
        axes.set_xticks(loads, [f"{load:g}" for load in loads])
        axes.minorticks_off()
        if axes is not ratios:
            axes.set_ylim(bottom=0)
        if part == "sweep" and (cross := result.summary["crossover"]):
            axes.axvline(cross, color="black", linewidth=0.8, label=f"crossover, {cross:.1f}")
    rates.legend()


def _settled(depths: list[int]) -> list[int]:
    """Of readings while on. Each has one step's depth, so a short run may be a trial."""
    runs = [(depth, len(list(run))) for depth, run in itertools.groupby(depths)]
    current = statistics.mode([depth for depth in depths if depth] or [1])
    found: list[int] = []
    for depth, count in runs:
        if depth and count >= SETTLED:
            current = depth
        found += [current] * count
    return found


def spells(modes: list[list[float]]) -> list[tuple[float, float, int]]:
    """Each stretch of one mode: its start, its end, and its depth, 0 for off."""
    depths: list[int] = []
    for on, readings in itertools.groupby(modes, key=lambda reading: reading[1] >= 0.5):
        read = [int(depth) for *_, depth in readings]
        depths += _settled(read) if on else [0] * len(read)
    found, start, taken = [], 0.0, 0
    for depth, run in itertools.groupby(depths):
        taken += len(list(run))
        end = modes[taken - 1][0]
        found.append((start, end, depth))
        start = end
    return found


def lasting(changes: list[list[float]]) -> list[list[float]]:
    """Without the instant between one answer and its client's next request, a spike if drawn."""
    least = BRIEF * changes[-1][0]
    kept = [now for now, then in itertools.pairwise(changes) if then[0] - now[0] >= least]
    return [*kept, changes[-1]]


def _over_time(result: Result, load: Axes, rates: Axes) -> None:
    timelines = result.timelines
    marked = next(name for name in ("auto", "threshold", *timelines) if name in timelines)
    times, counts = zip(*lasting(timelines[marked]["load"]), strict=True)
    load.step(times, counts, where="post", color="black", linewidth=1.2)
    stretches = spells(timelines[marked]["modes"])
    deepest = max((depth for *_, depth in stretches), default=0)
    for start, end, depth in stretches:
        shade = 0.8 * depth / deepest if depth else 0.6  # a deeper draft is darker
        for axes in (load, rates):
            axes.axvspan(start, end, color=ON if depth else OFF, alpha=shade, linewidth=0)
            axes.axvline(end, color="white", linewidth=1, zorder=1)
        if end - start > times[-1] / 12:  # else the words would overlap
            words = f"{marked}: on, depth {depth}" if depth else f"{marked}: off"
            place = {"transform": load.get_xaxis_transform(), "ha": "center", "va": "top"}
            load.text((start + end) / 2, 0.96, words, **place)
    for name, (colour, dashes) in STYLES.items():
        if name in timelines:
            phases = timelines[name]["phases"]
            edges = [phases[0][0], *(end for _, end, _ in phases)]
            style = {
                "color": colour,
                "linestyle": dashes,
                "linewidth": 2.4 if name == marked else 1.4,
            }
            rates.stairs([rate for *_, rate in phases], edges, baseline=None, label=name, **style)
    load.set(ylabel="requests", ylim=(0, 1.3 * max(counts)))
    rates.set(xlabel="seconds", ylabel="tokens a second, in each phase", xlim=(0, None))
    rates.set_ylim(bottom=0)
    rates.legend(loc="lower center", ncols=len(timelines))
