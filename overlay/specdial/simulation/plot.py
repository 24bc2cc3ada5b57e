"""Draws throughput against batch size for each profile."""

from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.simulation.engine import World, simulate
from specdial.simulation.profiles import Profile

SIZES = [2**power for power in range(10)]
COLUMNS = 5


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


def draw(profiles: list[Profile], noise: float, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise SpecdialError(
            f"Cannot write {path}. Name a .png, .svg or .pdf in an existing folder."
        )
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SpecdialError("--plot needs matplotlib. Install it, or specdial[plot].") from None
    columns, rows = min(len(profiles), COLUMNS), -(-len(profiles) // COLUMNS)
    figure = Figure(figsize=(max(2.8 * columns, 5), 2.6 * rows + 0.6), layout="constrained")
    for index, profile in enumerate(profiles):
        _panel(figure.add_subplot(rows, columns, index + 1), profile, noise)
    figure.suptitle("Simulated throughput over plain decoding's")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise SpecdialError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
