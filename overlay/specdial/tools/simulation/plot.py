"""Draws throughput against batch size for each profile, or a trace with the depths chosen."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specdial.errors import SpecdialError
from specdial.tools.simulation.engine import World, simulate
from specdial.tools.simulation.profiles import Profile

SIZES = [2**power for power in range(10)]
COLUMNS = 5
BINS = 400  # of time, along a trace


def _panel(axes: Any, profile: Profile, noise: float) -> None:
    always, oracle, auto = [], [], []
    for size in SIZES:
        world = World(profile, lambda _, size=size: size, noise)  # type: ignore[misc]
        plain = world.threshold_score(0)
        always.append(world.threshold_score(size) / plain)
        oracle.append(1 / plain)
        auto.append(simulate(world).score / plain)
    axes.axhline(1, color="grey", linewidth=1, label="never")
    axes.plot(SIZES, always, color="tab:red", label="always on")
    axes.plot(SIZES, oracle, color="black", linestyle=":", label="oracle")
    axes.plot(SIZES, auto, "o", color="tab:blue", markersize=4, label="auto")
    axes.set_title(profile.name, parse_math=False)
    axes.set(xscale="log", xlabel="requests", ylim=(0, None))
    axes.set_xticks(SIZES[::3], SIZES[::3])


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise SpecdialError(
            f"Cannot write {path}. Name a .png, .svg or .pdf in an existing folder."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise SpecdialError("--plot needs matplotlib. Install it, or specdial[plot].")


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise SpecdialError(f"Cannot write {path}: {error.strerror}. Name another file.") from None


def draw(profiles: list[Profile], noise: float, path: Path) -> None:
    require_drawable(path)
    columns, rows = min(len(profiles), COLUMNS), -(-len(profiles) // COLUMNS)
    figure = _figure(max(2.8 * columns, 5), 2.6 * rows + 0.6)
    for index, profile in enumerate(profiles):
        _panel(figure.add_subplot(rows, columns, index + 1), profile, noise)
    figure.suptitle("Simulated throughput over plain decoding's")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, path)


def draw_steps(runs: Mapping[str, Sequence[tuple[float, int, int]]], path: Path) -> None:
    """Each run has, for each decode step, its time, its requests and its depth."""
    require_drawable(path)
    figure = _figure(10, 2.4 * len(runs) + 0.6)
    for index, (name, steps) in enumerate(runs.items()):
        times, requests, depths = np.array(steps).T
        counts, edges = np.histogram(times, BINS, range=(0, times[-1]))
        load, depth = (np.histogram(times, edges, weights=each)[0] for each in (requests, depths))
        axes = figure.add_subplot(len(runs), 1, index + 1)
        axes.stairs(load / counts.clip(1), edges, fill=True, color="lightgrey")
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="seconds", ylabel="requests (grey)")
        busy, beside = counts > 0, axes.twinx()
        beside.plot(edges[1:][busy], depth[busy] / counts[busy], ".", markersize=3, clip_on=False)
        beside.set(ylabel="auto's depth (blue)", ylim=(0, max(depths.max(), 1)))
    figure.suptitle("Simulated load, and the mean depth that auto chose")
    _save(figure, path)
